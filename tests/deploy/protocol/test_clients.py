"""What the `openai` client, Open WebUI and `vllm bench serve` send."""

import pytest
from openai.types.chat import ChatCompletionChunk
from pydantic import BaseModel
from transformers import AutoTokenizer, PreTrainedTokenizerFast

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "get_time", "parameters": {"type": "object"}}}]
ALLOWED_TOOLS = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}}


class Verdict(BaseModel):
    ok: bool


def test_a_parsed_reply_as_history(server):
    parse = server.client.chat.completions.parse
    reply = parse(model="tiny", messages=HELLO, response_format=Verdict).choices[0].message
    plain = {"role": "assistant", "content": reply.content}
    expected = server.chat("tiny", [*HELLO, plain, *HELLO]).choices
    for message in (reply, reply.model_dump()):
        assert server.chat("tiny", [*HELLO, message, *HELLO]).choices == expected


@pytest.mark.parametrize(
    ("fields", "is_flagged"),
    [
        ({"tools": TOOLS}, True),
        ({"tools": TOOLS, "tool_choice": "auto", "parallel_tool_calls": False}, True),
        ({"tools": TOOLS, "tool_choice": ALLOWED_TOOLS}, True),
        ({"functions": [], "function_call": "auto"}, False),
        ({"tools": TOOLS, "tool_choice": "none"}, False),
        ({"tools": []}, False),
    ],
)
def test_offered_tools_get_an_answer(server, fields, is_flagged):
    expected = server.chat("tiny", HELLO).choices[0].message.content
    whole = server.chat("tiny", HELLO, **fields)
    chunks = list(server.chat("tiny", HELLO, stream=True, **fields))
    assert whole.choices[0].message.content == expected
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert {getattr(reply, "tools_ignored", False) for reply in (whole, *chunks)} == {is_flagged}


def test_request_labels_and_stream_options_without_a_stream(server):
    labels = {"request_id": "1", "session_id": "2", "prompt_cache_retention": "24h"}
    reply = server.chat("tiny", HELLO, extra=labels, stream_options={"include_usage": True})
    assert reply.choices == server.chat("tiny", HELLO).choices
    assert reply.usage.completion_tokens > 0


@pytest.mark.parametrize("add", [False, True])
def test_the_root_of_a_model_has_the_tokenizer_that_tokenize_uses(server, add):
    root = server.client.models.retrieve("phi").root
    expected = PreTrainedTokenizerFast.from_pretrained(root).encode("A cat", add_special_tokens=add)
    body = {"model": "phi", "prompt": "A cat", "add_special_tokens": add}
    assert server.post("/tokenize", body).json()["tokens"] == expected
    reply = server.post("/v1/completions", body | {"max_tokens": 1, "return_token_ids": True})
    assert reply.json()["choices"][0]["prompt_token_ids"] == expected


def test_a_first_token_without_text_follows_the_role(server, long_context):
    """`vllm bench serve` takes a chunk with a role and no text for one with no token."""
    token_id = AutoTokenizer.from_pretrained(long_context).convert_tokens_to_ids("<global-img>")
    extra = {"allowed_token_ids": [token_id], "return_token_ids": True}
    chunks = server.chat("tiny", HELLO, 1, extra, stream=True, logprobs=True)
    opening, token = (ChatCompletionChunk.model_validate(c.to_dict()).choices[0] for c in chunks)
    assert (opening.delta.role, opening.token_ids, opening.finish_reason) == ("assistant", [], None)
    assert (token.delta.role, token.delta.content, token.token_ids) == (None, "", [token_id])
