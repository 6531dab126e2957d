"""GPTQ checkpoints, as AutoGPTQ and GPTQModel write them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from foveate.models.kernels.quantized import Scheme
from foveate.models.loading.config import Config
from foveate.models.loading.quantization.base import (
    Layout,
    Module,
    QuantFormat,
    one_of,
    read_group_size,
)
from foveate.models.loading.quantization.modes import Role
from foveate.models.loading.quantization.names import (
    check_regex,
    is_within,
    matches_regex,
    read_names,
)
from foveate.models.loading.quantization.stored import StoredMatrix, in_groups
from foveate.models.loading.quantization.tensors import (
    as_bytes,
    fields,
    flip_sign,
    read_groups,
    words_for,
)

# These say how the numbers were chosen, or which kernel another engine should use.
CALIBRATION_KEYS = (
    *("act_group_aware", "batch_size", "block_name_to_quantize", "cache_block_outputs", "damp_*"),
    *("dataset", "hyb_act", "max_input_length", "meta", "method", "model_*", "module_name_*"),
    *("mse", "pad_token_id", "tokenizer", "true_sequential", "backend", "*exllama*", "use_cuda_*"),
)


class _Rule(NamedTuple):
    """An entry of `dynamic`. The first whose regex matches a module applies."""

    regex: str
    layout: Layout | None  # None leaves the module unquantized


@dataclass(frozen=True, kw_only=True)
class Gptq(QuantFormat):
    default: Layout
    rules: tuple[_Rule, ...]
    zero_offset: int  # the first checkpoint format stores each zero point less one
    in_block: tuple[str, ...]  # the quantized modules of a decoder layer. Empty: all.
    unquantized: tuple[str, ...]
    has_head: bool

    @classmethod
    def from_config(cls, config: Config) -> Self:
        formats = [
            one_of(config, key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")
        ]
        one_of(config, "is_marlin_format", False)
        one_of(config, "pack_dtype", "int32")
        one_of(config, "adapter")
        config.ignore(*CALIBRATION_KEYS)
        config.require("bits", int)
        return cls(
            method="gptq",
            default=_read_layout(config),
            rules=tuple(
                _read_rule(config, key) for key in config.get("dynamic", dict[str, object]())
            ),
            zero_offset=int((formats[0] or formats[1]) != "gptq_v2"),
            in_block=read_names(config, "modules_in_block_to_quantize"),
            unquantized=read_names(config, "modules_to_not_convert"),
            has_head=config.get("lm_head", False),
        )

    @property
    def layouts(self) -> Sequence[Layout]:
        return [self.default, *(rule.layout for rule in self.rules if rule.layout)]

    def _ruled(self, name: str) -> Layout | None:
        matching = (rule.layout for rule in self.rules if matches_regex(name, rule.regex))
        return next(matching, self.default)

    def layout(self, name: str) -> Layout:
        return self._ruled(name) or self.default

    def lists(self, names: Sequence[str], role: Role) -> bool:
        """These tools quantize only the decoder, and do not list the rest."""
        if is_within(names, self.unquantized) or not all(map(self._ruled, names)):
            return False
        if role == "head":
            return self.has_head
        return role == "decoder" and (not self.in_block or is_within(names, self.in_block))

    def holds(self, module: Module) -> bool:
        return module.has("qweight")

    def input_groups(self, module: Module, inputs: int) -> Tensor | None:
        return read_groups(module, "g_idx", self.layout(module.name), inputs)

    def read(self, module: Module, outputs: int, inputs: int) -> StoredMatrix:
        layout = self.layout(module.name)
        bits = layout.bits
        groups = layout.groups(inputs)
        stored = module.read("qweight", words_for(inputs, bits), outputs, dtype=torch.int32)
        values = as_bytes(stored.t())[:, : -(-inputs * bits // 8)]
        stored = module.read("qzeros", groups, words_for(outputs, bits), dtype=torch.int32)
        zeros = ((fields(stored, bits, outputs) + self.zero_offset) & (2**bits - 1)).t()
        scales = module.read("scales", groups, outputs).t()
        order = self.input_groups(module, inputs)
        if module.has("bias") and not module.peek("bias").any():
            module.skip("bias")  # AutoGPTQ gives every layer one
        if bits == 8 and layout.symmetric and (zeros == 128).all():
            signed = flip_sign(values, torch.int8)
            return in_groups(signed, scales, None, layout.scheme, inputs, order)
        return in_groups(values, scales, zeros, layout.scheme, inputs, order)


def _read_layout(config: Config) -> Layout:
    size = read_group_size(config, "group_size", 128)
    is_static = config.get("static_groups", False)  # the groups were fixed before the reordering
    return Layout(
        scheme=Scheme("int4" if one_of(config, "bits", 4, 8) == 4 else "int8", size),
        symmetric=config.get("sym", True),
        act_order=config.get("desc_act", False) and not is_static and size is not None,
        scale_dtype=torch.float16,
    )


def _read_rule(config: Config, key: str) -> _Rule:
    regex = key.removeprefix("-:").removeprefix("+:")
    check_regex(config, "dynamic", regex)
    dynamic = config.section("dynamic")
    dynamic.ignore("*")
    if key.startswith("-:"):
        return _Rule(regex, None)
    rule = dynamic.section(key)
    rule.values = {**config.values, **rule.values}
    return _Rule(regex, _read_layout(rule))
