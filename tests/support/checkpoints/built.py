"""The native families whose tiny checkpoints transformers builds, and its answers for them."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tests.support.checkpoints import gemma3, internvl, internvl_original, qwen_vl, smolvlm2
from tests.support.checkpoints.idefics3 import Case
from tests.support.parity import answers_of
from tests.support.pictures import picture

# By name: the function that saves a checkpoint in a folder, and the one that opens its reference.
BUILDERS = {
    **{
        kind: (partial(qwen_vl.save_tiny_checkpoint, kind=kind), qwen_vl.reference)
        for kind in qwen_vl.KINDS | qwen_vl.RECURRENT_KINDS
    },
    "gemma3": (gemma3.save_tiny_checkpoint, gemma3.reference),
    "internvl_hf": (partial(internvl.save_tiny_checkpoint, model_type="qwen3"), internvl.reference),
    "internvl": (internvl_original.save_tiny_checkpoint, internvl_original.reference),
    "smolvlm2": (smolvlm2.save_tiny_checkpoint, smolvlm2.reference),
}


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


@dataclass
class Built:
    folder: Path
    cases: list
    expected: list
    name: str = ""


def build(name, folder):
    save, open_reference = BUILDERS[name]
    save(folder)
    cases = questions()
    return Built(folder, cases, answers_of(open_reference(folder), cases), name)
