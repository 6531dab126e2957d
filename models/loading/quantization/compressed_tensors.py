"""compressed-tensors checkpoints, as llm-compressor writes them: int4, int8 and FP8 weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from foveate.models.errors import ModelError
from foveate.models.kernels.quantized import Scheme, WeightType
from foveate.models.loading.config import Config
from foveate.models.loading.quantization.base import (
    Layout,
    Module,
    QuantFormat,
    one_of,
    read_block,
    read_group_size,
    refusal,
)
from foveate.models.loading.quantization.modes import Role
from foveate.models.loading.quantization.names import check_regex, matches_regex, read_names
from foveate.models.loading.quantization.stored import StoredMatrix, in_groups
from foveate.models.loading.quantization.tensors import (
    as_bytes,
    fields,
    flip_sign,
    read_groups,
    read_scales,
    words_for,
)
from foveate.models.lora import module_key

_PACKED = "pack-quantized"
_FORMATS = (_PACKED, "int-quantized", "float-quantized", "naive-quantized")
_TYPES: dict[tuple[str, int], WeightType] = {
    ("int", 4): "int4",
    ("int", 8): "int8",
    ("float", 8): "fp8",
}
_ANY_LINEAR = "Linear"


class _Target(NamedTuple):
    pattern: str  # a module's name, `re:` and a regex, or a class
    layout: Layout


@dataclass(frozen=True, kw_only=True)
class CompressedTensors(QuantFormat):
    targets: tuple[_Target, ...]  # in the library's order: names, then regexes, then classes
    ignore: tuple[str, ...]

    @classmethod
    def from_config(cls, config: Config) -> Self:
        stored_as = one_of(config, "format", *_FORMATS, "mixed-precision")
        one_of(config, "quantization_status", "compressed", "frozen")
        one_of(config, "transform_config")
        sparsity = config.section("sparsity_config")
        one_of(sparsity, "format", "dense")
        sparsity.ignore("*")
        config.ignore("global_compression_ratio", "kv_cache_scheme", "version")
        groups = config.section("config_groups")
        targets = [
            target
            for name in groups.values
            for target in _read_targets(groups.section(name), stored_as)
        ]
        if not targets:
            raise refusal(config, "config_groups", "quantizes no weights")
        targets.sort(
            key=lambda own: (own.pattern == _ANY_LINEAR, "re:" in own.pattern, own.pattern)
        )
        ignore = _read_patterns(config, "ignore")
        return cls(method="compressed-tensors", targets=tuple(targets), ignore=ignore)

    @property
    def layouts(self) -> Sequence[Layout]:
        return [target.layout for target in self.targets]

    def _targeted(self, name: str) -> Layout | None:
        return next((own.layout for own in self.targets if _matches(name, own.pattern)), None)

    def layout(self, name: str) -> Layout:
        if len(set(self.layouts)) == 1:
            return self.layouts[0]
        if layout := self._targeted(name):
            return layout
        raise ModelError(
            f"{name} is stored quantized, but is no target in quantization_config.config_groups. "
            "Check that config.json belongs to these weights."
        )

    def lists(self, names: Sequence[str], role: Role) -> bool:
        if any(_matches(name, pattern) for name in names for pattern in self.ignore):
            return False
        return role != "exact" and any(map(self._targeted, names))

    def holds(self, module: Module) -> bool:
        return module.has("weight_scale")

    def input_groups(self, module: Module, inputs: int) -> Tensor | None:
        return read_groups(module, "weight_g_idx", self.layout(module.name), inputs)

    def read(self, module: Module, outputs: int, inputs: int) -> StoredMatrix:
        layout = self.layout(module.name)
        scheme = layout.scheme
        scales = read_scales(module, "weight_scale", layout, outputs, inputs)
        module.skip("weight_shape", "weight_zero_point")
        values = _read_values(module, layout, outputs, inputs)
        zeros = None
        if not layout.symmetric:
            zeros = _read_zeros(module, layout, outputs, inputs)
        elif scheme.weights == "int4":
            zeros = values.new_full(scales.shape, 8)
        elif scheme.weights == "int8":
            values = flip_sign(values, torch.int8)
        return in_groups(values, scales, zeros, scheme, inputs, self.input_groups(module, inputs))


def _read_values(module: Module, layout: Layout, outputs: int, inputs: int) -> Tensor:
    """Integers come unsigned, as they are packed: half their range more than their value."""
    bits = layout.bits
    if layout.scheme.weights == "fp8":
        return module.read("weight", outputs, inputs, dtype=torch.float8_e4m3fn)
    if bits == 8 and module.has("weight"):
        return flip_sign(module.read("weight", outputs, inputs, dtype=torch.int8), torch.uint8)
    words = module.read("weight_packed", outputs, words_for(inputs, bits), dtype=torch.int32)
    return as_bytes(words)[:, : -(-inputs * bits // 8)]


def _read_zeros(module: Module, layout: Layout, outputs: int, inputs: int) -> Tensor:
    """Unsigned, like the values. They are packed along the outputs, except in early releases."""
    kind = "weight_zero_point"
    groups = layout.groups(inputs)
    if module.has(kind) and module.peek(kind).dtype == torch.int32:
        words = module.read(kind, words_for(outputs, layout.bits), groups, dtype=torch.int32)
        return fields(words.t(), layout.bits, outputs).t()
    signed = read_scales(module, kind, layout, outputs, inputs, torch.int8)
    return signed.short().add_(1 << (layout.bits - 1)).to(torch.uint8)


def _matches(name: str, pattern: str) -> bool:
    if pattern.startswith("re:"):
        return matches_regex(name, pattern.removeprefix("re:"))
    return pattern == _ANY_LINEAR or module_key(pattern) == module_key(name)


def _read_patterns(config: Config, key: str) -> tuple[str, ...]:
    patterns = read_names(config, key)
    for pattern in patterns:
        if pattern.startswith("re:"):
            check_regex(config, key, pattern.removeprefix("re:"))
    return patterns


def _read_targets(group: Config, stored_as: object) -> list[_Target]:
    group.ignore("input_activations", "output_activations")  # the `quantization` option decides
    patterns = _read_patterns(group, "targets")
    weights = group.section("weights")
    if not weights.values:
        return []
    if any(pattern == "Embedding" or "embed_tokens" in pattern for pattern in patterns):
        raise refusal(group, "targets", "has the embeddings, which cannot run quantized here")
    kind = (weights.get("type", "int").lower(), weights.get("num_bits", 8))
    if kind not in _TYPES:
        problem = f"has {kind[1]}-bit {kind[0]}, but only int4, int8 and 8-bit float can run here"
        raise refusal(group, "weights", problem)
    stored_as = one_of(group, "format", *_FORMATS) or stored_as
    if _TYPES[kind] == "int4" and stored_as not in (_PACKED, "mixed-precision"):
        raise refusal(group, "weights", f"has 4 bits as {stored_as}, but only {_PACKED} can run")
    layout = _read_layout(weights, _TYPES[kind])
    return [_Target(pattern, layout) for pattern in patterns]


def _read_layout(weights: Config, kind: WeightType) -> Layout:
    one_of(weights, "strategy", "tensor", "channel", "group", "block")
    one_of(weights, "dynamic", False)
    one_of(weights, "scale_dtype", "torch.float32", "torch.float16", "torch.bfloat16")
    if kind == "fp8":
        one_of(weights, "symmetric", True)
    weights.ignore("observer*", "zp_dtype")
    block = read_block(weights, "block_structure")
    size = read_group_size(weights, "group_size", -1)
    order = one_of(weights, "actorder", False, True, "group", "dynamic", "weight", "static")
    return Layout(
        scheme=Scheme(kind, block.columns if block else size),
        symmetric=weights.get("symmetric", True),
        act_order=order in (True, "group", "dynamic"),
        block_rows=block.rows if block else 1,
    )
