"""Tool calls, reasoning and `/v1/responses` through the `openai` client, held to its own types."""

import contextlib
import json

import openai
import pytest
from hypothesis import given, settings, strategies
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from foveate import LLM, RequestError, SamplingParams
from foveate.cluster.data.fetching import with_fetched_images
from foveate.deploy.messages import OutputDelta, PromptUsage
from foveate.deploy.protocol.batch_file import parse_request
from foveate.deploy.protocol.responses_api.reply import ResponsesReply
from foveate.deploy.protocol.responses_api.request import ResponsesRequest
from foveate.processors.media.sources import ImageLimits
from foveate.workers.outputs import CompletionOutput, Logprob
from tests.support.answers import greedy
from tests.support.pictures import picture
from tests.support.server import about, data_url
from tests.support.tool_templates import TEMPLATES, save_tool_checkpoint, tool

HELLO = [{"role": "user", "content": "Hello"}]
LIGHT = tool("light", colour={"enum": ["red"]})
FLAT_LIGHT = {"type": "function", **LIGHT["function"]}
ARGUMENTS = '{"colour": "red"}'
EVENT = TypeAdapter(ResponseStreamEvent)


class Verdict(BaseModel):
    ok: bool


def test_reasoning_text_and_a_call(server):
    reply = server.chat("agent", HELLO, 200, {"request_id": "mine"}, tools=[LIGHT])
    (choice,) = ChatCompletion.model_validate(reply.to_dict()).choices
    (call,) = choice.message.tool_calls
    assert (choice.message.reasoning, choice.message.content) == ("Hm", "OK")
    assert (call.function.name, call.function.arguments) == ("light", ARGUMENTS)
    assert (reply.id, choice.finish_reason) == ("chatcmpl-mine", "tool_calls")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 4

    history = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "On"}]
    extra = {"return_token_ids": True, "include_reasoning": False}
    second = server.chat("agent", history, 4, extra, tools=[LIGHT])
    assert "reasoning" not in second.choices[0].message.to_dict()
    prompt = server.post("/detokenize", {"model": "agent", "tokens": second.prompt_token_ids})
    assert prompt.json()["prompt"].endswith(
        f'<think>Hm</think>OK<tool_call>\n{{"name": "light", "arguments": {ARGUMENTS}}}\n'
        f"</tool_call><end_of_utterance>tool:On#{call.id}<end_of_utterance>assistant:"
    )
    body = {"model": "agent", "messages": HELLO, "tools": [LIGHT]}
    assert server.post("/tokenize", body).json()["count"] == reply.usage.prompt_tokens


def test_streamed_calls(server):
    stream = server.client.chat.completions.stream
    with stream(model="agent", messages=HELLO, tools=[LIGHT], n=2, temperature=0) as events:
        for event in events:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate(event.chunk.to_dict())
        for choice in events.get_final_completion().choices:
            (call,) = choice.message.tool_calls
            assert (choice.message.reasoning, choice.message.content) == ("Hm", "OK")
            assert (call.function.name, call.function.arguments) == ("light", ARGUMENTS)
            assert choice.finish_reason == "tool_calls"


def test_a_required_call_in_a_batch_file(tiny_llm):
    call = {"id": "call_1", "type": "function", "function": {"name": "light", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "call_1", "content": "On"}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}, result]
    body = {"messages": messages, "tools": [LIGHT], "tool_choice": LIGHT}
    row = parse_request("tiny", "/v1/chat/completions", json.dumps(body))
    chat = with_fetched_images(row.chat, ImageLimits())
    output = tiny_llm._engine.submit(chat, greedy(99, ignore_eos=False)).result()
    assert "The result of light: On" in output.prompt
    (choice,) = ChatCompletion.model_validate_json(row.respond(output, tiny_llm._engine)).choices
    assert choice.message.content is None
    assert [one.function.arguments for one in choice.message.tool_calls] == [ARGUMENTS]


@pytest.mark.parametrize("body", ["{", "[" * 10**5], ids=["cut short", "too deep"])
def test_a_body_in_a_batch_file_that_is_not_json(body):
    assert "must be a JSON object" in str(parse_request("tiny", None, body).error)


def test_a_response_equals_the_chat_completion(server):
    image = picture(60, 40)
    messages = [{"role": "system", "content": "Be brief."}, *about(image, question="What?")]
    expected = server.chat("tiny", messages, 9, logprobs=True)
    parts = [
        {"type": "input_image", "image_url": data_url(image), "detail": "auto"},
        {"type": "input_text", "text": "What?"},
    ]
    as_file = {"type": "input_file", "filename": "a.png", "file_data": data_url(image)}
    for content in (parts, [as_file, parts[1]]):
        response = server.client.responses.create(
            model="tiny",
            instructions="Be brief.",
            input=[{"role": "user", "content": content}],
            max_output_tokens=9,
            include=["message.output_text.logprobs"],
        )
        Response.model_validate(response.to_dict())
        assert response.output_text == expected.choices[0].message.content
        assert response.usage.input_tokens == expected.usage.prompt_tokens
        assert (response.status, response.usage.output_tokens) == ("incomplete", 9)
        tokens = [entry.token for entry in response.output[0].content[0].logprobs]
        assert tokens == [entry.token for entry in expected.choices[0].logprobs.content]


def test_a_streamed_response_with_a_call_goes_back_as_input(server):
    with server.client.responses.stream(model="agent", input="Hello", tools=[FLAT_LIGHT]) as stream:
        events = list(stream)
        response = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for event in server.client.responses.create(
        model="agent", input="Hello", tools=[FLAT_LIGHT], stream=True
    ):
        EVENT.validate_python(event.to_dict())
    reasoning, message, call = response.output
    assert (reasoning.content[0].text, message.content[0].text) == ("Hm", "OK")
    assert (call.name, call.arguments, response.status) == ("light", ARGUMENTS, "completed")
    deltas = [e.delta for e in events if e.type == "response.function_call_arguments.delta"]
    assert "".join(deltas) == ARGUMENTS

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "On"}
    second = server.client.responses.create(
        model="agent", input=[*HELLO, *response.output, result], tools=[FLAT_LIGHT]
    )
    reply = server.chat("agent", HELLO, 200, tools=[LIGHT]).choices[0].message
    history = [*HELLO, reply, {"role": "tool", "tool_call_id": call.call_id, "content": "On"}]
    expected = server.chat("agent", history, tools=[LIGHT]).usage.prompt_tokens
    assert second.usage.input_tokens == expected


@pytest.mark.parametrize("chunks", [[[0, 1, 2, 3]], [[0], [1], [2], [3]], [[0, 1], [2, 3]]])
def test_a_message_has_the_logprobs_of_its_own_tokens_in_any_chunks(chunks):
    """Token 0 is reasoning, and token 1 has no text, since it is half of a character."""
    token_bytes = dict(enumerate([b"Hm", b"\xc3", b"\xa9", b"!"]))
    texts = ["", "", "é", "!"]
    reply = ResponsesReply(ResponsesRequest(input="Hi", top_logprobs=1), "model")
    usage = PromptUsage(1, 0, 0, False, None)
    events = []
    for ids in chunks:
        output = CompletionOutput(
            index=0,
            text="".join(texts[n] for n in ids),
            token_ids=ids,
            logprobs=[{n: Logprob(-1.0, 1, "")} for n in ids],
            reasoning="Hm" if 0 in ids else None,
            num_reasoning_tokens=ids.count(0),
        )
        events += reply.chunks(OutputDelta([output], {0: usage}, token_bytes))
    *_, last = reply.last_chunks()
    (part,) = last["response"]["output"][-1]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in part["logprobs"]).decode() == "é!"
    assert [entry for event in events for entry in event.get("logprobs", ())] == part["logprobs"]


def test_a_parsed_response_and_a_named_call(server):
    parsed = server.client.responses.parse(model="tiny", input="Hello", text_format=Verdict)
    assert isinstance(parsed.output_parsed, Verdict)
    choice = {"type": "function", "name": "Verdict"}
    tools = [FLAT_LIGHT, openai.pydantic_function_tool(Verdict)]
    called = server.client.responses.parse(
        model="tiny", input="Hi", tools=tools, tool_choice=choice
    )
    assert [type(item.parsed_arguments) for item in called.output] == [Verdict]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"previous_response_id": "resp_1"}, "cannot take previous_response_id"),
        ({"conversation": "conv_1"}, "cannot take conversation"),
        ({"store": True}, "cannot take store=true"),
        ({"background": True}, "cannot take background=true"),
        ({"input": [{"id": "msg_1"}]}, "cannot take an item_reference"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "1"}]}]},
            "file_id",
        ),
        ({"tools": [{"type": "web_search"}]}, "only 'function'"),
        ({"tools": [LIGHT]}, "put the fields of 'function' beside 'type'"),
        ({"tools": [FLAT_LIGHT], "tool_choice": LIGHT}, "beside 'type'"),
        ({"text": {"format": {"type": "json_schema", "json_schema": {}}}}, "beside 'type'"),
        ({"input": [{"type": "reasoning", "content": [{"text": None}]}]}, "parts with text"),
        ({"temperature": 3}, "temperature"),
    ],
)
def test_refused_responses(server, fields, message):
    response = server.post("/v1/responses", {"model": "tiny", "input": "Hello"} | fields)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_stored_responses_and_bad_tokens(server):
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        server.client.responses.retrieve("resp_1")
    for tokens, status in (([], 200), ([10**30], 400), ([-1], 400)):
        assert server.post("/detokenize", {"model": "tiny", "tokens": tokens}).status_code == status


def test_prompt_logprobs(server, long_context_llm):
    params = greedy(1, prompt_logprobs=2)
    chat = server.chat("tiny", HELLO, 1, {"prompt_logprobs": 2})
    text = server.post(
        "/v1/completions", {"model": "tiny", "prompt": "Hi", "prompt_logprobs": 2, "max_tokens": 1}
    )
    for steps, (expected,) in (
        (chat.prompt_logprobs, long_context_llm.chat(HELLO, params, False)),
        (text.json()["choices"][0]["prompt_logprobs"], long_context_llm.generate("Hi", params)),
    ):
        assert steps[0] is None
        for step, wanted in zip(steps[1:], expected.prompt_logprobs[1:], strict=True):
            logprobs = {str(token): entry.logprob for token, entry in wanted.items()}
            assert {n: e["logprob"] for n, e in step.items()} == pytest.approx(logprobs, abs=1e-4)
    with pytest.raises(openai.BadRequestError, match="not streamed"):
        server.chat("tiny", HELLO, 1, {"prompt_logprobs": 2}, stream=True)


@pytest.mark.slow
@pytest.mark.parametrize("style", ["hermes", "qwen3.5", "gemma4"])
def test_no_schema_fails_other_than_as_a_bad_request(tmp_path, style):
    """The schema fuzzer rarely writes a tool that gets as far as its grammar."""
    keywords = [
        "type",
        "properties",
        "required",
        "items",
        "enum",
        "const",
        "anyOf",
        "allOf",
        "$ref",
    ]
    keywords += [
        "pattern",
        "minLength",
        "maxLength",
        "minItems",
        "maxItems",
        "minimum",
        "a",
        "$defs",
    ]
    words = [
        "string",
        "integer",
        "array",
        "object",
        "null",
        "boolean",
        "a",
        "#",
        "#/$defs/a",
        "(",
        "",
    ]
    schemas = strategies.recursive(
        strategies.sampled_from([*words, None, True, False, -1, 0, 2, 1.5]),
        lambda inner: (
            strategies.lists(inner, max_size=2)
            | strategies.dictionaries(strategies.sampled_from(keywords), inner, max_size=3)
        ),
        max_leaves=6,
    )
    finished = []

    @settings(max_examples=150, deadline=None, database=None, derandomize=True)
    @given(strategies.dictionaries(strategies.sampled_from(keywords), schemas, max_size=2))
    def call(schema):
        tools = [tool("f", a=schema)]
        options = {"tools": tools, "tool_choice": tools[0], "chat_template": TEMPLATES[style]}
        options["chat_template_kwargs"] = {"enable_thinking": False}
        with contextlib.suppress(RequestError):
            (output,) = llm.chat(HELLO, SamplingParams(max_tokens=70, seed=0), False, **options)
            if output.outputs[0].finish_reason == "stop":
                finished.append(json.loads(output.outputs[0].tool_calls[0].arguments).keys())

    with LLM(save_tool_checkpoint(tmp_path), dtype="float32", num_threads=1) as llm:
        call()
    assert finished
    assert all(keys == {"a"} for keys in finished)
