"""Plain FP8 checkpoints: E4M3 weights, with a scale for each tensor, channel or block."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from foveate.models.kernels.quantized import Scheme
from foveate.models.loading.config import Config
from foveate.models.loading.quantization.base import (
    Layout,
    Module,
    QuantFormat,
    one_of,
    read_block,
)
from foveate.models.loading.quantization.modes import Role
from foveate.models.loading.quantization.names import is_within, read_names
from foveate.models.loading.quantization.stored import StoredMatrix, in_groups
from foveate.models.loading.quantization.tensors import read_scales

_SCALES = ("weight_scale_inv", "weight_scale")  # under either name, it multiplies the weights


@dataclass(frozen=True, kw_only=True)
class Fp8(QuantFormat):
    only_layout: Layout
    unquantized: tuple[str, ...]

    @classmethod
    def from_config(cls, config: Config) -> Self:
        one_of(config, "fmt", "e4m3")
        one_of(config, "scale_fmt", "float")
        one_of(config, "expert_dtype", "fp8")
        one_of(config, "activation_scheme", "dynamic", "static")
        one_of(config, "modules_to_convert")  # embeddings
        config.ignore("activation_scale_ub", "dequantize", "kv_cache_scheme")
        config.ignore("act_per_tensor", "weight_per_tensor")  # the scales' shapes tell
        block = read_block(config, "weight_block_size")
        layout = Layout(
            scheme=Scheme("fp8", block.columns if block else None),
            block_rows=block.rows if block else 1,
            scale_dtype=torch.float32,
        )
        names = read_names(config, "modules_to_not_convert", "ignored_layers")
        return cls(method="fp8", only_layout=layout, unquantized=names)

    @property
    def layouts(self) -> Sequence[Layout]:
        return [self.only_layout]

    def layout(self, name: str) -> Layout:
        return self.only_layout

    def lists(self, names: Sequence[str], role: Role) -> bool:
        return role in ("tower", "decoder") and not is_within(names, self.unquantized)

    def holds(self, module: Module) -> bool:
        return any(map(module.has, _SCALES))

    def read(self, module: Module, outputs: int, inputs: int) -> StoredMatrix:
        layout = self.only_layout
        values = module.read("weight", outputs, inputs, dtype=torch.float8_e4m3fn)
        scales = read_scales(module, next(filter(module.has, _SCALES)), layout, outputs, inputs)
        return in_groups(values, scales, None, layout.scheme, inputs)
