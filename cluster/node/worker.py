"""The actor that a node driver spawns. It sets its variables before it imports anything heavy."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray

from foveate.cluster.node.call_result import CallResult
from foveate.cluster.node.env_vars import only_forwarded


class Worker:
    """Wraps an object that `init_worker` creates, and returns each call's `CallResult`."""

    def __init__(self, forwarded_env: Mapping[str, str]) -> None:
        for name in only_forwarded(os.environ):
            del os.environ[name]
        os.environ.update(forwarded_env)
        self._wrapped: Any = None

    def gpu_ids(self) -> CallResult:
        """The GPUs that Ray assigned, as CUDA_VISIBLE_DEVICES names them."""
        return CallResult.capture(lambda: list(map(str, ray.get_gpu_ids())))

    def show_gpus(self, gpu_ids: Sequence[str]) -> CallResult:
        """Call before `init_worker`, since CUDA reads the variable only once."""
        return CallResult.capture(os.environ.update, {"CUDA_VISIBLE_DEVICES": ",".join(gpu_ids)})

    def init_worker(self, worker_class: Callable[..., object], *arguments: Any) -> CallResult:
        return CallResult.capture(lambda: setattr(self, "_wrapped", worker_class(*arguments)))

    def execute_method(self, method: str, *arguments: Any) -> CallResult:
        return CallResult.capture(getattr(self._wrapped, method), *arguments)
