"""The limit on nesting in a request's JSON, which chat templates and grammars recurse over."""

from typing import Any

MAX_JSON_DEPTH = 64


def is_too_deep(value: dict[str, Any] | list[Any]) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        groups = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in groups for child in group if isinstance(child, dict | list)]
    return bool(level)
