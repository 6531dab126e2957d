"""The actor that a node's driver spawns. It takes its settings before it imports anything heavy."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from foveate.cluster.node.call_result import CallResult
from foveate.cluster.node.env_vars import is_setting


class Worker:
    def __init__(self, settings: Mapping[str, str]) -> None:
        for name in list(filter(is_setting, os.environ)):
            del os.environ[name]
        os.environ.update(settings)
        self._role: Any = None

    def init_worker(self, role: Callable[..., object], *arguments: Any) -> CallResult:
        return CallResult.of(lambda: setattr(self, "_role", role(*arguments)))

    def call(self, method: str, *arguments: Any) -> CallResult:
        return CallResult.of(getattr(self._role, method), *arguments)
