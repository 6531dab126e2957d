"""The actor pools, resources and concurrency that suit a number of replicas on this cluster."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import ray
from ray.data import ActorPoolStrategy

from foveate.cluster.parallel.placement import scaling_limits, wants_gpus
from foveate.workers.config.checks import check_int
from foveate.workers.config.options import EngineOptions
from foveate.workers.memory.machine import usable_cores

_CPU_BATCH, _CPU_CALLS = 4, 16
_GPU_BATCH, _GPU_BATCH_OF_TILES = 32, 16
# A call lasts as long as its longest answer, so a full engine takes more rows than it runs.
_ROWS_FOR_EACH_RUNNING, _TILED_ROWS_FOR_EACH_RUNNING = 4, 2
_PREPARER_CALLS = 2  # one downloads while the other decodes


@dataclass(frozen=True, slots=True)
class PoolSize:
    min_size: int
    max_size: int

    @classmethod
    def parse(cls, name: str, given: object, smallest: int) -> Self:
        """From a number, a pair, or text such as 2 or 1:8."""
        if isinstance(given, str):
            given = [int(part) if part.isdecimal() else part for part in given.split(":", 1)]
        if not isinstance(given, list | tuple) or len(given) not in (1, 2):
            given = [given]
        least = check_int(name, given[0], smallest if len(given) == 1 else 1)
        return cls(least, check_int(f"The upper end of {name}", given[-1], least))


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
    """Make it with Ray running. `rows`, if known, keeps one replica from taking a small job."""

    def __init__(
        self, options: EngineOptions, scale: ScalingConfig, rows: int | None = None
    ) -> None:
        self._scale, self._nodes = scale, [node for node in ray.nodes() if node["Alive"]]
        self._on_gpus = options.gpu_share is not None or wants_gpus(options)
        tiled = scale.preprocessors.max_size > 0
        if self._on_gpus:
            self.batch_size = scale.batch_size or (_GPU_BATCH_OF_TILES if tiled else _GPU_BATCH)
            factor = _TILED_ROWS_FOR_EACH_RUNNING if tiled else _ROWS_FOR_EACH_RUNNING
            in_flight = factor * options.max_num_seqs
        else:
            self.batch_size = scale.batch_size or _CPU_BATCH
            in_flight = _CPU_BATCH * _CPU_CALLS
        if rows is not None and scale.replicas.max_size > 1:
            in_flight = min(in_flight, rows // (2 * scale.replicas.max_size))
        self._calls = max(2, math.ceil(in_flight / self.batch_size))
        self._cpus = self._reserved_cpus(options.num_threads or 1)
        self.options = replace(options, num_threads=options.num_threads or self._threads(options))

    @property
    def batches_in_flight(self) -> int:
        """Enough to keep every actor busy, and to make a pool that can grow do so."""
        scale = self._scale
        return 2 * (
            scale.replicas.max_size * self._calls + scale.preprocessors.max_size * _PREPARER_CALLS
        )

    @property
    def gpus_per_replica(self) -> float:
        return (self.options.gpu_share or self.options.tensor_parallel_size) * self._on_gpus

    def for_replicas(self) -> dict[str, Any]:
        """Arguments of `map_batches`. Several ranks hold their GPUs themselves."""
        is_alone = self.options.tensor_parallel_size == 1
        return {
            "compute": _pool(self._scale.replicas, self._calls),
            "num_cpus": self._cpus,
            "num_gpus": self.gpus_per_replica if is_alone else 0,
        }

    def for_preprocessors(self) -> dict[str, Any]:
        arguments = {
            "compute": _pool(self._scale.preprocessors, _PREPARER_CALLS),
            "num_cpus": self._reserved_cpus(1),
        }
        with_gpus = [node["NodeID"] for node in self._nodes if node["Resources"].get("GPU")]
        others = (node for node in self._nodes if node["NodeID"] not in with_gpus)
        spare = sum(node["Resources"].get("CPU", 0) for node in others)
        if not with_gpus or spare < self._scale.preprocessors.min_size:
            return arguments
        return arguments | {
            "label_selector": {"ray.io/node-id": f"!in({','.join(with_gpus)})"},
            "fallback_strategy": [{"label_selector": {}}],
        }

    def _reserved_cpus(self, wanted: int) -> float:
        """One CPU stays free, or Ray Data could never read or write."""
        sizes = [node["Resources"].get("CPU", 0) for node in self._nodes]
        if scaling_limits() is not None or not any(sizes):
            return wanted
        actors = self._scale.replicas.max_size + self._scale.preprocessors.max_size
        share = min(wanted, max(sizes), (sum(sizes) - 1) / actors)
        return math.floor(share) if share >= 1 else max(0.01, math.floor(share * 100) / 100)

    def _threads(self, options: EngineOptions) -> int | None:
        """Replicas that share a node share its cores. None leaves it to the engine."""
        sizes = [int(size) for node in self._nodes if (size := node["Resources"].get("CPU"))]
        if self._on_gpus or not sizes or self._scale.replicas.max_size <= len(sizes):
            return None
        processes = (
            math.ceil(self._scale.replicas.max_size / len(sizes)) * options.tensor_parallel_size
        )
        cores = min(*sizes, usable_cores()) if len(self._nodes) == 1 else min(sizes)
        return max(1, cores // processes)


def _pool(count: PoolSize, calls: int) -> ActorPoolStrategy:
    return ActorPoolStrategy(
        min_size=count.min_size,
        max_size=count.max_size,
        # Ray Data adds an actor only once tasks queue at those that it has.
        max_tasks_in_flight_per_actor=calls * (2 if count.max_size > count.min_size else 1),
        max_concurrent_calls_per_actor=calls,
        enable_true_multi_threading=True,
    )
