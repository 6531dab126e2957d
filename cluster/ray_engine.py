"""An engine on Ray: its files come through node drivers, and its ranks are actors."""

import contextlib
import logging
from dataclasses import replace
from functools import partial

import ray
import torch
from ray.util.client import ray as ray_client

from foveate.cluster.embedded import shared_ray
from foveate.cluster.node.client import NodeClient
from foveate.cluster.node.resolution import absolute_model_path, resolve_on_local_node
from foveate.cluster.parallel.placement import in_worker
from foveate.cluster.parallel.ray_executor import RayExecutor
from foveate.models.errors import ModelError
from foveate.models.files import resolve_files
from foveate.workers.config.options import EngineOptions
from foveate.workers.engine.builder import EngineBuilder
from foveate.workers.engine.llm_engine import LLMEngine
from foveate.workers.memory.machine import usable_cores
from foveate.workers.startup import fetch_if_it_fits, make_builder, start_local_engine

logger = logging.getLogger(__name__)

_RAY_PRECISION = 1e-4  # of a resource's amount


def start_on_ray(options: EngineOptions) -> LLMEngine:
    options = replace(options, model=absolute_model_path(options.model))
    if ray_client.is_connected():  # this process is on no node
        if options.tensor_parallel_size == 1:
            return start_local_engine(options)
        raise ModelError(
            "An engine must reach its ranks directly, which it cannot over ray://. Make it in an "
            "actor, or run this script on the cluster with `ray job submit`."
        )
    if options.tensor_parallel_size > 1:
        return _start_with_ranks(options)
    nodes = NodeClient()
    try:
        resolve = partial(resolve_on_local_node, nodes)
        return start_local_engine(_for_one_rank(options), resolve, on_ray=True)
    finally:
        nodes.release()


def make_builder_on_ray(options: EngineOptions) -> EngineBuilder:
    nodes = NodeClient()
    try:
        return make_builder(options, partial(resolve_on_local_node, nodes))[0]
    finally:
        nodes.release()


def _start_with_ranks(options: EngineOptions) -> LLMEngine:
    size = options.tensor_parallel_size
    if ray.is_initialized() and in_worker() and (held := len(ray.get_gpu_ids())):
        raise ModelError(
            f"With tensor_parallel_size={size} the ranks hold the GPUs, and the {held} of this "
            f"actor would be idle or in their way: use num_gpus=0, as in {_map_batches(0)}."
        )
    with contextlib.ExitStack() as stack:
        # Before Ray starts, a mistake costs no cluster, and a download has a terminal.
        drawn = fetch_if_it_fits(options, resolve_files) if shared_ray.would_embed() else None
        stack.enter_context(shared_ray.use())
        nodes = NodeClient()
        stack.callback(nodes.release)
        builder, files = drawn or make_builder(options, partial(resolve_on_local_node, nodes))
        held_open = contextlib.ExitStack()
        group = RayExecutor(nodes, options, files, builder.config_summary, held_open.close)
        engine = builder.build(group, group.loaded)
        held_open.push(stack.pop_all())
    logger.info("%s runs as %s.", options.model, ", ".join(group.worker_group.names))
    return engine


def _for_one_rank(options: EngineOptions) -> EngineOptions:
    """The model runs in this process, so on what Ray gave this process."""
    if not in_worker():
        return options
    held, device = len(ray.get_gpu_ids()), options.device
    if not held and device != "cpu" and torch.cuda.device_count():
        raise ModelError(
            "This actor holds no GPU, and those that it sees may be another's: use num_gpus=1, "
            f"as in {_map_batches(1)}, or device='cpu'."
        )
    if held and device == "cpu":
        raise ModelError(
            f"With device='cpu' this actor's GPU would be idle: use {_map_batches(0)}."
        )
    if held > 1 and ":" not in device:
        raise ModelError(
            f"This actor holds {held} GPUs and would use one: use {_map_batches(1)}, or "
            f"tensor_parallel_size={held} with num_gpus=0."
        )
    assigned = ray.get_runtime_context().get_assigned_resources()
    if held and (part := assigned.get("GPU", 1)) < 1:
        if (options.gpu_share or 0) > part + _RAY_PRECISION:
            raise ModelError(
                f"gpu_share={options.gpu_share} is more than the {part} of a GPU that this actor "
                "holds: leave it out, and it follows num_gpus."
            )
        options = replace(options, gpu_share=options.gpu_share or part)
    # Ray sets OMP_NUM_THREADS to the actor's CPUs, and one CPU is only its default.
    reserved = int(assigned.get("CPU", 0))
    threads = options.num_threads or (reserved if reserved > 1 else usable_cores())
    return replace(options, num_threads=threads)


def _map_batches(gpus: int) -> str:
    return f"ds.map_batches(..., compute=ActorPoolStrategy(size=N), num_gpus={gpus})"
