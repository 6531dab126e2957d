"""Reserves all of an engine's devices in one placement group, so that engines cannot deadlock."""

import logging
import math
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from foveate.cluster.autoscaler import ScalingLimits, scaling_limits
from foveate.cluster.node.client import NodeClient
from foveate.cluster.ray_compat import in_worker
from foveate.cluster.ray_utils import live_nodes
from foveate.models.errors import ModelError
from foveate.workers.config.options import GIB, EngineOptions

logger = logging.getLogger(__name__)

_RANK_OVERHEAD_BYTES = GIB // 4
_SCALING_SECONDS = 900
_JOINING_SECONDS = 20  # for nodes that may be starting, if no autoscaler reports its limits
_SILENT_SECONDS = 3  # before a wait is logged


class Placement(NamedTuple):
    """Where one rank runs."""

    node: str
    actor_options: dict[str, Any]


def wants_gpus(options: EngineOptions) -> bool:
    if options.device != "auto":
        return options.device != "cpu"
    if ray.cluster_resources().get("GPU"):
        return True
    limits = scaling_limits()
    return limits is not None and limits.capacity("GPU") > 0


class Reservation:
    """An engine's placement group, which has a GPU or enough memory for each rank."""

    def __init__(self, nodes: NodeClient, options: EngineOptions, weight_bytes: int) -> None:
        self._nodes = nodes
        self._timeout = options.placement_timeout
        self._size = options.tensor_parallel_size
        self._on_gpus = wants_gpus(options)
        # Ranks reserve no CPUs, or Ray Data could have none left to read and write, and hang.
        self._resource = "GPU" if self._on_gpus else "memory"
        self._per_rank = 1 if self._on_gpus else weight_bytes // self._size + _RANK_OVERHEAD_BYTES
        # A group with GPUs that this process runs in, such as a Serve replica's, is reused.
        current = ray.util.get_current_placement_group() if self._on_gpus else None
        self._given_bundles = _gpu_bundles(current, self._size) if current else []
        self._group = current if self._given_bundles else None

    def placements(self) -> list[Placement]:
        """Waits for the devices. After a node is lost, Ray moves its bundles to another node."""
        if self._group is None or (
            not self._given_bundles and _group_table(self._group)["state"] == "REMOVED"
        ):
            self._group = self._nodes.reserve(
                [{self._resource: float(self._per_rank)}] * self._size
            )
        node_of = self._wait_until_created(self._group)["bundles_to_node_id"]
        # Ranks on one node are consecutive. Rank 0 samples, so the engine's node comes first.
        bundles = sorted(
            self._given_bundles or range(self._size),
            key=lambda bundle: (node_of[bundle] != self._nodes.local_node, node_of[bundle]),
        )
        return [Placement(node_of[n], self._actor_options(self._group, n)) for n in bundles]

    def _actor_options(self, group: PlacementGroup, bundle: int) -> dict[str, Any]:
        return {
            "scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle),
            "num_gpus" if self._on_gpus else "memory": self._per_rank,
        }

    def _wait_until_created(self, group: PlacementGroup) -> dict[str, Any]:
        start = time.monotonic()
        has_warned = False
        limits = None
        while (table := _group_table(group))["state"] != "CREATED":
            if table["state"] == "REMOVED":
                raise ModelError("The engine's placement group was removed: start it again.")
            waited = time.monotonic() - start
            if waited > _SILENT_SECONDS:
                if not has_warned:
                    limits = scaling_limits()
                reason, default_timeout = self._explain_wait(limits)
                if waited > (default_timeout if self._timeout is None else self._timeout):
                    use_cpu = ", use device='cpu'" if self._on_gpus else ""
                    raise ModelError(
                        f"{reason} Lower tensor_parallel_size{use_cpu}, add or free nodes, or "
                        "raise placement_timeout."
                    )
                if not has_warned:
                    logger.warning("%s Waiting for them.", reason)
                    has_warned = True
            self._nodes.sleep(0.05 if waited < _SILENT_SECONDS else 0.5)
        return table

    def _explain_wait(self, limits: ScalingLimits | None) -> tuple[str, float]:
        """Returns why the group is pending, and for how many seconds it is worth waiting."""
        capacity = sum(map(self._ranks_that_fit, live_nodes().values()))
        if self._on_gpus:
            need = (
                f"tensor_parallel_size={self._size} needs {self._size} GPUs, and the cluster has "
                f"{capacity}"
            )
        else:
            need = (
                f"tensor_parallel_size={self._size} needs {self._size} times "
                f"{self._per_rank / GIB:.1f} GiB of memory, and the cluster's nodes have room for "
                f"{capacity}"
            )
        if capacity >= self._size:
            # A waiting replica does no harm, while a failing one may end a whole job.
            return f"{need}, but others use them.", math.inf if in_worker() else _SCALING_SECONDS
        if limits is None:
            return f"{need}.", _JOINING_SECONDS
        max_ranks = limits.capacity(self._resource, self._per_rank)
        if max_ranks >= self._size or not self._on_gpus:  # node groups seldom declare their memory
            return f"{need} so far, while it scales up.", _SCALING_SECONDS
        return f"{need} and can scale to {max(max_ranks, capacity)}.", 0

    def _ranks_that_fit(self, resources: Mapping[str, float]) -> int:
        return int(resources.get(self._resource, 0) // self._per_rank)


def _gpu_bundles(group: PlacementGroup, size: int) -> list[int]:
    """A bundle index for each of `size` ranks, or an empty list if the group has no GPUs."""
    bundles = [
        index
        for index, spec in enumerate(group.bundle_specs)
        for _ in range(int(spec.get("GPU", 0)))
    ]
    if 0 < len(bundles) < size:
        raise ModelError(
            f"tensor_parallel_size={size} needs as many GPUs, but this actor's placement group has "
            f"{len(bundles)}: use placement_group_bundles=[{{'CPU': 1}}] + [{{'GPU': 1}}] * {size}."
        )
    return bundles[:size]


def _group_table(group: PlacementGroup) -> dict[str, Any]:
    return dict(ray.util.placement_group_table(group) or {"state": "PENDING"})
