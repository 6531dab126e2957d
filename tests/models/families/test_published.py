"""The real models' configs, built on the meta device against their published tensors."""

import gzip
import json
import shutil

import pytest
import torch

from foveate import ModelError
from foveate.models.families.loader import load_model, read_model_config
from foveate.models.kernels.reference import Kernels
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.parallel import TPGroup
from tests.support.checkpoints.recipes import NAMES, SHARED, needs_shared, read

pytestmark = needs_shared
FOLDERS = [
    *(f"{name}/published" for name in NAMES if name != "llava_next"),
    "llava_next/published/mistral-7b",
    "llava_next/published/34b",
]


class Shapes:
    def __init__(self, folder):
        if (folder / "tensors.json").is_file():
            shapes = read(folder / "tensors.json")["tensors"]
        else:
            shapes = json.loads(gzip.decompress((folder / "tensors.json.gz").read_bytes()))
        self.shapes = {name: tuple(shape) for name, shape in shapes.items()}
        self.used = set()

    def read(self, name):
        self.used.add(name)
        return torch.empty(self.shapes[name], dtype=torch.bfloat16, device="meta")


def build(folder, source):
    config = read_model_config(Checkpoint(folder))
    return load_model(config, source, Kernels(torch.device("meta"), torch.bfloat16), TPGroup())


@pytest.mark.parametrize("name", FOLDERS)
def test_exactly_the_published_tensors_are_accounted_for(name):
    source = Shapes(SHARED / name)
    build(SHARED / name, source)
    # What the publishers store and never use: CLIP's last block and norm, and SigLIP's pooling.
    unused = ("attn_pool.",) if "deepseek" in name else ()
    if name.startswith(("phi", "llava")):
        unused = ("vision_model.encoder.layers.23.", "vision_model.post_layernorm.")
    assert source.used == {n for n in source.shapes if not any(part in n for part in unused)}


def test_that_check_can_fail(tmp_path):
    folder = shutil.copytree(SHARED / FOLDERS[0], tmp_path / "model")
    source = Shapes(folder)
    source.shapes["language.model.layers.99.mlp.gate.weight"] = (1,)
    with pytest.raises(ModelError, match=r"layers\.99"):
        build(folder, source)


@pytest.mark.parametrize("name", ["deepseek_vl2_small", "deepseek_vl2"])
def test_the_cache_holds_the_latent_and_not_expanded_heads(name):
    folder = SHARED / name / "published"
    cache = build(folder, Shapes(folder)).decoder.allocate_cache(1, 1)[0]
    assert cache.keys.numel() == 512 + 64
    assert cache.values._base is cache.keys
