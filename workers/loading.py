"""Loads a model, or one rank's part of it, in the process that will run it."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from foveate.models import remote_code, transformers_model
from foveate.models.checkpoint import Checkpoint
from foveate.models.files import ModelFiles
from foveate.models.kernels import current_device, select_kernels
from foveate.models.kernels.twins import Kernels
from foveate.models.parallel import Ranks
from foveate.models.registry import load_model, read_model_config
from foveate.models.self_check import check_int8_product, check_kernels
from foveate.models.weights import SafetensorsFiles
from foveate.workers.demand import NativeSizing, Sizing
from foveate.workers.devices import choose_device, claim_threads
from foveate.workers.generate_demand import TransformersSizing
from foveate.workers.generate_runner import GenerateRunner
from foveate.workers.hardware import Hardware
from foveate.workers.memory import MemoryPlan, plan_memory
from foveate.workers.memory_advice import require_fit
from foveate.workers.options import EngineOptions
from foveate.workers.runner import ModelRunner
from foveate.workers.step import Executor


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
    sizing, dtype = read_sizing(options, files), hardware.dtype(options)
    options = _with_blocks(options, sizing, hardware, seat)
    plan = require_fit(sizing, options, hardware, seat.ranks)
    if not files.native:
        model = _load_through_transformers(options, files, seat, Kernels(device, dtype), threads)
        runner = GenerateRunner(model, Kernels(device, dtype), seat.ranks)
        return runner, Loaded(device.type, dtype, "transformers'", plan)
    checkpoint, size = open_checkpoint(options, files), options.tokens_a_block
    config, kernels = read_model_config(checkpoint), select_kernels(device, dtype, threads)
    source = SafetensorsFiles(checkpoint)
    check_kernels(kernels, config, seat.ranks, size, int8=options.quantization == "int8")
    with current_device(device):
        native = load_model(config, source, kernels, seat.ranks, options.quantization)
    if hardware.has_neighbours:
        plan = _plan_again(sizing, options, seat, plan)
    executor = ModelRunner(native, kernels, seat.ranks, plan.blocks, size)
    if plan.graph_bytes:
        executor.capture_graphs(options.max_num_seqs, plan.max_model_len)
    return executor, Loaded(device.type, dtype, kernels.name, plan, repr(config))


def _load_through_transformers(
    options: EngineOptions, files: ModelFiles, seat: Seat, kernels: Kernels, threads: int
) -> Any:
    if options.quantization:  # nothing else there can use the tuned kernels
        kernels = select_kernels(kernels.device, kernels.dtype, threads)
        check_int8_product(kernels)
    return transformers_model.load(
        files, options.hf_overrides, kernels, seat.ranks.size, options.quantization
    )


def _with_blocks(
    options: EngineOptions, sizing: Sizing, hardware: Hardware, seat: Seat
) -> EngineOptions:
    if not (seat.blocks and sizing.is_paged):
        return options
    token = sizing.demand(options, hardware, seat.ranks).kv_bytes_per_token
    return replace(options, kv_cache_memory_bytes=seat.blocks * options.tokens_a_block * token)


def _plan_again(sizing: Sizing, options: EngineOptions, seat: Seat, plan: MemoryPlan) -> MemoryPlan:
    """Workers that started together each counted on the memory that the others have now taken."""
    now = Hardware.measure(options, seat.neighbours, seat.on_ray)
    free = now.free + plan.weight_bytes
    later = plan_memory(sizing, options, replace(now, total=free, free=free), seat.ranks)
    return later if later.fits and later.blocks < plan.blocks else plan
