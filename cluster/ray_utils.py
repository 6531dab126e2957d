"""Small helpers over Ray's public API."""

from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


def describe_node(node: str) -> str:
    for known in ray.nodes():
        if known["NodeID"] == node:
            return f"node {known['NodeManagerHostname']} ({known['NodeManagerAddress']}, {node})"
    return f"node {node}"


def live_nodes() -> list[str]:
    return [node["NodeID"] for node in ray.nodes() if node["Alive"]]


def pinned_to(node: str) -> dict[str, Any]:
    """Unlike a label selector, this fails if the node is dead."""
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def error_message(error: BaseException) -> str:
    """Ray puts the cause after a page about the actor."""
    return str(error).strip().splitlines()[-1].strip()
