"""The tensors of one linear layer in a checkpoint, quantized or not."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.models.loading.quantization.base import Layout
from foveate.models.loading.quantization.modes import scheme_for
from foveate.models.loading.quantization.stored import StoredMatrix, in_groups
from foveate.models.loading.weights import Weights


class StackIndex(NamedTuple):
    number: int
    total: int


@dataclass(frozen=True)
class StoredModule:
    weights: Weights
    local_name: str  # under the prefix. "" is the prefix itself.
    alias: str | None = None  # another name that the config's lists may have for it

    @property
    def name(self) -> str:
        return (self.weights.prefix + self.local_name).rstrip(".")

    def _tensor_name(self, kind: str) -> str:
        return f"{self.local_name}.{kind}".lstrip(".")

    def has(self, kind: str) -> bool:
        return self.weights.has(self._tensor_name(kind))

    def shape_of(self, kind: str) -> tuple[int, ...] | None:
        return self.weights.shape_of(self._tensor_name(kind))

    def read(self, kind: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        name = self._tensor_name(kind)
        if dtype is None:
            return self.weights.stored(name, *shape)
        return self.weights.stored_as(name, dtype, *shape)

    def peek(self, kind: str) -> Tensor:
        return self.weights.source.read(self.weights.prefix + self._tensor_name(kind))

    def skip(self, *kinds: str) -> None:
        self.weights.mark_used(*map(self._tensor_name, kinds))

    @property
    def exists(self) -> bool:
        quant_format = self.weights.quant_format
        return self.has("weight") or bool(quant_format and quant_format.holds(self))

    @property
    def layout(self) -> Layout | None:
        """None if it is not quantized. The tensors' names decide, or until they are known the
        config's lists, which often leave out a tower that was never quantized."""
        weights = self.weights
        quant_format = weights.quant_format
        if quant_format is None:
            return None
        if weights.source.shapes:
            is_quantized = quant_format.holds(self)
        else:
            names = [self.name, *([weights.prefix + self.alias] if self.alias else [])]
            is_outside = quant_format.decoder_only and weights.role == "tower"
            is_quantized = not is_outside and quant_format.lists(names, weights.role)
        return quant_format.layout(self.name) if is_quantized else None

    def input_groups(self, inputs: int) -> Tensor | None:
        """Each input's group, if a group's inputs are not neighbours."""
        quant_format = self.weights.quant_format
        layout = self.layout
        if quant_format is None or layout is None:
            return None
        if not self.weights.is_meta:
            return quant_format.input_groups(self, inputs)
        if not layout.act_order or layout.scheme.group_size is None:
            return None
        # Any shuffle needs about as much padding as the real one.
        shuffle = torch.randperm(inputs, generator=torch.Generator().manual_seed(0), device="cpu")
        return shuffle // layout.scheme.group_size

    def matrix(self, outputs: int, inputs: int) -> Tensor | StoredMatrix:
        weights = self.weights
        layout = self.layout
        if weights.quant_format is None or layout is None:
            return self.read("weight", outputs, inputs)
        if weights.is_meta:
            stored = self._meta_matrix(layout, outputs, inputs)
        else:
            stored = weights.quant_format.read(self, outputs, inputs)
        asked = scheme_for(weights.quantization, weights.role)
        if asked is None or asked.weights != stored.weight.scheme.weights:
            return stored
        scheme = replace(stored.weight.scheme, activations=asked.activations)
        return replace(stored, weight=replace(stored.weight, scheme=scheme))

    def _meta_matrix(self, layout: Layout, outputs: int, inputs: int) -> StoredMatrix:
        scheme = layout.scheme
        is_int4 = scheme.weights == "int4"
        groups = layout.groups(inputs)
        scales = self.read("weight", outputs, groups)
        if layout.scale_dtype is not None:
            scales = scales.new_empty(scales.shape, dtype=layout.scale_dtype)
        values = scales.new_empty(
            outputs, -(-inputs // 2) if is_int4 else inputs, dtype=torch.uint8
        )
        zeros = values.new_empty(scales.shape) if is_int4 or not layout.symmetric else None
        return in_groups(values, scales, zeros, scheme, inputs, self.input_groups(inputs))


@dataclass(frozen=True, kw_only=True)
class _StackedModule(StoredModule):
    """One expert's part of tensors such as `down_proj` and `down_proj_scale_inv`."""

    index: StackIndex
    is_transposed: bool = False

    def _tensor_name(self, kind: str) -> str:
        return self.local_name + kind.removeprefix("weight")

    def shape_of(self, kind: str) -> tuple[int, ...] | None:
        shape = super().shape_of(kind)
        return shape and (shape[:0:-1] if self.is_transposed else shape[1:])

    def read(self, kind: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        stored = shape[::-1] if self.is_transposed else shape
        part = super().read(kind, self.index.total, *stored, dtype=dtype)[self.index.number]
        return part.t() if self.is_transposed else part

    def matrix(self, outputs: int, inputs: int) -> Tensor | StoredMatrix:
        """The published stacks are transposed. As in transformers, only the shape tells."""
        module = replace(self, is_transposed=self.shape_of("weight") != (outputs, inputs))
        return StoredModule.matrix(module, outputs, inputs)


def find_module(
    weights: Weights, name: str, stack: StackIndex | None = None, alias: str | None = None
) -> StoredModule:
    if stack is None:
        return StoredModule(weights, name, alias)
    return _StackedModule(weights, name, alias, index=stack)
