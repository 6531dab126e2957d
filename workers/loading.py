"""Loads a model, or one rank's part of it, in the process that will run it."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from foveate.models.families.loader import load_model, read_model_config
from foveate.models.files import ModelFiles
from foveate.models.hf_backend import model as transformers_model
from foveate.models.kernel_self_check import check_int8_linear, check_kernels
from foveate.models.kernels.reference import Kernels
from foveate.models.kernels.selection import current_device, select_kernels
from foveate.models.loading import remote_code
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.weights import SafetensorsFiles
from foveate.models.parallel import TPGroup
from foveate.workers.config.options import EngineOptions
from foveate.workers.hf_backend.estimate import TransformersMemoryEstimator
from foveate.workers.hf_backend.model_runner import GenerateRunner
from foveate.workers.memory.advice import require_fit
from foveate.workers.memory.devices import choose_device, configure_threads
from foveate.workers.memory.estimate import MemoryEstimator, NativeMemoryEstimator
from foveate.workers.memory.hardware import Hardware
from foveate.workers.memory.plan import MemoryPlan, plan_memory
from foveate.workers.runner.model_runner import ModelRunner
from foveate.workers.step import Executor


@dataclass(frozen=True, slots=True)
class RankInfo:
    """A process's place among those that share a model."""

    tp_group: TPGroup = field(default_factory=TPGroup)
    neighbours: int = 1  # ranks on this machine
    blocks: int | None = None  # of KV cache, where an engine has already planned with a number
    on_ray: bool = True  # where other engines may come to share the machine


@dataclass(frozen=True, slots=True)
class LoadedModel:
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


def make_estimator(options: EngineOptions, files: ModelFiles) -> MemoryEstimator:
    checkpoint = open_checkpoint(options, files)
    if not files.native:
        return TransformersMemoryEstimator(options, files)
    return NativeMemoryEstimator(checkpoint, read_model_config(checkpoint))


def load_runner(
    options: EngineOptions, files: ModelFiles, rank_info: RankInfo
) -> tuple[Executor, LoadedModel]:
    """Fails before it reads a weight, if the model will not fit."""
    device, threads = choose_device(options), configure_threads(options)
    hardware = Hardware.measure(options, rank_info.neighbours, rank_info.on_ray)
    hardware.warn_of_unused_options(options)
    if options.gpu_share is not None and hardware.is_gpu:
        # So that a model which overshoots fails, and not its neighbour.
        torch.cuda.set_per_process_memory_fraction(float(options.gpu_share), device)
    estimator, dtype = make_estimator(options, files), hardware.dtype(options)
    options = _with_blocks(options, estimator, hardware, rank_info)
    plan = require_fit(estimator, options, hardware, rank_info.tp_group)
    if not files.native:
        model = _load_through_transformers(
            options, files, rank_info, Kernels(device, dtype), threads
        )
        runner = GenerateRunner(model, Kernels(device, dtype), rank_info.tp_group)
        return runner, LoadedModel(device.type, dtype, "transformers'", plan)
    checkpoint, size = open_checkpoint(options, files), options.kv_block_size
    config, kernels = read_model_config(checkpoint), select_kernels(device, dtype, threads)
    source = SafetensorsFiles(checkpoint)
    check_kernels(kernels, config, rank_info.tp_group, size, int8=options.quantization == "int8")
    with current_device(device):
        native = load_model(config, source, kernels, rank_info.tp_group, options.quantization)
    if hardware.shares_host:
        plan = _plan_again(estimator, options, rank_info, plan)
    executor = ModelRunner(native, kernels, rank_info.tp_group, plan.blocks, size)
    if plan.graph_bytes:
        executor.capture_graphs(options.max_num_seqs, plan.max_model_len)
    return executor, LoadedModel(device.type, dtype, kernels.name, plan, repr(config))


def _load_through_transformers(
    options: EngineOptions, files: ModelFiles, rank_info: RankInfo, kernels: Kernels, threads: int
) -> Any:
    if options.quantization:  # nothing else there can use the tuned kernels
        kernels = select_kernels(kernels.device, kernels.dtype, threads)
        check_int8_linear(kernels)
    return transformers_model.load(
        files, options.hf_overrides, kernels, rank_info.tp_group.size, options.quantization
    )


def _with_blocks(
    options: EngineOptions, estimator: MemoryEstimator, hardware: Hardware, rank_info: RankInfo
) -> EngineOptions:
    if not (rank_info.blocks and estimator.is_paged):
        return options
    token = estimator.estimate(options, hardware, rank_info.tp_group).kv_bytes_per_token
    return replace(options, kv_cache_memory_bytes=rank_info.blocks * options.kv_block_size * token)


def _plan_again(
    estimator: MemoryEstimator, options: EngineOptions, rank_info: RankInfo, plan: MemoryPlan
) -> MemoryPlan:
    """Workers that started together each counted on the memory that the others have now taken."""
    now = Hardware.measure(options, rank_info.neighbours, rank_info.on_ray)
    free = now.free + plan.weight_bytes
    later = plan_memory(estimator, options, replace(now, total=free, free=free), rank_info.tp_group)
    return later if later.fits and later.blocks < plan.blocks else plan
