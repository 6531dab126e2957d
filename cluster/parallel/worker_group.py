"""One set of ranks, from being spawned to having joined. It is never repaired, only replaced."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from foveate.cluster.node.client import NodeClient
from foveate.cluster.parallel.channel import Address
from foveate.cluster.parallel.placement import Placement
from foveate.cluster.parallel.rank import RankWorker
from foveate.cluster.ray_utils import describe_node, error_message
from foveate.models.errors import ModelError
from foveate.models.parallel import TPGroup
from foveate.workers.config.options import EngineOptions

_ECHO_SECONDS = 0.5


class RankDied(ModelError):
    pass


class WorkerGroup:
    def __init__(
        self,
        nodes: NodeClient,
        places: Sequence[Placement],
        modules: Mapping[str, Path | None],
        options: EngineOptions,
    ) -> None:
        self._nodes, size = nodes, len(places)
        self.names = [f"rank {n} on {describe_node(place.node)}" for n, place in enumerate(places)]
        self._workers = [nodes.spawn(p.node, modules.get(p.node), p.options) for p in places]
        roles = [
            worker.init_worker.remote(RankWorker, TPGroup(rank, size), options)
            for rank, worker in enumerate(self._workers)
        ]
        self._gather(roles, "start")
        addresses, meetings, devices, pids = zip(*self.call_all("start", "addresses"), strict=True)
        self.addresses: Sequence[Address] = addresses
        self.pids: Sequence[int] = pids
        self.device_type: str = devices[0]
        if "cuda" in devices and "cpu" in devices:
            raise ModelError(
                f"torch sees no GPU for {self.names[devices.index('cpu')]}, but does for others: "
                "install a CUDA build of torch and the NVIDIA driver there."
            )
        self.call_all("find each other", "join", meetings[0])

    def submit(self, method: str, arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """Calls a method of `RankWorker` with each rank's own arguments, and does not wait."""
        calls = zip(self._workers, arguments, strict=True)
        return [worker.call.remote(method, *own) for worker, own in calls]

    def call_each(self, doing: str, method: str, arguments: Sequence[Sequence[Any]]) -> list[Any]:
        return self._gather(self.submit(method, arguments), doing)

    def call_all(self, doing: str, method: str, *arguments: Any) -> list[Any]:
        return self.call_each(doing, method, [arguments] * len(self._workers))

    def find_dead_rank(self, calls: Sequence[Any], seconds: float) -> str | None:
        """Why a rank's process ended, if Ray can tell within that time."""
        deadline, pending = time.monotonic() + seconds, list(calls)
        while pending:
            ready, pending = ray.wait(pending, timeout=max(0, deadline - time.monotonic()))
            if not ready:
                break
            try:
                ray.get(ready[0])
            except RayError as error:
                name = self.names[calls.index(ready[0])]
                return f"The process of {name} ended: {error_message(error)}"
        return None

    def _gather(self, calls: list[Any], doing: str) -> list[Any]:
        """Ends at the first failure, for which the other ranks may be waiting."""
        values: dict[Any, Any] = {}
        while pending := [call for call in calls if call not in values]:
            call = self._nodes.first_of(pending, f"let the ranks {doing}")
            try:
                values[call] = ray.get(call).unwrap(
                    self.names[calls.index(call)], self._nodes.logged_warnings
                )
            except (RayError, ModelError):
                # A rank's error may be only the echo of another's death.
                if death := self.find_dead_rank(calls, _ECHO_SECONDS):
                    raise RankDied(death) from None
                raise
        return [values[call] for call in calls]
