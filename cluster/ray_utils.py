"""Small helpers over Ray's public API."""

from typing import Any

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from foveate.cluster.ray_compat import message_in_traceback
from foveate.models.errors import ModelError


def describe_node(node: str) -> str:
    for info in ray.nodes():
        if info["NodeID"] == node:
            return f"node {info['NodeManagerHostname']} ({info['NodeManagerAddress']}, {node})"
    return f"node {node}"


def live_nodes() -> dict[str, dict[str, float]]:
    """The resources of each live node, by node id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def pinned_to(node: str) -> dict[str, Any]:
    """Options that put an actor on a node. Unlike a label selector, they fail if it is dead."""
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def error_message(error: BaseException) -> str:
    """The cause of a Ray error, without Ray's traceback and details of the actor."""
    if isinstance(error, RayTaskError) and isinstance(error.cause, ModelError):
        return str(error.cause)
    return message_in_traceback(str(error), ModelError)
