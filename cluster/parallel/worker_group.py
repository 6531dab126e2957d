"""Spawns one worker for each rank and joins them. If a rank dies, the whole group is replaced."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from foveate.cluster.node.client import NodeClient
from foveate.cluster.parallel.placement import Placement
from foveate.cluster.parallel.rank import RankDetails, RankWorker
from foveate.cluster.ray_utils import describe_node, error_message
from foveate.models.errors import ModelError
from foveate.models.parallel import TPGroup
from foveate.workers.config.options import EngineOptions

_DEATH_NOTICE_SECONDS = 0.5


class RankDied(ModelError):
    """A rank's process ended, or cannot be reached."""


class WorkerGroup:
    """Calls methods of every `RankWorker`. An `action` is a verb phrase for errors and warnings."""

    def __init__(
        self,
        nodes: NodeClient,
        placements: Sequence[Placement],
        modules_by_node: Mapping[str, Path | None],
        options: EngineOptions,
    ) -> None:
        self._nodes = nodes
        self.names = [
            f"rank {rank} on {describe_node(placement.node)}"
            for rank, placement in enumerate(placements)
        ]
        self._workers = [
            nodes.spawn(
                placement.node, modules_by_node.get(placement.node), placement.actor_options
            )
            for placement in placements
        ]
        self._share_gpus([placement.node for placement in placements])
        refs = [
            worker.init_worker.remote(RankWorker, TPGroup(rank, len(placements)), options)
            for rank, worker in enumerate(self._workers)
        ]
        self._gather(refs, "start")
        self.ranks: list[RankDetails] = self.call_all("start", "details")
        devices = [rank.device_type for rank in self.ranks]
        if "cuda" in devices and "cpu" in devices:
            raise ModelError(
                f"torch sees no GPU for {self.names[devices.index('cpu')]}, but does for others: "
                "install a CUDA build of torch and the NVIDIA driver there."
            )
        self.call_all("find each other", "join", self.ranks[0].store_address)

    def _share_gpus(self, nodes: Sequence[str]) -> None:
        """Shows each rank the group's GPUs on its node, for NCCL's peer-to-peer path."""
        ids = self._gather([worker.gpu_ids.remote() for worker in self._workers], "start")
        by_node: dict[str, list[str]] = {node: [] for node in nodes}
        for node, own in zip(nodes, ids, strict=True):
            by_node[node] += own
        if any(ids):
            shown = zip(self._workers, nodes, strict=True)
            self._gather([worker.show_gpus.remote(by_node[n]) for worker, n in shown], "start")

    def submit(self, method: str, arguments_by_rank: Sequence[Sequence[Any]]) -> list[Any]:
        """Starts a call on every rank, and returns the object refs."""
        return [
            worker.execute_method.remote(method, *arguments)
            for worker, arguments in zip(self._workers, arguments_by_rank, strict=True)
        ]

    def call_each(
        self, action: str, method: str, arguments_by_rank: Sequence[Sequence[Any]]
    ) -> list[Any]:
        return self._gather(self.submit(method, arguments_by_rank), action)

    def call_all(self, action: str, method: str, *arguments: Any) -> list[Any]:
        return self.call_each(action, method, [arguments] * len(self._workers))

    def find_dead_rank(self, refs: Sequence[Any], timeout: float) -> str | None:
        """Returns why a rank's process ended, if one of the calls fails within the timeout."""
        deadline = time.monotonic() + timeout
        pending = list(refs)
        for _ in refs:
            ready, pending = ray.wait(pending, timeout=max(0, deadline - time.monotonic()))
            try:
                ray.get(ready)  # one ref, or none after the deadline
            except RayError as error:
                name = self.names[refs.index(ready[0])]
                return f"The process of {name} ended: {error_message(error)}"
        return None

    def _gather(self, refs: list[Any], action: str) -> list[Any]:
        """Raises at the first failure, since the other ranks may be waiting for the failed one."""
        values: dict[Any, Any] = {}
        while pending := [ref for ref in refs if ref not in values]:
            ref = self._nodes.wait_any(pending, f"let the ranks {action}")
            name = self.names[refs.index(ref)]
            try:
                values[ref] = ray.get(ref).unwrap(name, self._nodes.logged_warnings)
            except (RayError, ModelError):
                # A rank's error may be caused by another rank's death.
                if cause := self.find_dead_rank(refs, _DEATH_NOTICE_SECONDS):
                    raise RankDied(cause) from None
                raise
        return [values[ref] for ref in refs]
