"""AWQ checkpoints, in AutoAWQ's GEMM layout."""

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
    read_group_size,
)
from foveate.models.loading.quantization.gptq import CALIBRATION_KEYS
from foveate.models.loading.quantization.modes import Role
from foveate.models.loading.quantization.names import is_within, read_names
from foveate.models.loading.quantization.stored import StoredMatrix, in_groups
from foveate.models.loading.quantization.tensors import as_bytes, fields

# An int32 holds eight outputs, in the order 0, 2, 4, 6, 1, 3, 5, 7. This is each one's place.
_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


@dataclass(frozen=True, kw_only=True)
class Awq(QuantFormat):
    only_layout: Layout
    unquantized: tuple[str, ...]

    @classmethod
    def from_config(cls, config: Config) -> Self:
        for key in ("bits", "w_bit"):
            one_of(config, key, 4)
        for key in ("version", "format", "checkpoint_format"):
            one_of(config, key, "gemm")
        one_of(config, "zero_point", True)
        one_of(config, "pack_dtype", "int32")
        if config.optional("backend", str) == "llm-awq":
            one_of(config, "backend", "autoawq")
        config.ignore(*CALIBRATION_KEYS, "*fuse*", "sym", "desc_act", "lm_head", "modules_in_*")
        key = "q_group_size" if "q_group_size" in config.values else "group_size"
        scheme = Scheme("int4", read_group_size(config, key, 128))
        return cls(
            method="awq",
            only_layout=Layout(scheme=scheme, symmetric=False, scale_dtype=torch.float16),
            unquantized=read_names(config, "modules_to_not_convert"),
        )

    @property
    def layouts(self) -> Sequence[Layout]:
        return [self.only_layout]

    def layout(self, name: str) -> Layout:
        return self.only_layout

    def lists(self, names: Sequence[str], role: Role) -> bool:
        """AutoAWQ quantizes only the decoder's layers, and does not always list the rest."""
        return role == "decoder" and not is_within(names, self.unquantized)

    def holds(self, module: Module) -> bool:
        return module.has("qweight")

    def read(self, module: Module, outputs: int, inputs: int) -> StoredMatrix:
        layout = self.only_layout
        groups = layout.groups(inputs)
        words = -(-outputs // 8)
        stored = as_bytes(module.read("qweight", inputs, words, dtype=torch.int32))
        # A stored byte has two outputs of one input. Ours has two inputs of one output.
        stored = torch.nn.functional.pad(stored, (0, 0, 0, inputs % 2))
        even = stored[0::2]
        odd = stored[1::2]
        low = (even & 0x0F) | (odd << 4)
        high = (even >> 4) | (odd & 0xF0)
        values = torch.stack([low.t().contiguous(), high.t().contiguous()], 1).flatten(0, 1)
        zeros = fields(module.read("qzeros", groups, words, dtype=torch.int32), 4, 8 * words).t()
        rows = torch.arange(8 * words, device="cpu").view(-1, 8)[:, _PLACES].flatten()[:outputs]
        scales = module.read("scales", groups, outputs).t()
        return in_groups(values[rows], scales, zeros[rows], layout.scheme, inputs)
