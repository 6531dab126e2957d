"""Reference recipes: tiny checkpoints in the published layouts, with the publishers' answers."""

import json
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.support.answers import Expected
from tests.support.pictures import picture

CARRIED = Path(__file__).parents[2] / "reference"
SHARED = Path(__file__).parents[4] / "shared" / "reference"
NAMES = sorted(path.name for path in CARRIED.iterdir() if path.is_dir())
needs_shared = pytest.mark.skipif(
    not SHARED.is_dir(), reason="needs the publishers' files, in ../shared/reference"
)


@dataclass
class ReferenceCase(Expected):
    name: str = ""
    messages: list | None = None


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def draw_weights(recipe):
    spec = read(recipe / "tensors.json")
    weights = {}
    for name, entry in spec["tensors"].items():
        rng = np.random.RandomState(zlib.crc32(f"{spec['seed']}:{name}".encode()))
        values = rng.standard_normal(entry["shape"]) * entry["std"] + entry["mean"]
        weights[name] = torch.tensor(values, dtype=torch.float32).bfloat16()
    return weights


def materialize(recipe, folder, weights=None):
    folder.mkdir(parents=True, exist_ok=True)
    for path in (recipe / "checkpoint").iterdir():
        shutil.copyfile(path, folder / path.name)
    save_file(weights or draw_weights(recipe), folder / "model.safetensors", {"format": "pt"})
    return folder


def image_token_id(folder):
    added = {t["content"]: t["id"] for t in read(folder / "tokenizer.json")["added_tokens"]}
    return next(added[name] for name in ("<|image|>", "<IMG_CONTEXT>", "<image>") if name in added)


def expand_runs(runs, image_id):
    return [image_id if token == -1 else token for token, count in runs for _ in range(count)]


def load_cases(recipe):
    stored = read(recipe / "cases.json")
    image_id = image_token_id(recipe / "checkpoint")
    cases = []
    for case in stored["cases"]:
        images = [picture(**image) for image in case["images"]]
        prompt = {
            "prompt": case["prompt"],
            "multi_modal_data": {"image": images},
            "mm_processor_kwargs": case.get("mm_processor_kwargs"),
        }
        unused = iter(images)
        for message in case.get("messages") or ():
            for part in message["content"]:
                if part["type"] == "image":
                    part["image"] = next(unused)
        cases.append(
            ReferenceCase(
                prompt,
                expand_runs(case["prompt_token_runs"], image_id),
                case["token_ids"],
                case["logprobs"],
                stored["tolerance"],
                case["name"],
                case.get("messages"),
            )
        )
    return cases
