"""Checkpoints with remote code."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from tests.support.checkpoints.idefics3 import Reference, few_cases
from tests.support.checkpoints.recipes import read

CODE = Path(__file__).with_name("toy_vlm")
TOKENIZER = {"AutoTokenizer": [None, "tokenization_toy.ToyTokenizer"]}


def edit(path, **changes):
    """Updates keys in a JSON file. None removes a key."""
    values = (read(path) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not None}))


def add_code(folder):
    for path in CODE.glob("*.py"):
        shutil.copyfile(path, folder / path.name)
    edit(folder / "tokenizer_config.json", auto_map=TOKENIZER, tokenizer_class="ToyTokenizer")


def save_toy(tiny, folder):
    """An architecture that exists only as remote code, with `tiny`'s vocabulary."""
    folder.mkdir(exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(tiny / name, folder / name)
    add_code(folder)
    stored = read(tiny / "config.json")
    edit(
        folder / "config.json",
        model_type="toy_vlm",
        architectures=["ToyModel"],
        text_config=stored["text_config"],
        image_token_id=stored["image_token_id"],
        auto_map={
            "AutoConfig": "configuration_toy.ToyConfig",
            "AutoModelForCausalLM": "modeling_toy.ToyModel",
            "AutoModelForTokenClassification": "absent.NeverNeeded",
        },
    )
    processors = {
        "AutoProcessor": "processing_toy.ToyProcessor",
        "AutoImageProcessor": "processing_toy.ToyImageProcessor",
    }
    edit(folder / "preprocessor_config.json", auto_map=processors)
    edit(folder / "tokenizer_config.json", processor_class=None)
    decoder = transformers.LlamaModel(transformers.LlamaConfig(**stored["text_config"]))
    shapes = {f"decoder.{name}": weight.shape for name, weight in decoder.state_dict().items()}
    shapes |= {"tower.weight": (48, 192), "tower.bias": (48,), "lm_head.weight": (320, 48)}
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: ("norm" in name) + 0.2 * torch.randn(shape, generator=generator)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_witnessed(tiny, folder, witness):
    """A copy of `tiny` that loads only through a remote config class, which renames a key."""
    shutil.copytree(tiny, folder)
    witness.mkdir(exist_ok=True)
    add_code(folder)
    edit(
        folder / "config.json",
        scale_factor=1,
        own_scale_factor=2,
        witness=str(witness),
        auto_map={"AutoConfig": "configuration_witness.WitnessConfig"},
    )
    return folder


class ToyReference(Reference):
    def __init__(self, folder):
        self.processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=True)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, trust_remote_code=True
        )
        self.model.generation_config.eos_token_id = None


def toy_answers(folder):
    return list(map(ToyReference(folder).answer, few_cases()))
