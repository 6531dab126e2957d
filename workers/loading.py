"""Loads a model, or one rank's part of it, in the process that will run it."""

import logging
from dataclasses import dataclass, field, replace

import torch

from foveate.models import remote_code, transformers_model
from foveate.models.checkpoint import Checkpoint
from foveate.models.files import ModelFiles
from foveate.models.kernels import select_kernels
from foveate.models.kernels.twins import Kernels
from foveate.models.parallel import Ranks
from foveate.models.registry import load_model, read_model_config
from foveate.models.weights import SafetensorsFiles
from foveate.workers.demand import NativeSizing, Sizing
from foveate.workers.devices import choose_device, claim_threads
from foveate.workers.generate_demand import TransformersSizing
from foveate.workers.generate_runner import GenerateRunner
from foveate.workers.hardware import Hardware
from foveate.workers.memory import MemoryPlan
from foveate.workers.memory_advice import require_fit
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
    on_ray: bool = True  # where other engines may come to share the machine


@dataclass(frozen=True, slots=True)
class Loaded:
    """What the engine has to know of each process that runs its model."""

    device_type: str
    dtype: torch.dtype
    kernels: str
    plan: MemoryPlan
    config: str = ""  # as this process read it


def open_checkpoint(options: EngineOptions, files: ModelFiles) -> Checkpoint:
    if files.modules is not None:
        remote_code.use_modules_cache(files.modules)
    return Checkpoint(files.folder, options.hf_overrides, files.classes if files.native else None)


def read_sizing(options: EngineOptions, files: ModelFiles) -> Sizing:
    checkpoint = open_checkpoint(options, files)
    if not files.native:
        return TransformersSizing(options, files)
    return NativeSizing(checkpoint, read_model_config(checkpoint))


def load_runner(options: EngineOptions, files: ModelFiles, seat: Seat) -> tuple[Executor, Loaded]:
    """Fails before it reads a weight, if the model will not fit."""
    device, threads = choose_device(options), claim_threads(options)
    hardware = Hardware.measure(options, seat.neighbours, seat.on_ray)
    hardware.warn_of_idle_options(options)
    if options.gpu_share is not None and hardware.is_gpu:
        # So that a model which overshoots fails, and not its neighbour.
        torch.cuda.set_per_process_memory_fraction(float(options.gpu_share), device)
    plan, dtype = _plan(options, files, hardware, seat), hardware.dtype(options)
    if not files.native:
        tuned = options.quantization is not None  # nothing else there can use our kernels
        kernels = select_kernels(device, dtype, threads) if tuned else Kernels(device, dtype)
        model = transformers_model.load(
            files, options.hf_overrides, kernels, seat.ranks.size, options.quantization
        )
        runner = GenerateRunner(model, Kernels(device, dtype), seat.ranks)
        return runner, Loaded(device.type, dtype, "transformers'", plan)
    checkpoint = open_checkpoint(options, files)
    config, kernels = read_model_config(checkpoint), select_kernels(device, dtype, threads)
    source = SafetensorsFiles(checkpoint)
    native = load_model(config, source, kernels, seat.ranks, options.quantization)
    return (
        ModelRunner(native, kernels, seat.ranks, plan.blocks, options.tokens_a_block),
        Loaded(device.type, dtype, kernels.name, plan, repr(config)),
    )


def _plan(options: EngineOptions, files: ModelFiles, hardware: Hardware, seat: Seat) -> MemoryPlan:
    sizing = read_sizing(options, files)
    if seat.blocks and sizing.is_paged:
        token = sizing.demand(options, hardware, seat.ranks).kv_bytes_per_token
        cache = seat.blocks * options.tokens_a_block * token
        options = replace(options, kv_cache_memory_bytes=cache)
    return require_fit(sizing, options, hardware, seat.ranks)
