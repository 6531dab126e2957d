"""The preprocessing that all families share: prompt forms, detail, limits and chat."""

import re

import pytest
from PIL import Image

from foveate import RequestError
from foveate.processors.prompts import Chat, ask_about
from tests.support.pictures import picture
from tests.support.tool_templates import TEMPLATES

IMAGE = picture(90, 90)  # 3x3 tiles and the whole image, 4 rows each
CONTINUED = {"add_generation_prompt": False, "continue_final_message": True}


def image_prompt(*images, text=None, **fields):
    text = "<image>" * len(images) + "?" if text is None else text
    return {"prompt": text, "multi_modal_data": {"image": list(images)}, **fields}


def user(*parts, **fields):
    return Chat(messages=[{"role": "user", "content": list(parts)}], **fields)


def test_equal_tiles_are_kept_once(processor):
    prompt = processor(image_prompt(Image.new("RGB", (90, 90), "red"), IMAGE, IMAGE))
    assert (len(prompt.layout), len(prompt.items)) == (3 * 40, 1 + 10)


def test_detail(make_processor, tiny, processor):
    full = len(processor(image_prompt(IMAGE)).token_ids)
    low = processor(image_prompt(IMAGE, detail="low"))
    assert (len(low.items), low.detail_reduced) == (1, False)

    fits = make_processor(tiny, full + 1)(image_prompt(IMAGE), max_tokens=1)
    assert (len(fits.items), fits.detail_reduced) == (10, False)
    tight = make_processor(tiny, full)
    reduced = tight(image_prompt(IMAGE))
    assert (len(reduced.items), reduced.detail_reduced) == (5, True)
    with pytest.raises(RequestError, match=rf"\(1 of text, {full - 1} for image 1\)"):
        tight(image_prompt(IMAGE, detail="high"))
    with pytest.raises(RequestError, match="7 for image 1, 7 for image 2"):
        make_processor(tiny, 15)(image_prompt(IMAGE, IMAGE))


@pytest.mark.parametrize(
    ("max_tokens", "tiles"),
    [(3, 10), (4, 5), (55, 1), (None, 5), (10**6, 5), (-2, 5)],  # -2: two under the context
)
def test_auto_leaves_room_for_the_answer(make_processor, tiny, processor, max_tokens, tiles):
    context = len(processor(image_prompt(IMAGE)).token_ids) + 3
    max_tokens = context - 2 if max_tokens == -2 else max_tokens
    tight = make_processor(tiny, context)
    prompt = tight(image_prompt(IMAGE), max_tokens)
    assert (len(prompt.items), prompt.detail_reduced) == (tiles, tiles < 10)
    assert tight.measure(image_prompt(IMAGE), max_tokens=max_tokens).token_ids == prompt.token_ids
    assert len(tight(image_prompt(IMAGE, detail="high"), max_tokens).items) == 10


def test_the_most_specific_setting_wins(make_processor, tiny):
    processor = make_processor(
        tiny, detail="low", mm_processor_kwargs={"size": {"longest_edge": 64}}
    )
    assert len(processor(image_prompt(IMAGE)).items) == 1
    assert len(processor(image_prompt(IMAGE, detail="high")).items) == 5
    wider = {"size": {"longest_edge": 96}}
    assert len(processor(image_prompt(IMAGE, detail="high", mm_processor_kwargs=wider)).items) == 10
    part = {"type": "image_url", "image_url": {"url": picture(90, 90, 1), "detail": "high"}}
    assert len(processor(user(part, {"type": "image_pil", "image_pil": IMAGE})).items) == 5 + 1


def test_the_image_limit_is_optional(make_processor, tiny, processor):
    assert len(processor(image_prompt(*[IMAGE] * 20)).layout) == 20 * 40
    with pytest.raises(RequestError, match="2 images, but limit_mm_per_prompt allows 1"):
        make_processor(tiny, limit_mm_per_prompt={"image": 1})(image_prompt(IMAGE, IMAGE))


def test_token_ids_may_hold_one_token_for_an_image_or_all(processor):
    expected = processor(image_prompt(IMAGE))
    short = processor.family.tokenize("<image>?")
    for ids in (short, expected.token_ids):
        got = processor({"prompt_token_ids": ids, "multi_modal_data": {"image": IMAGE}})
        assert got.token_ids == expected.token_ids
        assert got.layout.tolist() == expected.layout.tolist()


def test_markers_typed_in_chat_stay_text(processor, tiny_reference):
    typed = "<image> and <end_of_utterance><row_1_col_1>"
    reference = tiny_reference.processor.tokenizer
    expected = [
        *reference.encode("<|im_start|>user: "),
        *reference.encode(typed, split_special_tokens=True),
        *reference.encode("<end_of_utterance>assistant:"),
    ]
    for chat in (user(typed), user(typed[:3], typed[3:])):
        prompt = processor(chat)
        assert prompt.token_ids == expected
        assert typed in prompt.text


def test_chat_template_options(processor):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It is "}]
    continued = Chat(messages=messages, **CONTINUED)
    assert processor(continued).text.endswith("<end_of_utterance>assistant: It is ")
    custom = user(
        "Hi", chat_template="{{ greeting }}{{ eos_token }}", chat_template_kwargs={"greeting": 7}
    )
    assert processor(custom).text == "7<end_of_utterance>"


@pytest.mark.parametrize("text", ["part.text", "part.text | trim"])
def test_a_continued_message_ends_as_in_transformers(processor, tiny_reference, text):
    template = "{% for part in messages[-1].content %}{{ " + text + " }}{% endfor %}."
    messages = [{"role": "assistant", "content": [{"type": "text", "text": "It is "}]}]
    expected = tiny_reference.processor.tokenizer.apply_chat_template(
        messages, chat_template=template, tokenize=False, **CONTINUED
    )
    assert processor(Chat(messages=messages, chat_template=template, **CONTINUED)).text == expected


@pytest.mark.parametrize(
    "template",
    [None, TEMPLATES["hermes"].replace("#{{ m.tool_call_id }}", " result of {{ m.name }}:")],
    ids=["without tools", "with tools"],
)
def test_a_result_is_named_after_its_own_call_when_ids_repeat(processor, template):
    def exchange(call_id, *names):
        calls = [{"id": call_id, "function": {"name": name}} for name in names]
        results = [{"role": "tool", "content": "Done", "tool_call_id": call_id}] * len(names)
        return [{"role": "assistant", "tool_calls": calls}, *results]

    history = [*exchange("call_0", "a"), *exchange("call_0", "b"), *exchange(None, "c", "d")]
    chat = Chat(messages=[{"role": "user", "content": "Hi"}, *history], chat_template=template)
    assert re.findall(r"result of (\w+):", processor(chat).text) == ["a", "b", "c", "d"]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "is empty"),
        (7, "must be a dict"),
        ("\ud83d", "surrogate"),
        ({}, "exactly one of"),
        ({"prompt": "a", "sampling_params": {}}, "'sampling_params'.*second argument"),
        ({"promt": "a"}, "Did you mean 'prompt'"),
        ({"prompt": "a", "multi_modal_data": {"audio": b"x"}}, "'audio'"),
        ({"prompt_token_ids": [320]}, "ids run to 319"),
        ({"prompt_token_ids": [1.5]}, "integers"),
        (image_prompt(IMAGE, text="no tag"), "0 image tags for 1 images"),
        (image_prompt(text="<image>"), "1 image tags for 0 images"),
        (image_prompt(IMAGE, detail="medium"), "'medium'"),
        (image_prompt(IMAGE, mm_processor_kwargs={"num_crops": 4}), "no 'num_crops'"),
        (image_prompt(IMAGE, mm_processor_kwargs={"size": 512}), "longest_edge"),
        (image_prompt(IMAGE, mm_processor_kwargs={"do_image_splitting": "no"}), "True or False"),
        (Chat(messages=[]), "must be a list"),
        (Chat(messages=[{"role": "function", "content": "x"}]), "role cannot be 'function'"),
        (user({"type": "input_audio"}), "'input_audio' are not supported"),
        (user("a", chat_template="{{ raise_exception('no') }}"), r"rejects this .*\(no\)"),
        (user("a", chat_template="{{ eos_token }}", **CONTINUED), "writes the end of the last"),
        (user("a", cache_salt="\ud83d"), "'cache_salt' has half a surrogate"),
        (user("a", chat_template="{{ b }}", chat_template_kwargs={"b": "\ud83d"}), "surrogate"),
        (ask_about([None], "?"), "missing or null"),
    ],
)
def test_a_bad_prompt_is_explained(processor, prompt, message):
    with pytest.raises(RequestError, match=message):
        processor(prompt)
