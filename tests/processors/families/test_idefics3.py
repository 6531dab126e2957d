"""Token ids and pixels against transformers' Pillow processor."""

import random

import numpy as np
import pytest
from transformers import AutoProcessor

from foveate.processors.prompts import Chat
from tests.support.checkpoints.idefics3 import Case
from tests.support.pictures import photograph, picture


def check(processor, reference, case, rows):
    text = reference.apply_chat_template(case.messages, add_generation_prompt=True)
    expected = reference(
        text=text,
        images=case.images,
        do_rescale=False,
        do_normalize=False,
        input_data_format="channels_last",
        **case.options,
    )
    got = processor(Chat(messages=case.messages, mm_processor_kwargs=case.options))
    assert got.text == text
    assert got.token_ids == list(expected["input_ids"][0])
    pixels = np.stack([got.items[tile].pixels for tile in got.layout[::rows, 0]])
    np.testing.assert_array_equal(pixels.transpose(0, 3, 1, 2), expected["pixel_values"][0])


def test_random_sizes_and_options(processor, tiny_reference):
    rng = random.Random(0)
    for seed in range(150):
        sizes = [(rng.randint(5, 300), rng.randint(5, 300)) for _ in range(rng.randint(1, 3))]
        options = rng.choice(
            [
                {},
                {"do_image_splitting": False},
                {"size": {"longest_edge": rng.randint(20, 260)}},
                {"size": {"width": rng.randint(20, 99), "height": rng.randint(20, 99)}},
            ]
        )
        case = Case("Compare them.", [picture(*size, seed) for size in sizes], options)
        check(processor, tiny_reference.processor, case, rows=4)


@pytest.mark.parametrize(
    "options", [{}, {"do_image_splitting": False}, {"size": {"longest_edge": 5000}}], ids=str
)
def test_the_real_settings(make_processor, smolvlm, options):
    reference = AutoProcessor.from_pretrained(smolvlm, backend="pil")
    case = Case("Pick:\n\n1. a rocket\n2.  ½ a cat", [photograph("rocket.jpg")], options)
    check(make_processor(smolvlm), reference, case, rows=64)


def test_the_fallback_template_equals_the_publishers(make_processor, smolvlm):
    processor = make_processor(smolvlm, detail="low")
    messages = [
        {"role": "system", "content": "Be brief."},
        *Case("What is it?", [picture(9, 9)]).messages,
        {"role": "assistant", "content": "Noise."},
        {"role": "user", "content": ["And this? ", {"type": "image", "image": picture(8, 8)}]},
    ]
    fallback = Chat(messages=messages, chat_template=processor.family.fallback_template)
    assert processor(fallback).text == processor(Chat(messages=messages)).text
