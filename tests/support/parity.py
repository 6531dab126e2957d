"""Checks of a native family against transformers: answers, pixels, and full-size tensor lists."""

import logging
from dataclasses import replace

import numpy as np
import torch

from foveate import LLM
from foveate.models.families.loader import load_model, read_model_config
from foveate.models.kernels.reference import Kernels
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.parallel import TPGroup
from foveate.processors.prompts import Chat
from tests.support.answers import check_alone, check_together
from tests.support.checkpoints.idefics3 import Case
from tests.support.pictures import picture


def varied_cases():
    """No image, one, several, odd sizes, and a repeated image."""
    wide = picture(90, 50)
    return [
        Case("Say something."),
        Case("What is this?", [wide]),
        Case("What is this?", [picture(90, 50, 1)]),
        Case("Compare them.", [picture(17, 131, 2), picture(33, 31, 3), picture(5, 7, 4)]),
        Case("Are they the same?", [wide, wide]),
    ]


def answers_of(reference, cases, tokens=8):
    return [replace(reference.answer(case, tokens), tolerance=1e-3) for case in cases]


def check_native(model, cases, expected, caplog):
    """As raw prompts in one batch, then alone on warm caches, then as chat. Nothing may warn."""
    caplog.clear()
    with caplog.at_level(logging.WARNING), LLM(model, dtype="float32") as llm:
        assert not [r.message for r in caplog.records if r.name.startswith("foveate")]
        check_together(llm, expected)
        check_alone(llm, expected)
        for case, answer in zip(cases, expected, strict=True):
            (output,) = llm.chat(case.messages, answer.params, mm_processor_kwargs=case.options)
            answer.check(output)


def check_tiles(processor, reference, case, options=None):
    """Compares prompt ids and 8-bit tiles. `options` replace the case's, for `processor` only."""
    expected = reference.processor(
        text=reference.prompt(case)["prompt"],
        images=case.images,
        do_rescale=False,
        do_normalize=False,
        input_data_format="channels_last",
        **case.options,
    )
    got = processor(Chat(messages=case.messages, mm_processor_kwargs=options or case.options))
    assert got.token_ids == list(expected["input_ids"][0])
    first_rows = got.layout[got.layout[:, 1] == 0]
    tiles = np.stack([got.items[item].pixels for item in first_rows[:, 0]]).transpose(0, 3, 1, 2)
    assert np.array_equal(tiles, np.reshape(expected["pixel_values"], (-1, *tiles.shape[1:])))


def meta_tensors(model_class, config):
    with torch.device("meta"):
        return model_class(config).state_dict()


class _MetaFiles:
    def __init__(self, tensors):
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self.unread = set(self.shapes)

    def read(self, name):
        self.unread.discard(name)
        return torch.empty(self.shapes[name], dtype=torch.bfloat16, device="meta")


def unread_tensors(folder, tensors):
    """Builds the folder's model on the meta device. Returns the tensors that it did not read."""
    source = _MetaFiles(tensors)
    kernels = Kernels(torch.device("meta"), torch.bfloat16)
    load_model(read_model_config(Checkpoint(folder)), source, kernels, TPGroup())
    return source.unread
