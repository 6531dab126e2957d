"""The environment variables that travel from an engine to its nodes.

They go as arguments, never in a runtime env, which Ray writes to its logs.
"""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

_HUB = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_")
_NETWORK = ("GLOO_", "NCCL_")
_PATH_ENDINGS = ("_CACHE", "_HOME", "_PATH")


def is_setting(name: str) -> bool:
    return name.startswith((*_HUB, *_NETWORK))


@dataclass(frozen=True, slots=True)
class ForwardedEnv:
    inherited: Mapping[str, str] = field(repr=False)  # in the engine's process
    stated: Mapping[str, str] = field(repr=False)  # in its runtime env, and so meant for all nodes

    @classmethod
    def capture(cls, stated: Mapping[str, str]) -> "ForwardedEnv":
        from huggingface_hub import get_token

        inherited = {name: value for name, value in os.environ.items() if is_setting(name)}
        if token := get_token():  # also from the file that `hf auth login` writes
            inherited["HF_TOKEN"] = token
        # As this process has them, with any ${NAME} expanded.
        return cls(inherited, {name: inherited[name] for name in stated if name in inherited})

    def on_node(self, own: Mapping[str, str]) -> dict[str, str]:
        """A node knows its own disks and network best. For the rest, the engine's word counts."""
        has_own_paths = any(name.startswith(_HUB) and _is_path(name) for name in own)
        chosen = dict(own)
        for name, value in self.inherited.items():
            if name.startswith(_NETWORK):
                chosen.setdefault(name, value)
            elif not _is_path(name) or (not has_own_paths and _is_usable(value)):
                chosen[name] = value
        return chosen | dict(self.stated)

    def apply(self) -> None:
        """In an actor, which does not have the environment of the process that asked for it."""
        os.environ |= self.on_node({n: v for n, v in os.environ.items() if is_setting(n)})


def _is_path(name: str) -> bool:
    return name.endswith(_PATH_ENDINGS)


def _is_usable(path: str) -> bool:
    with contextlib.suppress(OSError):
        Path(path).expanduser().parent.mkdir(parents=True, exist_ok=True)
        return Path(path).expanduser().exists() or os.access(Path(path).parent, os.W_OK)
    return False


def with_settings(environment: Mapping[str, str], settings: Mapping[str, str]) -> dict[str, str]:
    others = {name: value for name, value in environment.items() if not is_setting(name)}
    return others | dict(settings)
