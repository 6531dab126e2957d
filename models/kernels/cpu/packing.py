"""Lays out matrices for the C++ kernels, and chooses each one's arithmetic."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.models.kernels.cpu.addresses import PACK, address
from foveate.models.kernels.cpu.memory import Arena
from foveate.models.kernels.datatypes import PackedMatrix
from foveate.models.kernels.quantized import QuantizedWeight, Scheme


class InstructionSet(NamedTuple):
    name: str
    lanes: int
    panel: int  # outputs that are multiplied together
    has_short_sums: int  # its 8-bit products are summed in 16 bits, which limits the inputs
    has_bfloat16: int


class Layout(IntEnum):
    """`WeightType` in csrc/ops.h."""

    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    INT8 = 3
    FLOAT8 = 4
    INT4_WORDS = 5
    INT8_WORDS = 6
    BFLOAT16_WORDS = 7


LAYOUTS = {
    torch.float32: Layout.FLOAT32,
    torch.bfloat16: Layout.BFLOAT16,
    torch.float16: Layout.FLOAT16,
    torch.int8: Layout.INT8,
    torch.float8_e4m3fn: Layout.FLOAT8,
}
_INPUTS_PER_WORD = {Layout.INT4_WORDS: 8, Layout.INT8_WORDS: 4, Layout.BFLOAT16_WORDS: 2}
_DTYPES = {own: dtype for dtype, own in LAYOUTS.items()} | dict.fromkeys(
    _INPUTS_PER_WORD, torch.int32
)
_MIN_SPAN = 16
_MAX_SPAN = 64
_BFLOAT16_SPAN = 32
# An input is a sum of 8-bit parts, by the scheme's `activations`. Three are as precise as float32.
_PARTS: dict[str | None, int] = {"int8": 1, "int16": 2}
_EXACT_PARTS = 3


@dataclass(frozen=True, kw_only=True)
class CpuMatrix(PackedMatrix):
    """`weight`, `scales` and `zeros` are [matrices, panels, depth or groups, panel width]."""

    layout: Layout
    group_size: int = 0  # or 0 if each output has one scale, which is applied to its finished sum
    # The fields of `Narrowing` in csrc/ops.h.
    span: int = 1
    parts: int = 0
    norms: Tensor | None = None

    @cached_property
    def arguments(self) -> tuple[int, ...]:
        """The addresses and sizes that `CpuKernels.linear` passes on, checked once."""
        matrices, panels, _, panel = self.weight.shape
        depth = _depth(self.inputs, self.layout, self.span)
        groups = -(-self.inputs // self.group_size) if self.group_size else 1
        per_group = (matrices, panels, groups, panel)
        scale_type = torch.float32
        if self.group_size and self.scales is not None and self.scales.dtype in LAYOUTS:
            scale_type = self.scales.dtype
        scales = 0 if self.scales is None else address(self.scales, per_group, scale_type)
        spans = -(-self.inputs // self.span)
        return (
            address(self.weight, (matrices, panels, depth, panel), _DTYPES[self.layout]),
            0 if self.group_size else scales,
            0 if self.bias is None else address(self.bias, (1, panels, 1, panel)),
            scales if self.group_size else 0,
            0 if self.zeros is None else address(self.zeros, per_group, torch.int8),
            self.group_size, groups, LAYOUTS[scale_type], self.span, self.parts,
            0 if self.norms is None else address(self.norms, (spans,)),
        )  # fmt: skip


@dataclass
class Packer:
    instruction_set: InstructionSet
    run: Callable[[list[tuple[float, ...]]], None]
    bfloat16: bool  # whether unquantized products may round their weights and inputs to it
    _arena: Arena = field(default_factory=Arena)

    def __call__(
        self, weight: Tensor | QuantizedWeight, bias: Tensor | None, gated: bool
    ) -> CpuMatrix:
        rows, inputs = weight.shape[-2:]
        if bias is not None:
            bias = self._panels(bias.float().view(rows, 1), gated)
        outputs = rows // 2 if gated else rows
        if isinstance(weight, Tensor):
            values, layout, span = self._unquantized(weight, gated)
            return CpuMatrix(values, bias, inputs, outputs, gated, layout=layout, span=span)

        scheme = weight.scheme
        layout = Layout.FLOAT8 if scheme.weights == "fp8" else Layout.INT8
        span = 1
        if scheme.weights == "int4" or (scheme.weights == "int8" and scheme.activations in _PARTS):
            layout = Layout.INT4_WORDS if scheme.weights == "int4" else Layout.INT8_WORDS
            span = self._span(scheme, inputs)
        group_size = scheme.group_size or 0
        if not group_size and scheme.weights != "int8":
            group_size = -(-inputs // span) * span
        is_stored = group_size and weight.scales.dtype in (torch.bfloat16, torch.float16)
        scales = self._panels(weight.scales if is_stored else weight.scales.float(), gated)
        zeros = None if weight.zeros is None else self._panels(weight.zeros.view(torch.int8), gated)
        depth = _depth(inputs, layout, span)
        norms = None
        if layout == Layout.INT8_WORDS:
            norms = torch.empty(
                *scales.shape[:2], depth * 4 // span, dtype=torch.float32, device="cpu"
            )
        values = self._panels(weight.values, gated, layout, depth, norms)
        return CpuMatrix(
            values, bias, inputs, outputs, gated, scheme, scales, zeros, layout=layout,
            group_size=group_size, span=span, parts=_PARTS.get(scheme.activations, _EXACT_PARTS),
            norms=None if norms is None else norms.amax((0, 1)),
        )  # fmt: skip

    def _unquantized(self, weight: Tensor, gated: bool) -> tuple[Tensor, Layout, int]:
        """The panels, their layout and their span."""
        if weight.dtype not in LAYOUTS or weight.dtype == torch.float8_e4m3fn:
            weight = weight.float()
        if self.bfloat16:
            weight = weight.bfloat16()
        layout = LAYOUTS[weight.dtype]
        span = 1
        if self.bfloat16 and self.instruction_set.has_bfloat16:
            layout = Layout.BFLOAT16_WORDS
            span = _BFLOAT16_SPAN
        depth = _depth(weight.shape[-1], layout, span)
        return self._panels(weight, gated, layout, depth), layout, span

    def _span(self, scheme: Scheme, inputs: int) -> int:
        """Inputs that share a scale. Fewer where padding would add more than a sixteenth."""
        # A 16-bit sum of half as many products leaves an input about one more bit.
        is_tight = self.instruction_set.has_short_sums and scheme.activations == "int8"
        span = math.gcd(scheme.group_size or _MAX_SPAN, _MAX_SPAN // 2 if is_tight else _MAX_SPAN)
        if span < _MIN_SPAN:
            raise ValueError(f"a group size must be a multiple of 16, not {scheme.group_size}")
        while span > _MIN_SPAN and -inputs % span > inputs // 16:
            span //= 2
        return span

    def _panels(
        self,
        stack: Tensor,
        gated: bool,
        layout: Layout | None = None,
        depth: int | None = None,
        norms: Tensor | None = None,
    ) -> Tensor:
        """[..., rows, columns] to [matrices, panels, depth, panel width], padded with zeros."""
        layout = LAYOUTS[stack.dtype] if layout is None else layout
        rows, columns = stack.shape[-2:]
        source = stack.cpu().flatten(0, -2)
        if source.stride(1) != 1:
            source = source.clone(memory_format=torch.contiguous_format)
        panel = self.instruction_set.panel
        panels = -(-rows // panel)  # a gated panel has as many gate rows as up rows
        shape = (len(source) // rows, panels, depth or columns, panel)
        out = self._arena.empty(shape, _DTYPES[layout])
        span = 0 if norms is None else shape[2] * 4 // norms.shape[2]
        size = source.element_size()
        call = (
            PACK, source.data_ptr(), out.data_ptr(), 0 if norms is None else norms.data_ptr(),
            shape[0], rows, columns * size, source.stride(0) * size, panels, shape[2], span,
            layout, gated,
        )  # fmt: skip
        self.run([call])
        return out


def _depth(inputs: int, layout: Layout, span: int) -> int:
    """The rows of a panel."""
    return -(-inputs // span) * span // _INPUTS_PER_WORD.get(layout, 1)
