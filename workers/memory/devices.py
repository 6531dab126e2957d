"""Chooses a rank's device, dtype and thread count."""

import os

import torch

from foveate.models.errors import ModelError
from foveate.workers.config.options import EngineOptions
from foveate.workers.memory.machine import usable_cores


def choose_device(options: EngineOptions, gpu: int = 0) -> torch.device:
    """`gpu` is the index to take if the options name none."""
    gpus = 0 if options.device == "cpu" else torch.cuda.device_count()
    device = torch.device(options.device.replace("auto", "cuda" if gpus else "cpu"))
    if device.type != "cuda":
        return device
    index = gpu if device.index is None else device.index
    if index >= gpus:
        raise ModelError(f"device is {device}, but torch sees {gpus} GPUs: use device='cpu'.")
    return torch.device("cuda", index)


def default_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def configure_threads(options: EngineOptions) -> int:
    """Returns the model's thread count. Only `num_threads` changes torch's process-wide count."""
    if options.num_threads:
        torch.set_num_threads(options.num_threads)
        return options.num_threads
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return int(requested) if requested.isdecimal() and int(requested) else usable_cores()
