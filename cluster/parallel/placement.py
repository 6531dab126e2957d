"""Reserves all of an engine's devices at once, so that no two engines wait on each other's half."""

import logging
import math
import time
from dataclasses import dataclass
from typing import Any

import ray
from ray._private.state import state as cluster_state
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from foveate.cluster.node.client import NodeClient
from foveate.models.errors import ModelError
from foveate.workers.config.options import GIB, EngineOptions

logger = logging.getLogger(__name__)

_RANK_OVERHEAD_BYTES = GIB // 4
_SCALING_SECONDS = 900
_JOINING_SECONDS = 20  # for nodes that are on their way, where no autoscaler states its limits
_SILENT_SECONDS = 3


@dataclass(frozen=True, slots=True)
class Placement:
    node: str
    options: dict[str, Any]  # for the actor


def in_worker() -> bool:
    """Whether this process is an actor's or a task's, and not a script."""
    return bool(ray.get_runtime_context().worker.mode == ray.WORKER_MODE)


def wants_gpus(options: EngineOptions) -> bool:
    if options.device != "auto":
        return options.device != "cpu"
    return max(ray.cluster_resources().get("GPU", 0), (scaling_limits() or {}).get("GPU", 0)) > 0


class Reservation:
    def __init__(self, nodes: NodeClient, options: EngineOptions, weight_bytes: int) -> None:
        self._nodes, self._options = nodes, options
        self._size = options.tensor_parallel_size
        self._gpus = wants_gpus(options)
        # No CPUs: Ray Data would be left with none to read and write, and never finish.
        memory = weight_bytes // self._size + _RANK_OVERHEAD_BYTES
        self._resource, self._each = ("GPU", 1) if self._gpus else ("memory", memory)
        self._group: PlacementGroup | None = None
        self._bundles = list(range(self._size))
        self._is_own = not (self._gpus and self._adopt(ray.util.get_current_placement_group()))

    def placements(self) -> list[Placement]:
        """Waits for the devices. After a node is lost, Ray finds its bundles another."""
        group = self._group
        if group is None or (self._is_own and _table(group)["state"] == "REMOVED"):
            bundles = [{self._resource: float(self._each)}] * self._size
            group = self._group = self._nodes.reserve(bundles)
        node_of = self._await(group)["bundles_to_node_id"]
        # Ranks of one node are neighbours, and rank 0, which samples, is near the engine.
        order = sorted(
            self._bundles, key=lambda n: (node_of[n] != self._nodes.local_node, node_of[n])
        )
        return [Placement(node_of[bundle], self._in_bundle(group, bundle)) for bundle in order]

    def _in_bundle(self, group: PlacementGroup, bundle: int) -> dict[str, Any]:
        strategy = PlacementGroupSchedulingStrategy(group, bundle)
        resource = "num_gpus" if self._gpus else "memory"
        return {"scheduling_strategy": strategy, resource: self._each}

    def _adopt(self, given: PlacementGroup | None) -> bool:
        """Takes the group that this process runs in, such as a Serve replica's, if it has GPUs."""
        specs = given.bundle_specs if given else []
        slots = [n for n, bundle in enumerate(specs) for _ in range(int(bundle.get("GPU", 0)))]
        if 0 < len(slots) < self._size:
            raise ModelError(
                f"tensor_parallel_size={self._size} needs as many GPUs, but this actor's placement "
                f"group has {len(slots)}: use placement_group_bundles=[{{'CPU': 1}}] + "
                f"[{{'GPU': 1}}] * {self._size}."
            )
        if slots:
            self._group, self._bundles = given, slots[: self._size]
        return bool(slots)

    def _await(self, group: PlacementGroup) -> dict[str, Any]:
        began, told = time.monotonic(), False
        while (table := _table(group))["state"] != "CREATED":
            if table["state"] == "REMOVED":
                raise ModelError("The engine's placement group was removed: start it again.")
            waited = time.monotonic() - began
            if waited > _SILENT_SECONDS:
                reason, patience = self._why_not_yet()
                given = self._options.placement_timeout
                if waited > (patience if given is None else given):
                    raise ModelError(f"{reason} {self._cure()}")
                if not told:
                    logger.warning("%s Waiting for them.", reason)
                    told = True
            self._nodes.sleep(0.05 if waited < _SILENT_SECONDS else 0.5)
        return table

    def _why_not_yet(self) -> tuple[str, float]:
        """The reason, and for how many seconds waiting makes sense."""
        resource, size, limits = self._resource, self._size, scaling_limits()
        sizes = [node["Resources"].get(resource, 0) for node in ray.nodes() if node["Alive"]]
        room = sum(int(amount // self._each) for amount in sizes)
        if self._gpus:
            need = f"tensor_parallel_size={size} needs {size} GPUs, and the cluster has {room}"
        else:
            need = (
                f"tensor_parallel_size={size} needs {size} times {self._each / GIB:.1f} GiB of "
                f"memory, and the cluster's nodes have room for {room}"
            )
        if room >= size:
            # A replica that waits does no harm, while one that fails may end a whole job.
            return f"{need}, but others use them.", math.inf if in_worker() else _SCALING_SECONDS
        if limits is None:
            return f"{need}.", _JOINING_SECONDS
        most = int(limits.get(resource, 0) // self._each)
        if most >= size or not self._gpus:  # node groups seldom state their memory
            return f"{need} so far, while it scales up.", _SCALING_SECONDS
        return f"{need} and can scale to {most}.", 0

    def _cure(self) -> str:
        on_cpus = ", use device='cpu'" * self._gpus
        return (
            f"Lower tensor_parallel_size{on_cpus}, add or free nodes, or raise placement_timeout."
        )


def _table(group: PlacementGroup) -> dict[str, Any]:
    return dict(ray.util.placement_group_table(group) or {"state": "PENDING"})


def scaling_limits() -> dict[str, int] | None:
    """The most of each resource that an autoscaler may bring. None where none has said."""
    return cluster_state.get_max_resources_from_cluster_config()
