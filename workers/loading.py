"""Loads a model, or one rank's part of it, in the process that will run it."""

import logging
from dataclasses import dataclass, field

import torch

from foveate.models import remote_code, transformers_model
from foveate.models.checkpoint import Checkpoint
from foveate.models.files import ModelFiles
from foveate.models.kernels import select_kernels
from foveate.models.kernels.twins import Kernels
from foveate.models.parallel import Ranks
from foveate.models.registry import load_model, read_model_config
from foveate.models.weights import SafetensorsFiles
from foveate.workers.devices import choose_device, choose_dtype, claim_threads
from foveate.workers.generate_runner import GenerateRunner
from foveate.workers.memory import CacheRoom, measure_room
from foveate.workers.options import EngineOptions
from foveate.workers.runner import ModelRunner
from foveate.workers.step import Executor

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Seat:
    """A process's place among those that share a model."""

    ranks: Ranks = field(default_factory=Ranks)
    neighbours: int = 1  # ranks on this machine
    blocks: int | None = None  # of KV cache, where an engine has already planned with a number


@dataclass(frozen=True, slots=True)
class Loaded:
    """What the engine has to know of each process that runs its model."""

    device_type: str
    dtype: torch.dtype
    kernels: str
    room: CacheRoom | None = None
    config: str = ""  # as this process read it


def open_checkpoint(options: EngineOptions, files: ModelFiles) -> Checkpoint:
    if files.modules is not None:
        remote_code.use_modules_cache(files.modules)
    return Checkpoint(files.folder, options.hf_overrides, files.classes if files.native else None)


def load_runner(options: EngineOptions, files: ModelFiles, seat: Seat) -> tuple[Executor, Loaded]:
    device, threads = choose_device(options), claim_threads(options)
    dtype, checkpoint = choose_dtype(options.dtype, device), open_checkpoint(options, files)
    if options.gpu_share is not None:
        if device.type == "cuda":  # so that a model which overshoots fails, and not its neighbour
            torch.cuda.set_per_process_memory_fraction(float(options.gpu_share), device)
        else:
            logger.warning("gpu_share has no effect on a CPU.")
    if not files.native:
        model = transformers_model.load(files, options.hf_overrides, device, dtype, seat.ranks.size)
        runner = GenerateRunner(model, Kernels(device, dtype), seat.ranks)
        return runner, Loaded(device.type, dtype, "transformers'")
    if device.type == "cpu" and options.gpu_memory_utilization is not None:
        logger.warning("gpu_memory_utilization has no effect on a CPU: see kv_cache_memory_bytes.")
    config, kernels = read_model_config(checkpoint), select_kernels(device, dtype, threads)
    source = SafetensorsFiles(checkpoint)
    native = load_model(config, source, kernels, seat.ranks, options.quantization)
    room = measure_room(options, config.decoder, kernels, seat.ranks, seat.neighbours)
    blocks = seat.blocks or room.blocks
    return (
        ModelRunner(native, kernels, seat.ranks, blocks, options.tokens_a_block),
        Loaded(device.type, dtype, kernels.name, room, repr(config)),
    )
