"""The memory available to one rank: measured on a device, or described by the user."""

import importlib.util
import logging
from dataclasses import dataclass, replace

import torch

from foveate.models.errors import ModelError
from foveate.models.kernels.fp8 import FP8
from foveate.models.kernels.selection import CPU_KERNEL_DTYPES
from foveate.workers.config.options import GIB, EngineOptions
from foveate.workers.memory.devices import choose_device, default_dtype
from foveate.workers.memory.machine import available_memory, resident_memory

logger = logging.getLogger(__name__)

UTILIZATION = 0.92
# A process's memory besides the model. On a CPU: Python, torch, the tokenizer, and ordinary
# images. On a GPU: the CUDA context, its kernels and cuBLAS's workspace.
_RUNTIME_BYTES = {"cpu": GIB * 5 // 8, "cuda": GIB // 2}
_NCCL_BYTES = GIB // 2


@dataclass(frozen=True, slots=True, kw_only=True)
class Hardware:
    device_type: str
    total: int  # on a CPU, this rank's share of the free memory
    free: int  # here and in `total`, memory that the runtime already holds counts as free
    default_dtype: torch.dtype
    has_extension: bool = False
    shares_host: bool = False  # on Ray, where other workers also need host memory

    @classmethod
    def gpu(cls, total: int, dtype: torch.dtype = torch.bfloat16) -> "Hardware":
        """Describes an idle GPU."""
        return cls(device_type="cuda", total=total, free=total, default_dtype=dtype)

    @classmethod
    def container(cls, limit: int) -> "Hardware":
        """Describes an empty container without a GPU."""
        return cls(
            device_type="cpu",
            total=limit,
            free=limit,
            default_dtype=torch.float32,
            has_extension=importlib.util.find_spec("foveate.models.kernels._cpu") is not None,
        )

    @classmethod
    def assuming_idle(cls, options: EngineOptions) -> "Hardware":
        """Assumes that the GPU is idle, because measuring it would create a CUDA context."""
        device = choose_device(options)
        if device.type != "cuda":
            return cls.measure(options, options.tensor_parallel_size)
        return cls.gpu(torch.cuda.get_device_properties(device).total_memory, default_dtype(device))

    @classmethod
    def measure(
        cls, options: EngineOptions, ranks: int = 1, on_ray: bool = False, gpu: int = 0
    ) -> "Hardware":
        """Call before loading. `ranks` share this machine, and on Ray other engines may too."""
        device = choose_device(options, gpu)
        if device.type == "cuda":
            card = cls.gpu(torch.cuda.mem_get_info(device)[1], default_dtype(device))
            # The context exists and NCCL has connected, so their memory is already taken.
            free = free_gpu_memory(options, device) + card.runtime_bytes(options)
            return replace(card, free=min(card.total, free))
        free = available_memory() // ranks + min(resident_memory(), _RUNTIME_BYTES["cpu"])
        return replace(cls.container(free), shares_host=on_ray or options.tensor_parallel_size > 1)

    @property
    def is_gpu(self) -> bool:
        return self.device_type == "cuda"

    def dtype(self, options: EngineOptions) -> torch.dtype:
        return self.default_dtype if options.dtype == "auto" else getattr(torch, options.dtype)

    def kv_dtype(self, options: EngineOptions) -> torch.dtype:
        if options.kv_cache_dtype == "auto":
            return self.dtype(options)
        if not self.is_gpu:
            raise ModelError(
                "kv_cache_dtype='fp8' needs a GPU, since the CPU kernels have no FP8 cache. Leave "
                "it out, and lower max_model_len or kv_cache_memory_bytes to save memory."
            )
        return FP8

    def uses_cpp_kernels(self, options: EngineOptions) -> bool:
        return self.has_extension and self.dtype(options) in CPU_KERNEL_DTYPES

    def activation_dtype(self, options: EngineOptions) -> torch.dtype:
        """Of the tensors between a native model's kernels."""
        return torch.float32 if self.uses_cpp_kernels(options) else self.dtype(options)

    def warn_of_unused_options(self, options: EngineOptions) -> None:
        if self.is_gpu:
            return
        if options.gpu_share is not None:
            logger.warning("gpu_share has no effect on a CPU.")
        if options.gpu_memory_utilization is not None:
            logger.warning(
                "gpu_memory_utilization has no effect on a CPU: see kv_cache_memory_bytes."
            )
        if options.enforce_eager is False:
            logger.warning("enforce_eager=False has no effect on a CPU, which has no graphs.")

    def runtime_bytes(self, options: EngineOptions) -> int:
        has_nccl = self.is_gpu and options.tensor_parallel_size > 1
        return _RUNTIME_BYTES[self.device_type] + (_NCCL_BYTES if has_nccl else 0)

    def budget(self, options: EngineOptions) -> int:
        if not self.is_gpu:
            return int(UTILIZATION * self.total)
        # As in vLLM, only the device's size limits an explicit kv_cache_memory_bytes.
        default = 1 if options.kv_cache_memory_bytes else UTILIZATION
        fraction = (options.gpu_share or 1) * (options.gpu_memory_utilization or default)
        # A fraction of the whole device, so that it does not depend on which model starts first.
        return min(int(fraction * self.total), self.free)


def free_gpu_memory(options: EngineOptions, device: torch.device) -> int:
    """What torch could still allocate."""
    free, total = torch.cuda.mem_get_info(device)
    in_use = torch.cuda.memory_allocated(device)
    free += torch.cuda.memory_reserved(device) - in_use
    if options.gpu_share is not None:  # caps the whole process, other engines included
        free = min(free, int(options.gpu_share * total) - in_use)
    return free
