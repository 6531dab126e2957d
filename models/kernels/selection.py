"""Chooses the kernels for a device and dtype."""

import functools
import logging
from contextlib import AbstractContextManager, nullcontext

import torch

from foveate.models.kernels.gpu.launch import GpuProperties
from foveate.models.kernels.reference import Kernels

logger = logging.getLogger(__name__)

CPU_KERNEL_DTYPES = (torch.float32, torch.bfloat16)


def select_kernels(
    device: torch.device, dtype: torch.dtype, threads: int, quantization: str | None = None
) -> Kernels:
    """The fastest kernels for this device and compute dtype.

    The C++ kernels take and give float32 tensors, also when `dtype` is bfloat16.
    """
    if device.type == "cuda":
        try:
            from foveate.models.kernels.gpu.ops import CudaKernels
        except ImportError as error:
            _warn_once(
                f"Triton cannot be imported ({error}), so plain torch runs on the GPU, without "
                "CUDA graphs. Answers are the same, but several times slower. Install the triton "
                "package that your torch asks for."
            )
        else:
            return CudaKernels(device, dtype, GpuProperties.of(device))
    elif device.type == "cpu" and dtype not in CPU_KERNEL_DTYPES:
        _warn_once(
            f"The tuned CPU kernels have no {dtype} mode, so it runs on plain torch, which is "
            "slower on most CPUs. Use bfloat16, or leave `dtype` unset: 16-bit weights still take "
            "16 bits."
        )
    elif device.type == "cpu":
        try:
            from foveate.models.kernels.cpu.ops import CpuKernels
            from foveate.models.kernels.cpu.self_check import best_instruction_set
        except ImportError:
            _warn_once(
                "Foveate's CPU extension is not built, so plain torch runs instead. Answers are "
                "the same, but decoding is several times slower and 16-bit weights take twice the "
                "memory. Install a C++ compiler (g++ or clang++) and reinstall Foveate."
            )
        else:
            return CpuKernels(
                threads,
                best_instruction_set(),
                bfloat16=dtype == torch.bfloat16,
                int8_attention=quantization == "w8a8",
            )
    return Kernels(device, dtype)


def current_device(device: torch.device) -> AbstractContextManager[object]:
    """Triton, CUDA graphs and events use the thread's current GPU, not their tensors' GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)
