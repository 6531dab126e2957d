"""The memory that one rank has to plan with: a real device's, or one that a user describes."""

import importlib.util
import logging
from dataclasses import dataclass, replace

import torch

from foveate.workers.config.options import GIB, EngineOptions
from foveate.workers.memory.devices import choose_device, choose_dtype
from foveate.workers.memory.machine import available_memory, resident_memory

logger = logging.getLogger(__name__)

UTILIZATION = 0.92
# What a process holds besides the model. On a CPU: Python, torch, the tokenizer, and images on
# their way in. On a GPU: CUDA's context, its kernels and cuBLAS's work space.
_RUNTIME_BYTES = {"cpu": GIB * 5 // 8, "cuda": GIB // 2}
_NCCL_BYTES = GIB // 2


@dataclass(frozen=True, slots=True, kw_only=True)
class Hardware:
    device_type: str
    total: int  # on a CPU, this rank's part of what was free
    free: int  # both count what the runtime already holds as free
    default_dtype: torch.dtype
    has_extension: bool = False
    shares_host: bool = False  # on Ray, whose other workers will want a CPU's memory too

    @classmethod
    def gpu(cls, total: int) -> "Hardware":
        """An empty one, from the generations that have bfloat16."""
        return cls(device_type="cuda", total=total, free=total, default_dtype=torch.bfloat16)

    @classmethod
    def container(cls, limit: int) -> "Hardware":
        """An empty one, with CPUs only."""
        return cls(
            device_type="cpu",
            total=limit,
            free=limit,
            default_dtype=torch.float32,
            has_extension=importlib.util.find_spec("foveate.models.kernels._cpu") is not None,
        )

    @classmethod
    def at_best(cls, options: EngineOptions) -> "Hardware":
        """This machine with its GPU idle. Asking what is free there would take memory on it."""
        device = choose_device(options)
        if device.type != "cuda":
            return cls.measure(options, options.tensor_parallel_size)
        total = torch.cuda.get_device_properties(device).total_memory
        return replace(cls.gpu(total), default_dtype=choose_dtype("auto", device))

    @classmethod
    def measure(cls, options: EngineOptions, ranks: int = 1, on_ray: bool = False) -> "Hardware":
        """Call before loading. `ranks` share this machine, and on Ray other engines may too."""
        device = choose_device(options)
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            in_use = torch.cuda.memory_allocated(device)
            free += torch.cuda.memory_reserved(device) - in_use
            if options.gpu_share is not None:  # it caps the process, which may hold other engines
                free = min(free, int(options.gpu_share * total) - in_use)
            free = min(total, free + _RUNTIME_BYTES["cuda"])
            return replace(cls.gpu(total), free=free, default_dtype=choose_dtype("auto", device))
        free = available_memory() // ranks + min(resident_memory(), _RUNTIME_BYTES["cpu"])
        return replace(cls.container(free), shares_host=on_ray or options.tensor_parallel_size > 1)

    @property
    def is_gpu(self) -> bool:
        return self.device_type == "cuda"

    def dtype(self, options: EngineOptions) -> torch.dtype:
        return self.default_dtype if options.dtype == "auto" else getattr(torch, options.dtype)

    def is_tuned_cpu(self, options: EngineOptions) -> bool:
        """Whether the C++ kernels will run, which keep weights in their stored type."""
        return self.has_extension and self.dtype(options) == torch.float32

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
        return _RUNTIME_BYTES[self.device_type] + has_nccl * _NCCL_BYTES

    def budget(self, options: EngineOptions) -> int:
        if not self.is_gpu:
            return int(UTILIZATION * self.total)
        # A cache whose size is given is held only to what the device has, as in vLLM.
        default = 1 if options.kv_cache_memory_bytes else UTILIZATION
        part = (options.gpu_share or 1) * (options.gpu_memory_utilization or default)
        # From the whole device, so that it is the same whichever of two models starts first.
        return min(int(part * self.total), self.free)
