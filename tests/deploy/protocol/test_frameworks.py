"""The `openai` client, LangChain and LiteLLM each hold a conversation of three turns.

The turns are an image, a tool call, and a structured answer to its result. Replies go back as
history in the form that the library gave them.
"""

import json
import socket

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.pictures import picture
from tests.support.server import KEY, about, data_url
from tests.support.tool_templates import tool

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("model", ["agent", "tiny"])]

NEEDS_GROUP = "needs `pip install --group clients`"
OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_MODE": "PRODUCTION",  # reads no .env file
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "NO_PROXY": "127.0.0.1",
}
LIGHT = tool("light", colour={"enum": ["red"]})
QUESTION = about(picture(60, 40))[0]
REQUEST = {"role": "user", "content": "Turn on the light."}
TYPES = {
    "chat.completion": TypeAdapter(ChatCompletion),
    "chat.completion.chunk": TypeAdapter(ChatCompletionChunk),
    "response": TypeAdapter(Response),
    None: TypeAdapter(ResponseStreamEvent),
}


class Verdict(BaseModel):
    ok: bool


def choice_for(model):
    """The template of `tiny` has no tools, so it calls one only if it must."""
    return "auto" if model == "agent" else "required"


@pytest.fixture
def only_loopback(server, monkeypatch):
    """Fails the test if a library looks up or connects to another host, and stops it doing so."""
    refused = []

    def guard(call, host_of):
        def guarded(*args, **kwargs):
            if (host := host_of(*args, **kwargs)) not in ("127.0.0.1", b"127.0.0.1", None):
                refused.append(host)
                raise OSError(f"the tests may not reach {host}")
            return call(*args, **kwargs)

        return guarded

    def peer(own, address):
        return None if own.family == socket.AF_UNIX else address[0]

    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(
        socket, "getaddrinfo", guard(socket.getaddrinfo, lambda host, *_, **__: host)
    )
    monkeypatch.setattr(socket.socket, "connect", guard(socket.socket.connect, peer))
    yield
    assert not refused


@pytest.fixture
def http_client(only_loopback):
    """Validates every response and stream event against the `openai` package's types."""
    import openai

    checked = []

    def validate(response):
        text = response.read().decode()
        assert response.status_code == 200, text
        lines = (line[6:] for line in text.split("\n") if line.startswith("data: {"))
        for body in map(json.loads, [text] if text.startswith("{") else lines):
            checked.append(TYPES[body.get("object")].validate_python(body))

    with openai.DefaultHttpxClient(event_hooks={"response": [validate]}) as client:
        yield client
    assert len(checked) >= 3


@pytest.fixture
def client(server, http_client):
    return server.client.with_options(http_client=http_client)


def test_openai_chat(client, model):
    completions = client.chat.completions
    history = [QUESTION]
    first = completions.create(model=model, messages=history, max_tokens=6)
    history += [first.choices[0].message, REQUEST]
    options = {"tools": [LIGHT], "tool_choice": choice_for(model), "parallel_tool_calls": False}
    with completions.stream(model=model, messages=history, **options) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert json.loads(call.function.arguments) == {"colour": "red"}
    history += [message, {"role": "tool", "tool_call_id": call.id, "content": "It is on."}]
    last = completions.parse(model=model, messages=history, response_format=Verdict)
    assert isinstance(last.choices[0].message.parsed, Verdict)
    assert last.usage.prompt_tokens_details.image_tokens > 0


def test_openai_responses(client, model):
    image = {"type": "input_image", "image_url": data_url(picture(60, 40))}
    history = [{"role": "user", "content": [image, {"type": "input_text", "text": "What?"}]}]
    history += [*client.responses.create(model=model, input=history, max_output_tokens=6).output]
    history.append(REQUEST)
    tools = [{"type": "function", **LIGHT["function"]}]
    options = {"tools": tools, "tool_choice": choice_for(model), "parallel_tool_calls": False}
    with client.responses.stream(model=model, input=history, **options) as stream:
        output = stream.get_final_response().output
    assert json.loads(output[-1].arguments) == {"colour": "red"}
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "It is on."}
    last = client.responses.parse(
        model=model, input=[*history, *output, result], text_format=Verdict
    )
    assert isinstance(last.output_parsed, Verdict)


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(server, http_client, model, use_responses_api):
    chat = pytest.importorskip("langchain_openai", reason=NEEDS_GROUP).ChatOpenAI(
        model=model,
        base_url=f"{server.url}/v1",
        api_key=KEY,
        http_client=http_client,
        max_retries=0,
        use_responses_api=use_responses_api,
    )
    history = [QUESTION]
    history += [chat.invoke(history, max_tokens=6), REQUEST]
    with_tools = chat.bind_tools([LIGHT], tool_choice=choice_for(model), parallel_tool_calls=False)
    first, *chunks = with_tools.stream(history)
    message = sum(chunks, first)
    (call,) = message.tool_calls
    assert (call["name"], call["args"]) == ("light", {"colour": "red"})
    history += [message, {"role": "tool", "tool_call_id": call["id"], "content": "It is on."}]
    for method in ("json_schema", "function_calling"):
        answer = chat.with_structured_output(Verdict, method=method).invoke(history)
        assert isinstance(answer, Verdict)


def test_litellm(server, client, model, monkeypatch):
    litellm = pytest.importorskip("litellm", reason=NEEDS_GROUP)
    monkeypatch.setattr(litellm, "telemetry", False, raising=False)
    monkeypatch.setattr(litellm, "disable_hf_tokenizer_download", True)
    # It points tiktoken at files of its own, and counts no tokens if the stream has the usage.
    streaming = {"stream": True, "stream_options": {"include_usage": True}}

    def complete(messages, **options):
        address = {"api_base": f"{server.url}/v1", "api_key": KEY, "client": client}
        return litellm.completion(f"openai/{model}", messages, **address, **options)

    history = [QUESTION]
    history += [complete(history, max_tokens=6).choices[0].message, REQUEST]
    options = {"tools": [LIGHT], "tool_choice": choice_for(model), "parallel_tool_calls": False}
    chunks = list(complete(history, **streaming, **options))
    message = litellm.stream_chunk_builder(chunks).choices[0].message
    (call,) = message.tool_calls
    assert json.loads(call.function.arguments) == {"colour": "red"}
    result = {"role": "tool", "tool_call_id": call.id, "name": "light", "content": "It is on."}
    last = complete([*history, message, result], response_format=Verdict).choices[0].message
    Verdict.model_validate_json(last.content)
    if model == "agent":
        assert message.reasoning_content == "Hm"
