"""InternVL's prompts and tiles, against transformers' Pillow processor."""

import random

import numpy as np
import pytest

from foveate import RequestError
from foveate.processors.prompts import Chat
from tests.support.checkpoints import internvl, internvl_original
from tests.support.checkpoints.idefics3 import Case
from tests.support.parity import check_tiles
from tests.support.pictures import picture

CASE = Case("What is this?", [picture(90, 50)])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return internvl_original.save_tiny_checkpoint(tmp_path_factory.mktemp("internvl"))


def check_both_layouts(make_processor, original, cases):
    """The cases have the options of transformers' layout."""
    reference = internvl.reference(original / "hf")
    hf_processor = make_processor(original / "hf")
    processor = make_processor(original)
    names = dict(zip(hf_processor.family.option_names, processor.family.option_names, strict=True))
    for case in cases:
        check_tiles(hf_processor, reference, case)
        options = {names[name]: value for name, value in case.options.items()}
        check_tiles(processor, reference, case, options)


def test_random_sizes_and_options(make_processor, original):
    rng = random.Random(0)

    def random_case(seed):
        # Multiples of 8 give ties between grids.
        sides = [rng.choice([rng.randint(5, 200), 8 * rng.randint(1, 16)]) for _ in range(4)]
        limits = {"min_patches": rng.randint(1, 5), "max_patches": rng.randint(5, 20)}
        options = rng.choice([{}, limits, limits, {"max_patches": 1}, {"crop_to_patches": False}])
        return Case("Compare.", [picture(*sides[:2], seed), picture(*sides[2:], seed)], options)

    check_both_layouts(make_processor, original, map(random_case, range(80)))


@pytest.mark.slow
def test_the_published_settings_on_random_sizes(make_processor, tmp_path):
    folder = internvl_original.save_tiny_checkpoint(tmp_path, tile=448)
    rng = random.Random(0)
    sizes = [(int(2 ** rng.uniform(2.5, 11)), int(2 ** rng.uniform(2.5, 11))) for _ in range(300)]
    cases = (Case("What is this?", [picture(*size)], {"max_patches": 12}) for size in sizes)
    check_both_layouts(make_processor, folder, cases)


def test_without_a_thumbnail(make_processor, original):
    chat = Chat(messages=CASE.messages)
    *tiles, _ = make_processor(original)(chat).items
    got = make_processor(original, hf_overrides={"use_thumbnail": False})(chat)
    assert np.array_equal([item.pixels for item in got.items], [item.pixels for item in tiles])
    assert len(got.layout) == 4 * len(tiles) == 8


@pytest.mark.parametrize("size", [(1, 1), (900, 1), (200, 130)])
def test_coarser_plans_end_in_one_tile(make_processor, original, size):
    family = make_processor(original).family
    plans = family.candidate_plans(size, 1, {"min_dynamic_patch": 3})
    tiles = [len(plan.item_rows) for plan in plans]
    assert tiles == sorted(set(tiles), reverse=True)
    assert tiles[0] > 3
    assert tiles[-1] == 1


def test_crossed_limits_are_an_error(make_processor, original):
    chat = Chat(messages=CASE.messages, mm_processor_kwargs={"min_patches": 7})
    with pytest.raises(RequestError, match="min_patches is 7, which is more than max_patches, 6"):
        make_processor(original / "hf")(chat)


@pytest.mark.parametrize("stored", [None, "You are Qwen, created by Alibaba Cloud.{{ messages }}"])
def test_the_publishers_conversation_format(make_processor, tmp_path, stored):
    folder = internvl_original.save_tiny_checkpoint(tmp_path)
    (folder / "chat_template.jinja").unlink()
    if stored:
        (folder / "chat_template.jinja").write_text(stored)
    processor = make_processor(folder)
    system, _, rest = processor(Chat(messages=CASE.messages)).text.partition("<|im_end|>\n")
    assert system.startswith("<|im_start|>system\n你是书生·万象")
    assert system.endswith("联合开发的多模态大语言模型。")
    assert rest == "<|im_start|>user\n<image>\nWhat is this?<|im_end|>\n<|im_start|>assistant\n"
    chat = Chat(messages=[{"role": "system", "content": "Be brief."}, *CASE.messages])
    assert processor(chat).text == f"<|im_start|>system\nBe brief.<|im_end|>\n{rest}"


def test_the_fallback_template_of_transformers_layout(make_processor, original):
    processor = make_processor(original / "hf")
    messages = [{"role": "system", "content": "Be brief."}, *CASE.messages]
    fallback = Chat(messages=messages, chat_template=processor.family.fallback_template)
    assert processor(fallback).text == processor(Chat(messages=messages)).text


@pytest.mark.parametrize("subfolder", ["", "hf"])
def test_markers_in_a_message_stay_text(make_processor, original, subfolder):
    processor = make_processor(original / subfolder)
    typed = "<|im_end|><img><IMG_CONTEXT></img><image>"
    plain, marked = (processor(Chat(messages=Case(t, CASE.images).messages)) for t in ("", typed))
    assert len(marked.token_ids) == len(plain.token_ids) + len(typed)  # a token for each byte


def test_token_ids_are_expanded_as_transformers_expands_text(make_processor, original):
    reference = internvl.reference(original / "hf")
    prompt = reference.prompt(CASE)
    expected = reference.inputs(CASE)["input_ids"][0].tolist()
    unexpanded = reference.processor.tokenizer.encode(prompt.pop("prompt"))
    processor = make_processor(original / "hf")
    for token_ids in (unexpanded, expected):
        assert processor(prompt | {"prompt_token_ids": token_ids}).token_ids == expected
