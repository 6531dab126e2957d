"""The hub and network variables that an engine forwards to its nodes.

They are sent as arguments and never in a runtime env, which Ray writes to its logs.
"""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

_HUB_PREFIXES = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_")
_NETWORK_PREFIXES = ("GLOO_", "NCCL_")
_FORWARDED_PREFIXES = _HUB_PREFIXES + _NETWORK_PREFIXES
_PATH_SUFFIXES = ("_CACHE", "_HOME", "_PATH")


def only_forwarded(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name.startswith(_FORWARDED_PREFIXES)}


def without_forwarded(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not name.startswith(_FORWARDED_PREFIXES)}


@dataclass(frozen=True, slots=True, repr=False)  # the token stays out of logs
class ForwardedEnv:
    inherited: Mapping[str, str]  # from the engine's process
    explicit: Mapping[str, str]  # from the engine's runtime env, and so meant for every node

    @classmethod
    def capture(cls, runtime_env_vars: Mapping[str, str]) -> "ForwardedEnv":
        """Reads this process's variables."""
        from huggingface_hub import get_token

        inherited = only_forwarded(os.environ)
        if token := get_token():  # also reads the file that `hf auth login` writes
            inherited["HF_TOKEN"] = token
        # The values come from the process, where Ray has expanded any ${NAME}.
        explicit = {name: inherited[name] for name in runtime_env_vars if name in inherited}
        return cls(inherited, explicit)

    def merged_with(self, node_env: Mapping[str, str]) -> dict[str, str]:
        """The node's paths and network variables take precedence. Otherwise the engine's do."""
        node_has_paths = any(
            name.startswith(_HUB_PREFIXES) and name.endswith(_PATH_SUFFIXES) for name in node_env
        )
        merged = dict(node_env)
        for name, value in self.inherited.items():
            if name.startswith(_NETWORK_PREFIXES):
                merged.setdefault(name, value)
            elif not name.endswith(_PATH_SUFFIXES) or (not node_has_paths and _is_usable(value)):
                merged[name] = value
        return merged | dict(self.explicit)

    def apply(self) -> None:
        """Sets the variables in an actor, which does not inherit its creator's environment."""
        os.environ |= self.merged_with(only_forwarded(os.environ))


def _is_usable(path: str) -> bool:
    own = Path(path).expanduser()
    with contextlib.suppress(OSError):
        own.parent.mkdir(parents=True, exist_ok=True)
        return own.exists() or os.access(own.parent, os.W_OK)
    return False
