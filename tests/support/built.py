"""The native families whose tiny checkpoints transformers builds, and its answers for them."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tests.support import qwen_vl
from tests.support.idefics3 import Case
from tests.support.pictures import picture

# By name: the function that saves a checkpoint in a folder, and the one that opens its reference.
BUILDERS = {
    **{
        kind: (partial(qwen_vl.save_tiny_checkpoint, kind=kind), qwen_vl.reference)
        for kind in qwen_vl.KINDS
    },
}
TOLERANCE = 1e-3


def questions():
    """No image, one, several, odd sizes and repeats."""
    wide, tall, speck, line = picture(90, 50), picture(37, 75, 1), picture(1, 1, 2), picture(130, 3)
    return [
        Case("Say something."),
        Case("What is this?", [wide]),
        Case("And this, which is the same?", [wide]),
        Case("Compare them.", [tall, wide, tall]),
        Case("Can you see these?", [speck, line]),
    ]


def answers(reference, cases):
    return [replace(reference.answer(case, tokens=8), tolerance=TOLERANCE) for case in cases]


@dataclass
class Built:
    folder: Path
    cases: list
    expected: list


def build(name, folder):
    save, open_reference = BUILDERS[name]
    save(folder)
    cases = questions()
    return Built(folder, cases, answers(open_reference(folder), cases))
