"""Names a LoRA adapter, as vLLM does: in a request, or in the engine's options."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from foveate.workers.config.checks import invalid


@dataclass(frozen=True, slots=True)
class LoRARequest:
    """`lora_path` is a PEFT adapter's folder or hub id.

    An adapter is known by its content, so `lora_name` and `lora_int_id` are only labels.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "lora_path", _check_path("lora_path", self.lora_path))


def check_lora_modules(name: str, value: Any) -> dict[str, str]:
    """Takes a dict, or vLLM's list of "name=path" or {"name": ..., "path": ...}."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        entries = value if isinstance(value, list | tuple) else [value]
        pairs = [_name_and_path(name, entry) for entry in entries]
    modules = {}
    for key, path in pairs:
        if not (isinstance(key, str) and key) or key in modules:
            raise invalid(f"Each name in {name}", "a string that is used once", key)
        modules[key] = _check_path(f"{name}[{key!r}]", path)
    return modules


def _name_and_path(name: str, entry: Any) -> tuple[object, object]:
    fields = entry
    if isinstance(entry, str) and entry.startswith("{"):
        try:
            fields = json.loads(entry)
        except ValueError:
            fields = None
    if isinstance(fields, str) and "=" in fields:
        key, _, path = fields.partition("=")
        return key, path
    if isinstance(fields, Mapping) and fields.keys() - {"base_model_name"} == {"name", "path"}:
        return fields["name"], fields["path"]
    raise invalid(f"Each entry of {name}", "NAME=PATH", entry)


def _check_path(name: str, path: object) -> str:
    if not (isinstance(path, str | os.PathLike) and path):
        raise invalid(name, "an adapter's folder or hub id", path)
    return str(path)
