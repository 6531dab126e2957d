"""What a kernel's test case is, and the random inputs that it runs on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.models.kernels.datatypes import Activation, LayerCache, PackedMatrix, Routing
from foveate.models.kernels.fp8 import saturate
from foveate.models.kernels.quantized import Scheme, quantize
from foveate.models.kernels.reference import Kernels

# Relative to a row's largest entry. For 16-bit dtypes, five rounding errors.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2.5e-3, torch.bfloat16: 2e-2}
FP8_STEP = 2.0**-3  # the most by which two neighbouring FP8 numbers differ
_CPU = torch.device("cpu")


class DeltaSizes(NamedTuple):
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    taps: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Sizes:
    """A model's shapes. Kernels are compiled for them, so the cases run the model's kernels."""

    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    latent_size: int | None = None  # the latent part of head_size; the rest is rotary
    expanded_sizes: tuple[int, int] | None = None  # a latent's key and value for one head
    unrotated_size: int = 0  # of a head, if only its first dimensions rotate
    head_norm: bool = False
    windows: frozenset[int | None] = frozenset([None])  # of the layers; None is full attention
    delta: DeltaSizes | None = None  # of the gated delta-net layers
    adds_after_norms: bool = False  # a branch's output is normalised before the residual is added
    block_size: int = 16
    activation: Activation = "silu"
    tower_width: int = 64
    tower_heads: int = 2
    tower_activation: Activation = "gelu"
    tower_rope: bool = False
    experts: int = 0
    routing: Routing | None = None
    schemes: frozenset[Scheme] = frozenset()  # of the quantized matrices
    fp8_cache: bool = False
    lora_rank: int = 0  # the largest, if there is LoRA
    # Inputs and outputs. Larger ones use the same kernels, if a row is a multiple of 16 bytes too.
    matrix: tuple[int, int] = (544, 1040)
    split_matrix: tuple[int, int] = (1568, 48)  # so narrow that its inputs are split
    stacked_matrix: tuple[int, int] = (288, 96)
    rows: Sequence[int] = (3, 70, 300)  # matmul row counts: one for each tile size
    context: int = 700


@dataclass
class CaseInputs:
    """Makes the same random inputs for any kernels, rounded to the dtype `rounding`."""

    kernels: Kernels
    rounding: torch.dtype
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def random(self, *shape: int, std: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self.generator, device=_CPU) * std).to(self.rounding)

    def to_device(self, values: Tensor) -> Tensor:
        dtype = self.kernels.dtype if values.is_floating_point() else None
        return values.to(self.kernels.device, dtype)

    def normal(self, *shape: int) -> Tensor:
        return self.to_device(self.random(*shape))

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator, device=_CPU)

    def matrix(
        self, *shape: int, scheme: Scheme | None, gated: bool = False, bias: bool = False
    ) -> PackedMatrix:
        *stack, outputs, inputs = shape
        weight = self.random(*stack, outputs * (1 + gated), inputs, std=inputs**-0.5)
        bias_vector = self.random(weight.shape[-2]) if bias else None
        stored = quantize(weight, scheme, _CPU) if scheme else weight
        return self.kernels.pack(stored, bias_vector, gated)

    def cache(self, pages: Tensor, sizes: Sizes) -> LayerCache:
        """`pages` is the keys and the values, stacked."""
        keys, values = (
            saturate(part).to(self.kernels.device) if sizes.fp8_cache else self.to_device(part)
            for part in pages
        )
        return LayerCache(keys, keys[..., : sizes.latent_size] if sizes.latent_size else values)


class Case(NamedTuple):
    kernel: str  # the method of `Kernels`
    label: str
    run: Callable[[CaseInputs, Sizes], Sequence[Tensor]]
    fp8_error: float = 0.0  # what FP8 may add, if the kernel rounds to it or sums in it

    def tolerance(self, dtype: torch.dtype) -> float:
        return TOLERANCES[dtype] + self.fp8_error
