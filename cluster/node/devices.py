"""A Ray worker's own devices: its GPU among those that it sees, and its CPU cores."""

import os

import ray

from foveate.workers.memory.cores import CoreClaim, claim_cores


def own_gpu() -> int:
    """The CUDA index of the GPU that Ray assigned to this worker, or 0 if it assigned none.

    A rank sees its whole group's GPUs, and under RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES any
    worker sees all of its node's.
    """
    if not (assigned := ray.get_gpu_ids()):
        return 0
    own = str(assigned[0])
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return int(own)
    visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    return visible.index(own) if own in visible else 0


def own_cores(threads: int) -> CoreClaim | None:
    """Pins an actor that runs a model on the CPU. A task's process goes on to run other tasks."""
    if ray.get_runtime_context().get_actor_id() is None or ray.get_gpu_ids():
        return None
    return claim_cores(threads)
