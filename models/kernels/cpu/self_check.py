"""Chooses the best instruction set whose products match the reference on this processor.

Most sets are tested only on models of their instructions, and each compiler builds them anew.
"""

import functools
import logging
from collections.abc import Iterator

import torch
from torch import Tensor

from foveate.models.kernels.cpu.ops import CpuKernels, instruction_sets
from foveate.models.kernels.quantized import Scheme, quantize

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_EXACT = 1e-5
_ROUNDED = 0.05  # about three times the error of 8-bit inputs


@functools.cache
def best_instruction_set() -> str:
    *candidates, baseline = instruction_sets()
    for name in candidates:
        fault = next(_faults(name), None)
        if fault is None:
            return name
        logger.warning(
            "SELF-CHECK FAILED: with %s, the CPU kernels' %s. Older instructions run instead, "
            "which gives the right answers but is slower. Please report this, with the names of "
            "the processor and the C++ compiler.",
            name,
            fault,
        )
    return baseline


def _faults(instruction_set: str) -> Iterator[str]:
    for label, result, expected, allowed in _comparisons(instruction_set):
        error = float((result - expected).norm() / expected.norm())
        if not error <= allowed:
            yield f"{label} is off by {error:.3g}, where {allowed:g} is allowed"


def _comparisons(instruction_set: str) -> Iterator[tuple[str, Tensor, Tensor, float]]:
    """The rows fill AMX's tiles and leave some over. The expected values need only a matmul."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(107, 192, generator=generator, dtype=torch.float32, device=_CPU)
    x, weight = values.bfloat16().float().split([37, 70])
    kernels = CpuKernels(1, instruction_set, int8_attention=True)
    narrow = CpuKernels(1, instruction_set, bfloat16=True)
    for label, own in (("float32", kernels), ("bfloat16", narrow)):
        yield f"{label} product", own.linear(x, own.pack(weight)), x @ weight.T, _EXACT
    for scheme in (Scheme("int4", 64), Scheme("fp8", 64), Scheme("int8", None, "int8")):
        rounded = quantize(weight, scheme, _CPU)
        matrix = kernels.pack(rounded)
        result = torch.cat([kernels.linear(rows, matrix) for rows in x.split([1, 36])])
        allowed = _ROUNDED if scheme.activations else _EXACT
        yield f"{scheme.weights} product", result, x @ rounded.dequantize().T, allowed
    queries, keys, values = weight.chunk(3, dim=1)
    expected = (queries @ keys.T / 8).softmax(-1) @ values
    yield "int8 attention", kernels.packed_attention(weight, [70], 1), expected, _ROUNDED
