"""Quantized checkpoints, each with a copy of the same weights that its library has unpacked."""

import json
import re
import shutil
from dataclasses import dataclass
from functools import partial

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import qwen_vl
from tests.support.checkpoints.built import Built, questions
from tests.support.checkpoints.idefics3 import Case, Reference
from tests.support.checkpoints.packers import Awq, CompressedTensors, Fp8, Gptq
from tests.support.pictures import photograph

_TOWER = {"hidden_size": 32, "intermediate_size": 64, "depth": 2}
# Two ranks get three and two of the MLP's groups of 32, and their heads cut a group in half.
_DECODER = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
}
_NOT_LINEAR = r"embed|norm"
_int4 = partial(CompressedTensors, "pack-quantized", num_bits=4, group_size=32)
_fp8 = partial(CompressedTensors, "float-quantized", type="float")


@dataclass(frozen=True)
class Recipe:
    packer: object
    unquantized: tuple = ("visual", "lm_head")
    experts: bool = False
    stacked: bool = False  # the experts stay in two tensors a layer


_ALL = ()
_ROUTED = ("visual", "lm_head", "mlp.gate")
RECIPES = {
    "awq": Recipe(Awq()),
    "awq-experts": Recipe(Awq(), _ROUTED, experts=True),
    "gptq": Recipe(Gptq()),
    "gptq-act-order": Recipe(Gptq(sym=False, desc_act=True)),
    "gptq-v2-by-row": Recipe(Gptq(group_size=-1, sym=False, checkpoint_format="gptq_v2")),
    "gptq-8": Recipe(Gptq(8, desc_act=True)),
    "gptq-8-asymmetric": Recipe(Gptq(8, sym=False)),
    "gptq-8-asymmetric-act-order": Recipe(Gptq(8, sym=False, desc_act=True)),
    "w4a16": Recipe(_int4(), _ALL),
    "w4a16-asymmetric": Recipe(_int4(symmetric=False)),
    "w4a16-act-order": Recipe(_int4(shuffled=True), ("lm_head",)),
    "w4a16-experts": Recipe(_int4(), _ROUTED, experts=True),
    "w4a16-but-k": Recipe(_int4(), ("visual", "lm_head", "k_proj")),
    "w8a16": Recipe(CompressedTensors("pack-quantized", group_size=32)),
    "w8a8": Recipe(CompressedTensors("int-quantized", strategy="channel")),
    "w8a8-asymmetric": Recipe(
        CompressedTensors("int-quantized", strategy="channel", symmetric=False)
    ),
    "ct-fp8": Recipe(_fp8(strategy="channel"), ("lm_head",)),
    "ct-fp8-tensor": Recipe(_fp8(strategy="tensor")),
    "ct-fp8-block": Recipe(_fp8(strategy="block", block_structure=[64, 64])),
    "fp8-tensor": Recipe(Fp8("tensor"), ("lm_head",)),
    "fp8-channel": Recipe(Fp8("channel")),
    "fp8-block": Recipe(Fp8("block")),
    "fp8-stacked-experts": Recipe(Fp8("block"), _ROUTED, experts=True, stacked=True),
}


def _pack_experts(name, stack, recipe):
    """`stack` is [experts, outputs, inputs]. Published stacks are transposed."""
    if recipe.stacked:
        tensors, unpacked = recipe.packer(stack.mT.contiguous())
        return {name + kind.removeprefix("weight"): t for kind, t in tensors.items()}, unpacked.mT
    scope, _, fused = name.rpartition(".")
    parts = ("gate_proj", "up_proj") if fused == "gate_up_proj" else (fused,)
    stored = {}
    matrices = []
    for number, expert in enumerate(stack):
        for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
            tensors, unpacked = recipe.packer(matrix.contiguous())
            stored |= {f"{scope}.{number}.{part}.{kind}": t for kind, t in tensors.items()}
            matrices.append(unpacked)
    return stored, torch.cat(matrices).view(stack.shape)


def save_quantized(source, folder, recipe):
    """Writes `folder`/packed and `folder`/unpacked, from the checkpoint at `source`."""
    packed = {}
    unpacked = {}
    skipped = "|".join([_NOT_LINEAR, *(rf"{name}\." for name in recipe.unquantized)])
    for name, tensor in load_file(source / "model.safetensors").items():
        if ".experts." in name and tensor.ndim == 3:
            stored, unpacked[name] = _pack_experts(name, tensor.float(), recipe)
            packed |= stored
        elif name.endswith(".weight") and tensor.ndim == 2 and not re.search(skipped, name):
            tensors, unpacked[name] = recipe.packer(tensor.float())
            module = name.removesuffix("weight")
            packed = {module + kind: t for kind, t in tensors.items()} | packed  # keeps a real bias
        else:
            packed[name] = unpacked[name] = tensor
    for kind, tensors in (("packed", packed), ("unpacked", unpacked)):
        shutil.copytree(source, folder / kind, ignore=shutil.ignore_patterns("model.safetensors"))
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(tensors, folder / kind / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = recipe.packer.config(list(recipe.unquantized))
    (folder / "packed/config.json").write_text(json.dumps(config))
    return folder / "packed", folder / "unpacked"


def pack_smolvlm(source, folder):
    """The real weights as W4A16, the tower's too, and transformers' answer for them unpacked."""
    recipe = Recipe(_int4(group_size=64, symmetric=False), ("lm_head",))
    packed, unpacked = save_quantized(source, folder, recipe)
    case = Case(
        "Describe this image.", [photograph("astronaut.png")], {"do_image_splitting": False}
    )
    return packed, Reference(unpacked).answer(case, 24)


def save_source(folder, experts):
    if experts:
        sizes = {**_DECODER, "moe_intermediate_size": 160, "num_experts": 3}
        return qwen_vl.save_tiny_checkpoint(folder, "qwen3_vl_moe", **sizes)
    return qwen_vl.save_tiny_checkpoint(folder, vision_config=_TOWER, **_DECODER)


class QuantizedCheckpoints:
    """Builds each recipe's tiny checkpoints once."""

    def __init__(self, folder):
        self._folder = folder

    def source(self, experts=False):
        folder = self._folder / f"source-{experts}"
        return folder if folder.exists() else save_source(folder, experts)

    def folders(self, name):
        folder = self._folder / name
        if not folder.exists():
            save_quantized(self.source(RECIPES[name].experts), folder, RECIPES[name])
        return folder / "packed", folder / "unpacked"

    def built(self, name):
        """The packed checkpoint, and transformers' answers for the unpacked one."""
        packed, unpacked = self.folders(name)
        reference = qwen_vl.reference(unpacked)
        cases = questions()[:2]
        return Built(packed, cases, [reference.answer(case, 6) for case in cases])
