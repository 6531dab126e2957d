"""FP8 (e4m3) in plain torch: the KV cache's rounding, and the rounding of a matmul's inputs."""

from typing import Any

import torch
from torch import Tensor

from foveate.models.kernels.quantized import Scheme

FP8 = torch.float8_e4m3fn
LARGEST = 448.0
SMALLEST_SCALE = 2.0**-100  # for a row of zeros
_MATMUL_DEPTH = 32  # inputs in one FP8 tensor-core instruction


def takes_fp8_inputs(scheme: Scheme | None) -> bool:
    """Whether kernels with FP8 arithmetic use it for a matrix of this scheme."""
    if scheme is None or (scheme.group_size or 0) % _MATMUL_DEPTH:
        return False
    return scheme.weights == scheme.activations == "fp8"


def saturate(x: Tensor) -> Tensor:
    """Rounds to FP8. The type has no infinity, and a plain cast may turn a large value into NaN."""
    return x.clamp(-LARGEST, LARGEST).to(FP8)


def round_rows(x: Tensor) -> Tensor:
    """What is left of `x` in FP8, with a scale for each row."""
    x32 = x.float()
    scales = (x32.abs().amax(-1, keepdim=True) * (1 / LARGEST)).clamp_(min=SMALLEST_SCALE)
    return (saturate(x32 * scales.reciprocal()).float() * scales).to(x.dtype)


def as_bytes(x: Tensor) -> Tensor:
    """Views FP8 as uint8, which every device can index and copy. Other types stay as they are."""
    return x.view(torch.uint8) if x.dtype == FP8 else x


def write(pages: Tensor, index: Any, values: Tensor) -> None:
    """`pages[index] = values`, for a KV cache of any type."""
    stored = saturate(values) if pages.dtype == FP8 else values.to(pages.dtype)
    as_bytes(pages)[index] = as_bytes(stored)


def read(pages: Tensor, index: Any, dtype: torch.dtype) -> Tensor:
    """`pages[index]` in `dtype`, for a KV cache of any type."""
    return as_bytes(pages)[index].view(pages.dtype).to(dtype)
