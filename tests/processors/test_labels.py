"""Labels and echoes are accepted, and other fields refused, on every way in."""

import itertools
import json

import pyarrow as pa
import pytest
from openai.types.chat import ChatCompletionMessage, ParsedChatCompletionMessage

from foveate.cluster.data.row_parser import RowParser
from foveate.deploy.protocol.requests import ChatRequest
from foveate.processors.prompts import Chat
from tests.support.checkpoints.idefics3 import Case
from tests.support.checkpoints.recipes import CARRIED
from tests.support.pictures import picture
from tests.support.server import data_url

IMAGE = picture(40, 30)
URL = data_url(IMAGE)
USER = {"role": "user", "content": "Hi"}
REPLY = {"role": "assistant", "content": "Yes"}
TEXT = {"type": "text", "text": "Yes"}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def offline(messages):
    return Chat(messages=messages)


def over_http(messages):
    (chat,) = ChatRequest.model_validate({"messages": messages}).prompts({URL: URL})
    return chat


def in_a_row(messages):
    (row,) = RowParser()(pa.table({"messages": [json.dumps(messages)]}))
    return row.chat


@pytest.fixture(params=[offline, over_http, in_a_row])
def tokens_of(request, processor):
    return lambda messages: processor(request.param(messages)).token_ids


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        (ChatCompletionMessage(**REPLY, annotations=[]).model_dump(), "Yes"),
        (ParsedChatCompletionMessage[dict](**REPLY, parsed={"a": 1}).model_dump(), "Yes"),
        (ChatCompletionMessage(role="assistant").model_dump(), ""),
        (ChatCompletionMessage(role="assistant", refusal="No").model_dump(), "No"),
        (REPLY | {"content": []}, ""),
        (REPLY | {"content": [{"type": "refusal", "refusal": "No"}]}, "No"),
        (REPLY | {"content": ["Y", {"type": "output_text", "text": "es"}]}, "Yes"),
        (REPLY | {"content": [TEXT | {"id": "lc_1", "index": 0, "name": "a"}]}, "Yes"),
        (REPLY | {"id": "1", "name": "a", "index": 1, "message_id": 7, "created_at": 1}, "Yes"),
        (REPLY | {"reasoning_content": "Hm", "tool_calls": [], "additional_kwargs": {}}, "Yes"),
    ],
)
def test_a_reply_sent_back_as_history(tokens_of, tiny_reference, reply, text):
    turns = [("user", "Hi"), ("assistant", text), ("user", "Hi")]
    plain = [{"role": role, "content": [TEXT | {"text": said}]} for role, said in turns]
    expected = tiny_reference.processor.apply_chat_template(
        plain, add_generation_prompt=True, tokenize=True
    )
    assert [tokens_of([USER, reply, USER])] == expected


def test_an_image_with_labels(tokens_of, tiny_reference):
    image_url = {"url": URL, "format": "image/png"}
    part = {"type": "image_url", "image_url": image_url, "uuid": "a", "id": "b", "text": ""}
    expected = tiny_reference.inputs(Case("Yes", [IMAGE]))["input_ids"][0].tolist()
    assert tokens_of([{"role": "user", "content": [part, TEXT]}]) == expected


@pytest.mark.parametrize(
    ("message", "named"),
    [
        (USER | {"tool_calls": [CALL]}, "tool_calls"),
        (REPLY | {"audio": {"id": "1"}}, "audio"),
        (REPLY | {"prefix": True}, "prefix"),
        ({"role": "assistant", "contnet": "Yes"}, "Did you mean 'content'"),
        (USER | {"images": [URL]}, "images"),
        (USER | {"content": None}, "content"),
        (USER | {"content": [{"type": "image_url", "image_url": URL, "max_pixels": 9}]}, "max_pix"),
        (USER | {"content": [{"type": "image_url", "image_url": URL, "file_id": "1"}]}, "file_id"),
    ],
)
def test_a_field_that_would_change_the_answer(tokens_of, message, named):
    with pytest.raises(ValueError, match=named):
        tokens_of([USER, message])


def test_a_prompt_with_labels(processor, tiny_reference):
    prompt = {"prompt": "Hi", "id": 1, "multi_modal_uuids": {"image": []}}
    assert processor(prompt).token_ids == tiny_reference.processor.tokenizer.encode("Hi")
    with pytest.raises(ValueError, match="eos_token_id"):
        processor(prompt | {"eos_token_id": 1})


@pytest.mark.parametrize(("indices", "order"), [((1, 0), "ba"), ((0, 0), "ab"), ((1, 2), "ab")])
def test_a_rows_placeholders_may_name_their_images(indices, order):
    messages = [USER | {"content": [{"type": "image", "index": index} for index in indices]}]
    (row,) = RowParser()(pa.table({"messages": [messages], "images": [["a", "b"]]}))
    assert [part["image"] for part in row.chat.messages[0]["content"]] == list(order)


@pytest.mark.parametrize("name", ["h2ovl_2b", "h2ovl_800m"])
def test_an_empty_system_message_needs_no_system_role(make_processor, name):
    processor = make_processor(CARRIED / name / "checkpoint")
    contents = ("", " \n", None, [], [TEXT | {"text": ""}])
    for way, content in itertools.product((offline, over_http, in_a_row), contents):
        chat = way([{"role": "system", "content": content}, USER])
        assert processor(chat).text == "<|prompt|>Hi<|end|><|answer|>"  # as on the model card


def test_a_template_with_a_system_role_gets_the_empty_message(tokens_of, tiny_reference):
    messages = [
        {"role": "system", "content": [TEXT | {"text": ""}]},
        {"role": "user", "content": [TEXT]},
    ]
    assert [tokens_of(messages)] == tiny_reference.processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True
    )
