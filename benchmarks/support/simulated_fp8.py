"""A GPU's FP8 rounding on a CPU, with the reference kernels, to measure its cost in quality."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from foveate.models.kernels.fp8 import FP8
from foveate.models.kernels.quantized import QuantizedWeight
from foveate.models.kernels.reference import Kernels, PackedMatrix
from foveate.workers import loading


class _SimulatingKernels(Kernels):
    def pack(self, weight: Tensor | QuantizedWeight, *args: Any, **kwargs: Any) -> PackedMatrix:
        """Widens quantized weights once, where the reference would do so in every step."""
        if isinstance(weight, Tensor):
            return super().pack(weight, *args, **kwargs)
        return replace(super().pack(weight.dequantize(), *args, **kwargs), scheme=weight.scheme)


@contextmanager
def simulated_fp8(kv_cache: bool = False) -> Iterator[None]:
    """An `LLM` made in here with quantization="fp8" rounds its matmuls' inputs as a GPU does.

    `kv_cache` stands for kv_cache_dtype="fp8", which a CPU refuses.
    """

    def select_kernels(device: torch.device, dtype: torch.dtype, *_: object) -> Kernels:
        kernels = _SimulatingKernels(device, dtype, "simulated FP8", has_fp8_arithmetic=True)
        kernels.kv_dtype = FP8 if kv_cache else dtype
        return kernels

    with mock.patch.object(loading, "select_kernels", select_kernels):
        yield
