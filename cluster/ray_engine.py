"""Starts an engine on Ray: node drivers resolve its files, and its ranks are actors."""

import contextlib
import logging
from dataclasses import replace
from functools import partial

import ray
import torch
from ray.util.client import ray as ray_client

from foveate.cluster.embedded import shared_ray
from foveate.cluster.node.client import NodeClient
from foveate.cluster.node.devices import own_cores, own_gpu
from foveate.cluster.node.resolution import resolve_for_engine, with_absolute_models
from foveate.cluster.parallel.ray_executor import RayExecutor
from foveate.cluster.ray_compat import in_worker
from foveate.models.errors import ModelError
from foveate.models.files import resolve_files
from foveate.workers.config.options import EngineOptions
from foveate.workers.engine.builder import EngineBuilder
from foveate.workers.engine.llm_engine import LLMEngine
from foveate.workers.memory.machine import usable_cores
from foveate.workers.startup import fetch_if_it_fits, make_builder, start_local_engine

logger = logging.getLogger(__name__)

_RESOURCE_PRECISION = 1e-4  # Ray rounds resource amounts to this


def start_on_ray(options: EngineOptions) -> LLMEngine:
    options = with_absolute_models(options)
    if ray_client.is_connected():  # over ray://, this process is not on a node
        if options.tensor_parallel_size == 1:
            return start_local_engine(options)
        raise ModelError(
            "An engine must reach its ranks directly, which it cannot over ray://. Make it in an "
            "actor, or run this script on the cluster with `ray job submit`."
        )
    if options.tensor_parallel_size > 1:
        return _start_tensor_parallel(options)
    options = _fit_to_worker_resources(options)
    with NodeClient() as nodes, contextlib.ExitStack() as claims:
        # Before loading, so that the weights go to the memory of these cores.
        if in_worker() and (cores := own_cores(options.num_threads or usable_cores())):
            claims.callback(cores.release)
        engine = start_local_engine(options, partial(resolve_for_engine, nodes), on_ray=True)
        engine.on_close.push(claims.pop_all())
    return engine


def make_builder_on_ray(options: EngineOptions) -> EngineBuilder:
    with NodeClient() as nodes:
        return make_builder(options, partial(resolve_for_engine, nodes))


def _start_tensor_parallel(options: EngineOptions) -> LLMEngine:
    if ray.is_initialized() and in_worker() and (num_gpus := len(ray.get_gpu_ids())):
        raise ModelError(
            f"With tensor_parallel_size={options.tensor_parallel_size} the ranks hold the GPUs, "
            f"and the {num_gpus} of this actor would be idle or in their way: use num_gpus=0, as "
            f"in {_map_batches_example(0)}."
        )
    with contextlib.ExitStack() as stack:
        # Download before an embedded Ray starts: errors come sooner, and progress bars show.
        local = fetch_if_it_fits(options, resolve_files) if shared_ray.would_embed() else None
        stack.enter_context(shared_ray.use())
        nodes = stack.enter_context(NodeClient())
        builder = local or make_builder(options, partial(resolve_for_engine, nodes))
        executor = RayExecutor(nodes, builder)
        engine = builder.build(executor, executor.loaded)
        executor.on_close.push(stack.pop_all())  # closing the engine now releases Ray and the nodes
    logger.info("%s runs as %s.", options.model, ", ".join(executor.worker_group.names))
    return engine


def _fit_to_worker_resources(options: EngineOptions) -> EngineOptions:
    """Checks and adapts the options for a model that runs on this actor's or task's resources."""
    if not in_worker():
        return options
    num_gpus = len(ray.get_gpu_ids())
    if not num_gpus and options.device != "cpu" and torch.cuda.device_count():
        raise ModelError(
            "This actor holds no GPU, and those that it sees may be another's: use num_gpus=1, "
            f"as in {_map_batches_example(1)}, or device='cpu'."
        )
    if num_gpus and options.device == "cpu":
        raise ModelError(
            f"With device='cpu' this actor's GPU would be idle: use {_map_batches_example(0)}."
        )
    if num_gpus > 1 and ":" not in options.device:
        raise ModelError(
            f"This actor holds {num_gpus} GPUs and would use one: use {_map_batches_example(1)}, "
            f"or tensor_parallel_size={num_gpus} with num_gpus=0."
        )
    if num_gpus and ":" not in options.device and own_gpu() and torch.cuda.device_count():
        options = replace(options, device=f"cuda:{own_gpu()}")
    assigned = ray.get_runtime_context().get_assigned_resources()
    if num_gpus and (fraction := assigned.get("GPU", 1)) < 1:
        if (options.gpu_share or 0) > fraction + _RESOURCE_PRECISION:
            raise ModelError(
                f"gpu_share={options.gpu_share} is more than the {fraction} of a GPU that this "
                "actor holds: leave it out, and it follows num_gpus."
            )
        options = replace(options, gpu_share=options.gpu_share or fraction)
    # Ray sets OMP_NUM_THREADS to the actor's CPUs, but num_cpus=1 is its default, so is ignored.
    reserved = int(assigned.get("CPU", 0))
    threads = options.num_threads or (reserved if reserved > 1 else usable_cores())
    return replace(options, num_threads=threads)


def _map_batches_example(gpus: int) -> str:
    return f"ds.map_batches(..., compute=ActorPoolStrategy(size=N), num_gpus={gpus})"
