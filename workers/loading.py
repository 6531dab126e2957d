"""Loads a model, or one rank's part of it, in the process that will run it."""

from dataclasses import dataclass, field, replace

import torch

from foveate.models.families.loader import load_model
from foveate.models.files import ModelFiles
from foveate.models.hf_backend import model as transformers_model
from foveate.models.kernel_self_check import check_int8_linear, check_kernels
from foveate.models.kernels.reference import Kernels
from foveate.models.kernels.selection import current_device, select_kernels
from foveate.models.loading.weights import SafetensorsFiles
from foveate.models.parallel import TPGroup
from foveate.processors.media.heap import trim_heap
from foveate.workers.config.options import EngineOptions
from foveate.workers.engine.builder import LoadedModel, open_checkpoint
from foveate.workers.executor import Executor
from foveate.workers.hf_backend.estimate import TransformersMemoryEstimator
from foveate.workers.hf_backend.model_runner import GenerateRunner
from foveate.workers.hf_backend.tower import TowerMemoryEstimator
from foveate.workers.memory.advice import require_fit
from foveate.workers.memory.devices import choose_device, configure_threads
from foveate.workers.memory.estimate import MemoryEstimator, NativeMemoryEstimator
from foveate.workers.memory.hardware import Hardware, free_gpu_memory
from foveate.workers.memory.plan import MemoryPlan, fit_to_measurement, plan_memory
from foveate.workers.runner.model_runner import ModelRunner
from foveate.workers.runner.profiling import measure_largest_step


@dataclass(frozen=True, slots=True)
class RankInfo:
    """A rank's place in its tensor-parallel group and on its machine."""

    tp_group: TPGroup = field(default_factory=TPGroup)
    local_ranks: int = 1  # on this machine
    blocks: int | None = None  # KV blocks, if the scheduler already has a number
    on_ray: bool = True  # other engines may then share the machine
    gpu: int = 0  # its index among those that this process sees


def make_estimator(options: EngineOptions, files: ModelFiles) -> MemoryEstimator:
    checkpoint = open_checkpoint(options, files)
    if files.native:
        return NativeMemoryEstimator(checkpoint)
    if files.transformers_tower:
        return TowerMemoryEstimator(options, files)
    return TransformersMemoryEstimator(options, files)


def load_runner(
    options: EngineOptions, files: ModelFiles, rank_info: RankInfo
) -> tuple[Executor, LoadedModel]:
    """Raises before any weight is read if the model will not fit."""
    tp_group = rank_info.tp_group
    device = choose_device(options, rank_info.gpu)
    threads = configure_threads(options)
    hardware = Hardware.measure(options, rank_info.local_ranks, rank_info.on_ray, rank_info.gpu)
    hardware.warn_of_unused_options(options)
    if options.gpu_share is not None and hardware.is_gpu:
        # So that a model that exceeds its share fails, and not another on the same GPU.
        torch.cuda.set_per_process_memory_fraction(float(options.gpu_share), device)
    estimator = make_estimator(options, files)
    dtype = hardware.dtype(options)
    if rank_info.blocks and estimator.is_paged:
        per_token = estimator.estimate(options, hardware, tp_group).kv_bytes_per_token
        cache_bytes = rank_info.blocks * options.kv_block_size * per_token
        options = replace(options, kv_cache_memory_bytes=cache_bytes)
    plan = require_fit(estimator, options, hardware, tp_group)

    if not isinstance(estimator, NativeMemoryEstimator):
        kernels = Kernels(device, dtype)
        if options.quantization:  # only the int8 layers use the tuned kernels on this backend
            tuned = select_kernels(device, dtype, threads)
            kernels = tuned if tuned.dtype == dtype else kernels  # they get transformers' tensors
            check_int8_linear(kernels)
        model = transformers_model.load(
            files, options.hf_overrides, kernels, tp_group.size, options.quantization
        )
        runner = GenerateRunner(model, Kernels(device, dtype), tp_group)
        return runner, LoadedModel(device.type, dtype, "transformers'", plan)

    config = estimator.config
    lora = options.lora_config
    kernels = select_kernels(device, dtype, threads, options.quantization)
    if options.kv_cache_dtype != "auto":
        kernels.kv_dtype = hardware.kv_dtype(options)
    source = SafetensorsFiles(estimator.checkpoint.weight_paths())
    schemes = estimator.estimate(options, hardware, tp_group).footprint.schemes
    check_kernels(
        kernels, config, tp_group, options.kv_block_size, schemes, lora.max_rank if lora else 0
    )
    with current_device(device):
        native = load_model(config, source, kernels, tp_group, options.quantization, lora)
    trim_heap()  # memory freed by quantizing stays in this thread's arena, which no step uses
    if hardware.shares_host:
        plan = _plan_again(estimator, options, rank_info, plan)
    if hardware.is_gpu:
        step_bytes = measure_largest_step(native, kernels, tp_group, options, plan.step)
        free = free_gpu_memory(options, device)
        plan = fit_to_measurement(estimator, options, plan, step_bytes, free)
    executor = ModelRunner(native, kernels, tp_group, plan.blocks, options.kv_block_size)
    if hardware.is_gpu:  # also with no memory for graphs, which the other ranks must learn
        executor.capture_graphs(
            options.max_sampled_rows if plan.graph_bytes else 0,
            plan.max_model_len,
            max_tokens=plan.graph_step.tokens,
            max_tiles=plan.graph_step.tiles,
        )
    targets = native.decoder.lora.targets if native.decoder.lora else None
    return executor, LoadedModel(
        device.type, kernels.dtype, kernels.name, plan, repr(config), targets
    )


def _plan_again(
    estimator: MemoryEstimator, options: EngineOptions, rank_info: RankInfo, plan: MemoryPlan
) -> MemoryPlan:
    """Measures again, since workers that start together counted the same free memory."""
    now = Hardware.measure(options, rank_info.local_ranks, rank_info.on_ray)
    free = now.free + plan.weight_bytes
    later = plan_memory(estimator, options, replace(now, total=free, free=free), rank_info.tp_group)
    return later if later.fits and later.blocks < plan.blocks else plan
