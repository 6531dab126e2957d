"""Chooses the actor pools, resources and concurrency of the Ray Data stages."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from ray.data import ActorPoolStrategy

from foveate.cluster.autoscaler import ScalingLimits, scaling_limits
from foveate.cluster.parallel.placement import wants_gpus
from foveate.cluster.ray_utils import live_nodes
from foveate.models.errors import ModelError
from foveate.workers.config.checks import check_int
from foveate.workers.config.options import EngineOptions
from foveate.workers.memory.machine import usable_cores

_PREPROCESSOR_CONCURRENCY = 2  # one call downloads while the other decodes


@dataclass(frozen=True, slots=True)
class PoolSize:
    min_size: int
    max_size: int

    @classmethod
    def parse(cls, name: str, given: object, lower_bound: int) -> Self:
        """Accepts a number, a (min, max) pair, or text such as 2 or 1:8."""
        if isinstance(given, str):
            given = [int(part) if part.isdecimal() else part for part in given.split(":", 1)]
        if not isinstance(given, list | tuple) or len(given) not in (1, 2):
            given = [given]
        min_size = check_int(name, given[0], lower_bound if len(given) == 1 else 1)
        return cls(min_size, check_int(f"The upper end of {name}", given[-1], min_size))


@dataclass(frozen=True, slots=True)
class ScalingConfig:
    replicas: PoolSize
    preprocessors: PoolSize
    batch_size: int | None

    @classmethod
    def parse(cls, replicas: object, preprocessors: object, batch_size: object) -> Self:
        return cls(
            PoolSize.parse("replicas", replicas, 1),
            PoolSize.parse("preprocessors", preprocessors, 0),
            None if batch_size is None else check_int("batch_size", batch_size, 1),
        )


class ActorPools:
    """Sizes the pools for the cluster that Ray is connected to.

    `rows`, if known, limits the rows in flight, so that a small job is spread over the replicas.
    """

    def __init__(
        self, options: EngineOptions, scale: ScalingConfig, rows: int | None = None
    ) -> None:
        self._scale = scale
        self._nodes = live_nodes()
        self._limits = scaling_limits()
        self._on_gpus = options.gpu_share is not None or wants_gpus(options)
        if self._on_gpus:
            is_preprocessed = scale.preprocessors.max_size > 0  # then rows carry large tiles
            self.batch_size = scale.batch_size or (16 if is_preprocessed else 32)
            # A call lasts as long as its longest answer, so filling the engine takes several
            # times more rows than it runs at once.
            rows_in_flight = (2 if is_preprocessed else 4) * options.max_num_seqs
        else:
            self.batch_size = scale.batch_size or 4
            rows_in_flight = 64
        if rows is not None and scale.replicas.max_size > 1:
            rows_in_flight = min(rows_in_flight, rows // (2 * scale.replicas.max_size))
        self._concurrency = max(2, math.ceil(rows_in_flight / self.batch_size))
        self.options = replace(
            options, num_threads=options.num_threads or self._threads_per_replica(options)
        )
        # The autoscaler adds nodes only for CPUs that are reserved.
        threads = self.options.num_threads if self._limits else options.num_threads
        self._replica_cpus = self._reserved_cpus(threads or 1, self._actor_gpus)
        if self._limits:
            self._check_gpus_can_be_added(self._limits)

    @property
    def batches_in_flight(self) -> int:
        """Enough batches to keep every actor busy, and to trigger autoscaling."""
        return 2 * (
            self._scale.replicas.max_size * self._concurrency
            + self._scale.preprocessors.max_size * _PREPROCESSOR_CONCURRENCY
        )

    @property
    def max_replicas(self) -> int:
        return self._scale.replicas.max_size

    @property
    def has_preprocessors(self) -> bool:
        return self._scale.preprocessors.max_size > 0

    @property
    def gpus_per_replica(self) -> float:
        return (self.options.gpu_share or self.options.tensor_parallel_size) * self._on_gpus

    @property
    def _actor_gpus(self) -> float:
        """Tensor-parallel ranks reserve their GPUs themselves."""
        return self.gpus_per_replica if self.options.tensor_parallel_size == 1 else 0

    def for_replicas(self) -> dict[str, Any]:
        """Arguments of `map_batches`."""
        return {
            "compute": _pool(self._scale.replicas, self._concurrency),
            "num_cpus": self._replica_cpus,
            "num_gpus": self._actor_gpus,
        }

    def for_preprocessors(self) -> dict[str, Any]:
        """Arguments of `map_batches`. Prefers nodes without GPUs, if they have enough CPUs."""
        arguments = {
            "compute": _pool(self._scale.preprocessors, _PREPROCESSOR_CONCURRENCY),
            "num_cpus": self._reserved_cpus(1),
        }
        gpu_node_ids = [node for node, resources in self._nodes.items() if resources.get("GPU")]
        cpu_node_cpus = sum(n.get("CPU", 0) for n in self._nodes.values() if not n.get("GPU"))
        if not gpu_node_ids or cpu_node_cpus < self._scale.preprocessors.min_size:
            return arguments
        return arguments | {
            "label_selector": {"ray.io/node-id": f"!in({','.join(gpu_node_ids)})"},
            "fallback_strategy": [{"label_selector": {}}],
        }

    def _check_gpus_can_be_added(self, limits: ScalingLimits) -> None:
        """Ray Data would wait forever for a replica that no node can hold."""
        present = sum(node.get("GPU", 0) for node in self._nodes.values())
        if self.gpus_per_replica > (most := max(present, limits.capacity("GPU"))):
            raise ModelError(
                f"A replica needs {self.gpus_per_replica:g} GPUs, and the cluster can scale to "
                f"{most:g}: allow the autoscaler more GPU nodes, or use device='cpu'."
            )

    def _reserved_cpus(self, wanted: int, num_gpus: float = 0) -> float:
        """The `num_cpus` of an actor. One CPU stays free for Ray Data's read and write tasks."""
        nodes: list[Mapping[str, float]] = [*self._nodes.values()]
        total = sum(node.get("CPU", 0) for node in nodes)
        pools = (self._scale.replicas, self._scale.preprocessors)
        actors = sum(pool.max_size for pool in pools)
        if self._limits:
            nodes += [kind.resources for kind in self._limits.worker_types]
            total = max(total, self._limits.capacity("CPU"))
            actors = sum(pool.min_size for pool in pools)  # the others start while there is room
        node_cpus = [node.get("CPU", 0) for node in nodes if node.get("GPU", 0) >= num_gpus]
        if not any(node_cpus):
            return wanted
        share = min(wanted, max(node_cpus), (total - 1) / actors)
        return math.floor(share) if share >= 1 else max(0.01, math.floor(share * 100) / 100)

    def _threads_per_replica(self, options: EngineOptions) -> int | None:
        """Divides a node's cores among its replicas. None lets the engine decide."""
        node_cpus = [int(size) for node in self._nodes.values() if (size := node.get("CPU"))]
        num_nodes = len(node_cpus)
        if self._on_gpus or self._scale.replicas.max_size <= num_nodes:
            return None
        if self._limits:
            kinds = [kind for kind in self._limits.worker_types if kind.resources.get("CPU")]
            kinds = [kind for kind in kinds if not kind.resources.get("GPU")] or kinds
            node_cpus += [int(kind.resources["CPU"]) for kind in kinds]
            workers = min(self._limits.max_workers, sum(kind.max_nodes for kind in kinds))
            num_nodes = max(num_nodes, workers + bool(self._limits.head.get("CPU")))
        if not node_cpus:
            return None
        if len(self._nodes) == 1 and not self._limits:
            node_cpus.append(usable_cores())
        replicas_per_node = math.ceil(self._scale.replicas.max_size / num_nodes)
        return max(1, min(node_cpus) // (replicas_per_node * options.tensor_parallel_size))


def _pool(size: PoolSize, concurrency: int) -> ActorPoolStrategy:
    return ActorPoolStrategy(
        min_size=size.min_size,
        max_size=size.max_size,
        # Ray Data adds an actor only when tasks are queued at the existing ones.
        max_tasks_in_flight_per_actor=concurrency * (2 if size.max_size > size.min_size else 1),
        max_concurrent_calls_per_actor=concurrency,
        enable_true_multi_threading=True,
    )
