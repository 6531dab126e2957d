"""How far Ray's autoscaler can grow the cluster.

Open-source Ray does not publish this, so it is read where the autoscaler reads it, on the head.
"""

import logging
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import ray
import yaml
from ray.util.client import ray as ray_client

from foveate.cluster import ray_compat
from foveate.cluster.ray_utils import error_message, pinned_to

logger = logging.getLogger(__name__)

_READ_SECONDS = 120

_warn_once = cache(logger.warning)


class NodeType(NamedTuple):
    resources: Mapping[str, float]
    max_nodes: int


@dataclass(frozen=True, slots=True)
class ScalingLimits:
    head: Mapping[str, float]
    worker_types: list[NodeType]
    max_workers: int  # of all types together

    def capacity(self, resource: str, amount: float = 1) -> int:
        """How many reservations of this amount fit on the largest possible cluster."""
        total = _times_it_fits(self.head, resource, amount)
        nodes_left = self.max_workers
        for kind in sorted(self.worker_types, key=lambda kind: -kind.resources.get(resource, 0)):
            nodes = min(kind.max_nodes, nodes_left)
            total += nodes * _times_it_fits(kind.resources, resource, amount)
            nodes_left -= nodes
        return total


def _times_it_fits(resources: Mapping[str, float], resource: str, amount: float) -> int:
    return math.floor(resources.get(resource, 0) / amount)


def scaling_limits() -> ScalingLimits | None:
    """Returns None without an autoscaler, and after a warning if its config cannot be read."""
    heads = [n for n in ray.nodes() if n["Alive"] and ray_compat.HEAD_RESOURCE in n["Resources"]]
    if not heads:
        return None
    try:
        config = ray_compat.published_autoscaling_config() or _read_on_head(heads[0]["NodeID"])
        return _parse(config, heads[0]["Resources"]) if config else None
    except Exception as error:  # from a file, the Kubernetes API or a task: none should end a job
        _warn_once(
            f"Cannot read the autoscaler's limits ({error_message(error)}), so only the present "
            "nodes count. On a cluster that scales, set device and placement_timeout."
        )
        return None


def _read_on_head(head: str) -> Any:
    context = ray.get_runtime_context()
    if not ray_client.is_connected() and context.get_node_id() == head:
        return _read_config()
    task = ray.remote(_read_config).options(num_cpus=0, **pinned_to(head))
    return ray.get(task.remote(), timeout=_READ_SECONDS)


def _read_config() -> Any:
    """The head's monitor process is the autoscaler. Only KubeRay runs that in another container."""
    session = ray.get_runtime_context().get_session_name()
    for process in psutil.process_iter():
        try:
            command = process.cmdline()
        except psutil.Error:  # it has ended, or is another user's
            continue
        if ray_compat.is_monitor_command(command, session):
            if (path := ray_compat.autoscaling_config_path(command)) is None:
                return None
            if not path.is_absolute():
                path = Path(process.cwd()) / path
            return yaml.safe_load(path.read_bytes())
    return ray_compat.kuberay_autoscaling_config()


def _parse(config: Mapping[str, Any], head: Mapping[str, float]) -> ScalingLimits | None:
    """Takes Ray's cluster config. The autoscaler adds no node for resources that it omits."""
    max_workers = config.get("max_workers", sys.maxsize)
    worker_types = []
    for name, declared in config["available_node_types"].items():
        default = 0 if name == config.get("head_node_type") else max_workers
        max_nodes = min(declared.get("max_workers", default), max_workers)
        if max_nodes and declared.get("resources"):
            worker_types.append(NodeType(declared["resources"], max_nodes))
    return ScalingLimits(head, worker_types, max_workers) if worker_types else None
