"""No generated request gets a server error."""

import json
import re

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis.strategies import booleans, fixed_dictionaries, just, lists, one_of, sampled_from

from tests.support.server import KEY
from tests.support.tool_templates import tool

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
REPEATABLE = settings(
    deadline=None, database=None, derandomize=True, suppress_health_check=list(HealthCheck)
)


def assert_no_server_error(response):
    assert response.status_code < 500, response.text
    assert '"server_error"' not in response.text  # a stream's status is sent before it fails


@pytest.mark.parametrize(
    "path", [CHAT, "/v1/completions", "/v1/responses", "/tokenize", "/detokenize"]
)
@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
@pytest.mark.parametrize("examples", [15, pytest.param(1000, marks=pytest.mark.slow)])
def test_schemathesis_finds_no_server_error(server, path, mode, examples):
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    operation, statuses = schema[path]["POST"], set()
    limit = "max_output_tokens" if path == "/v1/responses" else "max_tokens"

    @settings(REPEATABLE, max_examples=examples)
    @given(operation.as_strategy(generation_mode=mode))
    def send(case):
        if isinstance(case.body, dict):  # or nearly all would fail on the model name
            case.body |= {"model": "tiny"} | ({limit: 4} if "v1" in path else {})
            case.body = json.loads(re.sub("(?i)http", "", json.dumps(case.body)))  # no fetches
            if path == "/tokenize" and not mode.is_negative:  # takes a prompt or messages
                case.body |= {"prompt": None, "messages": case.body.get("messages") or HELLO}
        response = case.call(headers={"Authorization": f"Bearer {KEY}"}, timeout=60)
        statuses.add(response.status_code)
        assert_no_server_error(response)

    send()
    assert (400 if mode.is_negative else 200) in statuses


def variants(*objects):
    """Each object as it is, or with one of its values of another type."""
    wrong = [None, True, 1, "", [], [1], {}]
    changed = [one | {key: value} for one in objects for key in one for value in wrong]
    return one_of(sampled_from(objects), sampled_from([*objects, *changed]))


def chat_bodies():
    light = tool("light", colour={"enum": ["red"]})
    call = {"id": "1", "type": "function", "function": {"name": "light", "arguments": "{}"}}
    messages = variants(
        *HELLO,
        {"role": "assistant", "content": "OK", "reasoning": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "On"},
    )
    return fixed_dictionaries(
        {"messages": lists(messages, min_size=1, max_size=3), "max_tokens": just(20)},
        optional={
            "tools": lists(variants(light), min_size=1, max_size=1),
            "tool_choice": sampled_from(["auto", "none", "required"]) | variants(light),
            "prompt_logprobs": sampled_from([0, 2]),
            "logprobs": booleans(),
            "n": just(2),
            "stream": booleans(),
        },
    )


def responses_bodies():
    light = {"type": "function", **tool("light", colour={"enum": ["red"]})["function"]}
    parts = variants({"type": "input_text", "text": "Hi"}, {"type": "input_image", "detail": "low"})
    items = variants(
        *HELLO,
        {"type": "message", "role": "assistant", "content": "OK", "tool_calls": []},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "1", "name": "light", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "On"},
    ) | parts.map(lambda part: {"role": "user", "content": [part]})
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [light]}
    return fixed_dictionaries(
        {"input": lists(items, min_size=1, max_size=3), "max_output_tokens": just(20)},
        optional={
            "tools": lists(variants(light), min_size=1, max_size=1),
            "tool_choice": sampled_from(["auto", "none", "required"]) | variants(light, allowed),
            "top_logprobs": just(1),
            "stream": booleans(),
        },
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny", "agent"])  # only the second's template has tools
@pytest.mark.parametrize(
    ("path", "bodies"), [(CHAT, chat_bodies), ("/v1/responses", responses_bodies)]
)
def test_nearly_valid_calls_and_items(server, model, path, bodies):
    """The OpenAPI schema says only that these are objects, so schemathesis writes no valid one."""
    statuses = set()

    @settings(REPEATABLE, max_examples=300)
    @given(bodies())
    def send(body):
        response = server.post(path, body | {"model": model})
        statuses.add(response.status_code)
        assert_no_server_error(response)

    send()
    assert statuses == {200, 400}
