"""Quantized matrices: the one form in which every checkpoint format reaches the kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor
from torch.nn import functional

WeightType = Literal["int8", "int4", "fp8"]
ActivationType = Literal["int8", "int16", "fp8"]  # int16 is two 8-bit parts, multiplied in turn

_DTYPES = {"int8": torch.int8, "int4": torch.uint8, "fp8": torch.float8_e4m3fn}
_LARGEST = {"int8": 127, "fp8": 448}
_INT4_MAX = 15
_QUANTIZE_CHUNK = 2**20  # elements, so that no float32 copy of a whole matrix is ever made
_DEQUANTIZE_CHUNK = 2**23


@dataclass(frozen=True, slots=True)
class Scheme:
    """How a matrix is quantized, and the arithmetic that its product may use."""

    weights: WeightType
    group_size: int | None = None  # inputs that share a scale. None: the whole row.
    # Kernels with this arithmetic quantize the inputs as they run. Others widen the weights.
    activations: ActivationType | None = None


INT8 = Scheme("int8")


@dataclass(frozen=True, slots=True)
class QuantizedWeight:
    """A matrix or a stack of them: (values - zeros) * scales. A row's last group may be short."""

    scheme: Scheme
    inputs: int
    # [..., rows, inputs]. In int4 a byte has two inputs of 0 to 15, the first in its low bits.
    values: Tensor
    scales: Tensor  # [..., rows, groups]: float32, or 16 bits if there is a group size
    zeros: Tensor | None = None  # uint8 [..., rows, groups], for int4 and only for it

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-1], self.inputs)

    def __getitem__(self, index: int | slice | Tensor | None) -> Self:
        """Indexes the first axis: a stack's matrices, or a matrix's rows."""
        return self.map(lambda part: part[index])

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Applies `function` to the values, the scales and the zeros."""
        zeros = None if self.zeros is None else function(self.zeros)
        return replace(
            self, values=function(self.values), scales=function(self.scales), zeros=zeros
        )

    def dequantize(self) -> Tensor:
        """In float32."""
        values = unpack_int4(self.values, self.inputs) if self.zeros is not None else self.values
        result = values.float()
        if self.zeros is not None:
            result -= self._per_input(self.zeros)
        return result.mul_(self._per_input(self.scales))

    def _per_input(self, per_group: Tensor) -> Tensor:
        if self.scheme.group_size is None:
            return per_group
        return per_group.repeat_interleave(self.scheme.group_size, -1)[..., : self.inputs]


def concatenate(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Joins weights of one scheme along their first axis."""
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return replace(
        parts[0],
        values=torch.cat([part.values for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        zeros=torch.cat(zeros) if zeros else None,
    )


def pack_int4(values: Tensor) -> Tensor:
    """From uint8 values of 0 to 15, to two in a byte."""
    values = functional.pad(values, (0, values.shape[-1] % 2))
    return values[..., 0::2] | values[..., 1::2] << 4


def unpack_int4(packed: Tensor, inputs: int) -> Tensor:
    return torch.stack([packed & _INT4_MAX, packed >> 4], -1).flatten(-2)[..., :inputs]


def quantize(weight: Tensor, scheme: Scheme, device: torch.device) -> QuantizedWeight:
    """Rounds [..., rows, inputs] to the nearest values, on `device`."""
    *rows, inputs = weight.shape
    size = scheme.group_size or inputs
    groups = -(-inputs // size)
    is_int4 = scheme.weights == "int4"
    flat = weight.reshape(-1, inputs)
    stored = -(-inputs // 2) if is_int4 else inputs
    values = torch.empty(len(flat), stored, dtype=_DTYPES[scheme.weights], device=device)
    has_many_scales = is_int4 or (scheme.weights == "int8" and scheme.group_size)
    scale_dtype = torch.bfloat16 if has_many_scales else torch.float32
    scales = torch.empty(len(flat), groups, dtype=scale_dtype, device=device)
    zeros = torch.empty_like(scales, dtype=torch.uint8) if is_int4 else None
    step = max(1, _QUANTIZE_CHUNK // inputs)
    for first in range(0, 0 if values.is_meta else len(flat), step):
        part = slice(first, first + step)
        chunk = functional.pad(flat[part].to(device).float(), (0, -inputs % size))
        chunk = chunk.view(-1, groups, size)
        if zeros is None:
            scales[part] = chunk.abs().amax(-1) / _LARGEST[scheme.weights]
            steps = (chunk / _divisors(scales[part])).flatten(1)[:, :inputs]
            values[part] = steps if scheme.weights == "fp8" else steps.round_()
        else:
            low = chunk.amin(-1, keepdim=True).clamp_(max=0)
            scales[part] = (chunk.amax(-1).clamp_(min=0) - low[..., 0]) / _INT4_MAX
            divisors = _divisors(scales[part])
            zero = (-low / divisors).round_().clamp_(max=_INT4_MAX)
            zeros[part] = zero[..., 0]
            steps = (chunk / divisors).round_().add_(zero).clamp_(0, _INT4_MAX)
            values[part] = pack_int4(steps.flatten(1)[:, :inputs].to(torch.uint8))
    return QuantizedWeight(
        scheme,
        inputs,
        values.view(*rows, stored),
        scales.view(*rows, groups),
        None if zeros is None else zeros.view(*rows, groups),
    )


def _divisors(scales: Tensor) -> Tensor:
    return scales[..., None].float().clamp(min=torch.finfo(torch.float32).tiny)  # a group of zeros


def linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, in plain torch.

    The weights are scaled before the product, since unscaled sums would overflow float16.
    """
    step = max(1, _DEQUANTIZE_CHUNK // weight.inputs)
    parts = [
        functional.linear(x, weight[first : first + step].dequantize().to(x.dtype))
        for first in range(0, len(weight.values), step)
    ]
    out = parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
    return out if bias is None else out + bias
