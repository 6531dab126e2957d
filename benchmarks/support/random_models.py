"""Checkpoints of the real models' sizes, with random weights and a reference recipe's tokenizer."""

import json
import math
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from foveate.models.families.base import ModelConfig
from foveate.models.families.loader import read_model_config
from foveate.models.kernels.reference import Kernels
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.quantization.base import QuantFormat
from foveate.models.loading.weights import Weights
from foveate.models.parallel import TPGroup

_RECIPES = Path(__file__).parents[2] / "tests/reference"
_NUMBERS_A_FILE = 2**28
_PACKED = (".qweight", ".qzeros")  # int32
_NOT_READ_A_TOKEN = (
    "vision",
    "visual",
    "projector",
    "embed_tokens",
    "image_newline",
    "view_seperator",
)

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class RandomModel:
    name: str
    recipe: str
    prompt: str
    sizes: Mapping[str, Any]  # overrides for the recipe's tiny config
    has_peer: bool = False  # in transformers' own classes
    image_size: tuple[int, int] = (640, 427)

    def save_config(self, folder: Path) -> ModelConfig:
        shutil.copytree(_RECIPES / self.recipe / "checkpoint", folder, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text())
        for key, value in self.sizes.items():
            config[key] = config[key] | value if isinstance(value, dict) else value
        (folder / "config.json").write_text(json.dumps(config))
        return read_model_config(Checkpoint(folder))


class _RandomQwen(RandomModel):
    """Has no recipe: the tests' builders write its tokenizer and its real configs."""

    def save_config(self, folder: Path) -> ModelConfig:
        from tests.support.checkpoints import qwen_sizes, qwen_vl

        qwen_vl.save_tiny_checkpoint(folder, self.recipe)
        (folder / "model.safetensors").unlink()
        tiny = json.loads((folder / "config.json").read_text())
        qwen_sizes.save_published_configs(self.name, folder)
        config = json.loads((folder / "config.json").read_text())
        config |= {key: value for key, value in tiny.items() if key.endswith("_token_id")}
        config |= self.sizes
        (folder / "config.json").write_text(json.dumps(config))
        return read_model_config(Checkpoint(folder))


QWEN = _RandomQwen(
    "Qwen3-VL-2B",
    "qwen3_vl",
    "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>Describe it.<|im_end|>\n",
    {},
    image_size=(1024, 768),
)
QWEN_AWQ = _RandomQwen(
    "Qwen2.5-VL-7B",
    "qwen2_5_vl",
    QWEN.prompt,
    {
        "quantization_config": {
            "quant_method": "awq",
            "bits": 4,
            "group_size": 128,
            "version": "gemm",
            "zero_point": True,
            "modules_to_not_convert": ["visual"],
        }
    },
    image_size=(224, 224),  # it is here for its decode steps
)
PHI = RandomModel(
    "Phi-3.5-vision",
    "phi35_vision",
    "<|user|>\n<|image_1|>\nDescribe this image in detail.<|end|>\n<|assistant|>\n",
    {
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "vocab_size": 32064,
        "original_max_position_embeddings": 4096,
        "rope_scaling": {"short_factor": [1.0] * 48, "long_factor": [32.0] * 48},
        "vision_config": {
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "num_hidden_layers": 24,
            "num_attention_heads": 16,
        },
    },
    has_peer=True,
)
DEEPSEEK = RandomModel(
    "DeepSeek-VL2-tiny",
    "deepseek_vl2_tiny",
    "<|User|>: <image>\nDescribe this image in detail.\n\n<|Assistant|>:",
    {
        "language_config": {
            "hidden_size": 1280,
            "intermediate_size": 6848,
            "moe_intermediate_size": 896,
            "n_routed_experts": 64,
            "num_experts_per_tok": 6,
            "num_hidden_layers": 12,
            "num_attention_heads": 10,
            "num_key_value_heads": 10,
            "vocab_size": 129280,
        },
        "projector_config": {"input_dim": 1152, "n_embed": 1280},
        "vision_config": {"layers": 27, "mlp_ratio": 3.7362, "width": 1152},
    },
)


@dataclass(frozen=True)
class _Wishes:
    """An empty tensor source that records which tensors are requested."""

    shapes: Shapes = field(default_factory=dict)
    asked: Shapes = field(default_factory=dict)

    def read(self, name: str) -> torch.Tensor:
        raise KeyError(name)


@dataclass(frozen=True, slots=True)
class _Asking(Weights):
    source: _Wishes

    def has(self, name: str) -> bool:
        """Qwen's tower is published with q, k and v fused, and transformers reads only that."""
        return "visual." in self.prefix and name == "qkv.weight"

    def stored(self, name: str, *shape: int) -> torch.Tensor:
        self.source.asked[self.prefix + name] = shape
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def tensor_shapes(config: ModelConfig) -> Shapes:
    """As stored. A quantized config must be AWQ's."""
    wishes = _Wishes()
    kernels = Kernels(torch.device("meta"), torch.bfloat16)
    replace(config, quant_format=None).build(_Asking(wishes, kernels, TPGroup()))
    if config.quant_format is None:
        return wishes.asked
    shapes: Shapes = {}
    for name, shape in wishes.asked.items():
        shapes |= _awq_shapes(name, shape, config.quant_format)
    return shapes


def _awq_shapes(name: str, shape: tuple[int, ...], awq: QuantFormat) -> Shapes:
    module = name.removesuffix(".weight")
    if len(shape) != 2 or ".layers." not in name or not awq.lists([module], "decoder"):
        return {name: shape}
    outputs, inputs = shape
    groups = awq.layout(module).groups(inputs)
    return {
        f"{module}.qweight": (inputs, outputs // 8),
        f"{module}.qzeros": (groups, outputs // 8),
        f"{module}.scales": (groups, outputs),
    }


def save_weights(config: ModelConfig, folder: Path, device: torch.device) -> None:
    """Generates the weights on `device`, a few hundred megabytes at a time."""
    shards: list[Shapes] = [{}]
    for name, shape in tensor_shapes(config).items():
        if sum(map(math.prod, shards[-1].values())) > _NUMBERS_A_FILE:
            shards.append({})
        shards[-1][name] = shape
    files = {}
    for number, shapes in enumerate(shards):
        file = f"model-{number:03}.safetensors"
        save_file({n: _draw(n, shape, device) for n, shape in shapes.items()}, folder / file)
        files |= dict.fromkeys(shapes, file)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files})
    )


def _draw(name: str, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    if name.endswith(_PACKED):
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=device).cpu()
    if name.endswith(".scales"):
        return torch.empty(shape, dtype=torch.float16).uniform_(0.002, 0.003)
    centre = float("norm" in name and name.endswith("weight"))
    drawn = torch.empty(shape, device=device).uniform_(centre - 0.03, centre + 0.03)
    return drawn.bfloat16().cpu()


def bytes_per_token(
    config: ModelConfig, context: float, weight_size: int, cached_size: int
) -> float:
    """The bytes that one sequence's decode step reads. The sizes are bytes per float."""
    decoder = config.decoder
    weights = float(decoder.tied_head * decoder.vocab_size * decoder.hidden)
    used = decoder.experts.routing.active / decoder.experts.experts if decoder.experts else 1
    for name, shape in tensor_shapes(config).items():
        if not any(part in name for part in _NOT_READ_A_TOKEN):
            size = 4 / weight_size if name.endswith(_PACKED) else 1
            weights += math.prod(shape) * size * (used if ".experts." in name else 1)
    cached = context * sum(spec.cached_per_token(TPGroup()) for spec in decoder.attention)
    return weights * weight_size + cached * cached_size
