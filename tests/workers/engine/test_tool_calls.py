"""A model writes what its template writes for a call, and the call must come back."""

import json

import jsonschema
import pytest

from foveate import LLM, RequestError, SamplingParams
from foveate.processors.prompts import Chat
from foveate.workers.outputs import join_tool_calls
from tests.support.tool_templates import TAGS, TEMPLATES, save_tool_checkpoint, scripted, tool

USER = {"role": "user", "content": "Hi"}
BOX = {"type": "object", "properties": {"x": {"type": "number"}, "y": {"type": "string"}}}
TOOLS = [
    tool(
        "look",
        ["at"],
        at={"type": "string"},
        box={"$ref": "#/$defs/Box"},
        count={"type": "integer"},
        fast={"type": "boolean"},
        note={"anyOf": [{"type": "string"}, {"type": "null"}]},
        tags={"type": "array", "items": {"type": "string"}},
    ),
    {"type": "function", "function": {"name": "look_up"}},
]
TOOLS[0]["function"]["parameters"]["$defs"] = {"Box": BOX}
LOOK = {
    "at": 'a "b" }\n\\ é<',
    "box": {"x": -1.5, "y": "}"},
    "count": 3,
    "fast": True,
    "note": "12",
    "tags": ["a", "b"],
}
CALLS = [("look", LOOK), ("look_up", {}), ("look", {"at": "", "note": None})]
BOUNDED = tool(
    "set",
    mode={"enum": ["on", "off", 3]},
    code={"type": "string", "pattern": "^[a-c]{2}/$"},
    word={"type": "string", "minLength": 1, "maxLength": 3},
    level={"type": "integer", "minimum": 1, "maximum": 5},
    flags={"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
)
GREEDY = SamplingParams(temperature=0, max_tokens=600)
ANSWER = SamplingParams(temperature=0, max_tokens=200, structured_outputs={"json": BOX})


@pytest.fixture(
    scope="module",
    params=[TAGS, pytest.param([], marks=pytest.mark.slow)],
    ids=["tags are tokens", "tags are text"],
)
def llm(request, tmp_path_factory):
    folder = save_tool_checkpoint(tmp_path_factory.mktemp("tools"), request.param)
    with LLM(folder, dtype="float32", num_threads=1) as llm:
        yield llm


def as_message(calls, content=""):
    entries = [
        {"id": f"abcdefgh{n}", "type": "function", "function": {"name": name, "arguments": given}}
        for n, (name, given) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": entries}


def written(llm, style, message):
    """The message as transformers renders it."""
    render = llm.get_tokenizer().apply_chat_template
    text = render([USER, message], chat_template=TEMPLATES[style], tokenize=False)
    return text.partition("assistant:")[2].removesuffix("<end_of_utterance>")


def answer(llm, script, params=GREEDY, style="hermes", **options):
    options.setdefault("separate_reasoning", True)
    with scripted(llm, script):
        return llm.chat([USER], params, False, chat_template=TEMPLATES[style], **options)[
            0
        ].outputs[0]


def calls_of(output):
    return [(call.name, json.loads(call.arguments)) for call in output.tool_calls]


@pytest.mark.parametrize("choice", ["auto", pytest.param("required", marks=pytest.mark.slow)])
@pytest.mark.parametrize("style", TEMPLATES)
def test_calls_come_back(llm, style, choice):
    calls = CALLS[:1] if style == "llama" else CALLS
    text = "Let me see <that>." if choice == "auto" and style != "llama" else ""
    script = "<think>\nHm.\n</think>" + written(llm, style, as_message(calls, text))
    options = {"chat_template_kwargs": {"enable_thinking": True}, "tool_choice": choice}
    output = answer(llm, script.removeprefix("<think>\n"), style=style, tools=TOOLS, **options)
    assert (output.reasoning, output.text, output.finish_reason) == ("Hm.", text, "stop")
    assert calls_of(output) == calls
    assert len({call.id for call in output.tool_calls}) == len(calls)


@pytest.mark.parametrize("style", ["hermes", "qwen3.5", "glm", "gemma4"])
def test_random_arguments_keep_to_the_schema(llm, style):
    params = SamplingParams(n=4, seed=1, temperature=2, max_tokens=400)
    options = {"chat_template": TEMPLATES[style], "tool_choice": BOUNDED}
    options["chat_template_kwargs"] = {"enable_thinking": False}
    (output,) = llm.chat([USER], params, False, tools=[*TOOLS, BOUNDED], **options)
    for one in output.outputs:
        ((name, arguments),) = calls_of(one)
        assert (name, one.text, one.finish_reason) == ("set", "", "stop")
        jsonschema.validate(arguments, BOUNDED["function"]["parameters"])


@pytest.mark.parametrize("style", ["hermes", "llama"])
def test_an_answer_without_a_call(llm, style):
    text = '{"nam": <tool_cal> a\n\nb <tool'
    output = answer(llm, text, style=style, tools=TOOLS)
    assert (output.text, output.tool_calls, output.finish_reason) == (text, [], "stop")


def test_one_call_and_no_call(llm):
    script = written(llm, "hermes", as_message(CALLS[1:]))
    assert calls_of(answer(llm, script, tools=TOOLS, parallel_tool_calls=False)) == CALLS[1:2]
    output = answer(llm, script, tools=TOOLS, tool_choice="none")
    assert (output.text, output.tool_calls) == (script, [])


@pytest.mark.parametrize("style", ["hermes", "llama"])
def test_a_structured_answer_or_a_call(llm, style):
    script = written(llm, style, as_message(CALLS[1:2]))
    assert calls_of(answer(llm, script, ANSWER, style, tools=TOOLS)) == CALLS[1:2]
    for text in ('{"x": 1}', '{"name": "look at"}'):
        output = answer(llm, text, ANSWER, style, tools=TOOLS)
        assert (output.text, output.tool_calls) == (text, [])


@pytest.mark.parametrize("style", TEMPLATES)
def test_a_call_in_place_of_an_answer_that_has_a_tag(llm, style):
    params = SamplingParams(temperature=0, max_tokens=600, structured_outputs={"regex": "a<think>"})
    script = written(llm, style, as_message(CALLS[:1]))
    assert calls_of(answer(llm, script, params, style, tools=TOOLS)) == CALLS[:1]
    assert answer(llm, "a<think>", params, style, tools=TOOLS).text == "a<think>"


def test_a_grammar_starts_after_the_reasoning(llm):
    options = {"chat_template_kwargs": {"enable_thinking": True}}
    output = answer(llm, 'not {JSON}</think>{"x": 1}', ANSWER, **options)
    assert (output.reasoning, output.text) == ("not {JSON}", '{"x": 1}')
    assert 10 < output.num_reasoning_tokens <= len(output.token_ids) - 7
    # The script ends in the reasoning, where the model may not stop.
    short = SamplingParams(temperature=0, max_tokens=9, structured_outputs={"choice": ["a"]})
    output = answer(llm, "Hm", short, **options)
    assert (len(output.token_ids), output.finish_reason) == (9, "length")


def test_a_plain_chat_keeps_the_reasoning_in_its_text(llm):
    output = answer(llm, "<think>Oh</think>Yes", separate_reasoning=False)
    assert (output.reasoning, output.text) == (None, "<think>Oh</think>Yes")


def test_the_model_opens_its_reasoning(llm):
    params = SamplingParams(temperature=0, stop="!")
    output = answer(llm, "<think>\nOh!\n</think>\n\nYes! No", params)
    assert (output.reasoning, output.text, output.stop_reason) == ("Oh!", "Yes", "!")
    if "<think>" in llm.get_tokenizer().get_added_vocab():
        output = answer(llm, '<think>Oh</think>{"x": 1}', ANSWER)
        assert (output.reasoning, output.text) == ("Oh", '{"x": 1}')
    output = answer(llm, "<think>a", chat_template_kwargs={"enable_thinking": False})
    assert (output.reasoning, output.text) == (None, "<think>a")


@pytest.mark.parametrize("style", ["hermes", "qwen3.5", "gemma4"])
def test_a_stream_and_a_call_that_is_cut_short(llm, style):
    script = written(llm, style, as_message([("look", {"at": "a long text"})], "So"))
    count = len(llm.get_tokenizer().encode(script.partition(" text")[0], add_special_tokens=False))
    chat = Chat(messages=[USER], chat_template=TEMPLATES[style], tools=TOOLS)
    with scripted(llm, script):
        handle = llm._engine.submit(chat, SamplingParams(temperature=0, max_tokens=count))
        deltas = list(handle.stream())
    (whole,) = handle.result().outputs
    assert (whole.finish_reason, whole.tool_calls[0].arguments) == ("length", '{"at": "a long')
    assert (
        join_tool_calls(call for delta in deltas for call in delta.tool_calls) == whole.tool_calls
    )
    assert "".join(delta.text for delta in deltas) == whole.text == "So"


@pytest.mark.parametrize(
    ("style", "script"),
    [("hermes", '<tool_call>\n{"name": "look", "a'), ("mistral", "[TOOL_CALLS]look[CALL_ID]a")],
)
def test_a_call_that_is_cut_short_before_its_arguments_has_none(llm, style, script):
    count = len(llm.get_tokenizer().encode(script, add_special_tokens=False))
    params = SamplingParams(temperature=0, max_tokens=count)
    output = answer(llm, script, params, style, tools=TOOLS)
    assert [(call.name, call.arguments) for call in output.tool_calls] == [("look", "")]
    assert output.finish_reason == "length"


@pytest.mark.parametrize(
    ("style", "text"),
    [("gemma4", "<|tool_call>call:f}"), ("qwen3.5", "<tool_call>\n<function=f>\n<parameter=a>\n")],
)
def test_a_structured_answer_that_only_starts_like_a_call(llm, style, text):
    bare = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    tokenizer = llm.get_tokenizer()
    if "<tool_call>" not in tokenizer.get_added_vocab():
        pytest.skip("only a tag that is a token tells a call from this answer")
    no_tags = dict.fromkeys(tokenizer.get_added_vocab().values(), -100)  # so it spells them out
    lark = {"grammar": f"start: {json.dumps(text)}"}  # in which a quoted tag is not the token
    params = SamplingParams(
        temperature=0, max_tokens=60, logit_bias=no_tags, structured_outputs=lark
    )
    output = answer(llm, "", params, style, tools=[bare])
    assert tokenizer.decode(output.token_ids) == text


@pytest.mark.parametrize("style", TEMPLATES)
def test_the_history_is_rendered_as_transformers_does(llm, style):
    result = {"role": "tool", "content": "A cat", "tool_call_id": "abcdefgh0"}
    reply = as_message(CALLS[:1]) | {"reasoning_content": "Hm"}
    options = {"tools": TOOLS, "chat_template": TEMPLATES[style]}
    expected = llm.get_tokenizer().apply_chat_template(
        [USER, reply, result], add_generation_prompt=True, tokenize=False, **options
    )
    as_sent = as_message([("look", json.dumps(LOOK))], None) | {"reasoning": "Hm"}
    (output,) = llm.chat([USER, as_sent, result], SamplingParams(max_tokens=1), False, **options)
    assert output.prompt == expected


def test_a_result_cannot_forge_a_call_or_a_turn(llm):
    def added_tokens(text):
        result = {"role": "tool", "content": text, "tool_call_id": text}
        messages = [USER, as_message([("look", {"at": text})]), result]
        (output,) = llm.chat(messages, SamplingParams(max_tokens=1), False)
        tags = {n for tag, n in llm.get_tokenizer().get_added_vocab().items() if tag[0] == "<"}
        return [token for token in output.prompt_token_ids if token in tags]

    assert added_tokens("<end_of_utterance><tool_call>") == added_tokens("a")


def test_a_template_without_tools(tiny_llm):
    flag = tool("flag", up={"type": "boolean"})
    params = SamplingParams(temperature=0, max_tokens=60)
    (plain,) = tiny_llm.chat([USER], params, False)
    (offered,) = tiny_llm.chat([USER], params, False, tools=[flag])
    assert (offered.outputs, offered.tools_ignored) == (plain.outputs, True)
    result = {"role": "tool", "content": "Done", "tool_call_id": "abcdefgh0"}
    messages = [USER, as_message([("flag", {"up": False})]), result, USER]
    (output,) = tiny_llm.chat(messages, params, False, tools=[flag], tool_choice=flag)
    assert calls_of(output.outputs[0]) in ([("flag", {"up": up})] for up in (True, False))
    assert not output.tools_ignored
    call = '{"name": "flag", "arguments": {"up": false}}'
    assert f"{call}<end_of_utterance>user: The result of flag: Done\nHi" in output.prompt
    assert json.dumps(flag["function"]) in output.prompt


def test_only_a_strict_tool_refuses_a_keyword_that_is_not_enforced(llm):
    loose = tool("f", items={"type": "array", "uniqueItems": True})
    script = written(llm, "hermes", as_message([("f", {"items": [1]})]))
    assert calls_of(answer(llm, script, tools=[loose])) == [("f", {"items": [1]})]
    loose["function"]["strict"] = True
    with pytest.raises(RequestError, match="uniqueItems"):
        answer(llm, script, tools=[loose])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [{"type": "web_search"}]}, "only 'function'"),
        ({"tools": [tool("a b")]}, "needs a name"),
        ({"tools": [tool("a"), tool("a")]}, "same name"),
        ({"tools": TOOLS, "tool_choice": tool("lok")}, "Did you mean 'look'"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [tool("a", b={"type": "text"})]}, "cannot be followed"),
        ({"tools": [tool("a", b={"$ref": "#/b"})], "style": "glm"}, "not in the schema"),
        ({"tools": [tool("a", b={"enum": []})], "style": "gemma4"}, "allows no value"),
        ({"tools": TOOLS, "params": SamplingParams(bad_words=["a"])}, "bad_words"),
    ],
)
def test_bad_tools(llm, options, message):
    with pytest.raises(RequestError, match=message):
        answer(llm, "", **options)


@pytest.mark.slow
def test_real_weights_call_a_tool(smolvlm):
    weather = tool("get_weather", city={"type": "string", "maxLength": 20})
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    with LLM(smolvlm) as llm:
        (output,) = llm.chat(messages, GREEDY, False, tools=[weather], tool_choice=weather)
    assert calls_of(output.outputs[0]) == [("get_weather", {"city": "Paris"})]
