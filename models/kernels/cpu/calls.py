"""How the bindings call the extension: where outputs are allocated, and what a replay records."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch
from torch import Tensor

from foveate.models.kernels.cpu.memory import TensorPool
from foveate.models.kernels.cpu.replay import CpuReplayer, Recording
from foveate.models.kernels.reference import Kernels

_MIN_POOLED_ROWS = 128


class ExtensionKernels(Kernels):
    """A binding takes its output from `_empty`, and runs its C++ kernel with `_call`."""

    # Given contiguous tensors, these methods touch values only through `_call`, so the replay check
    # skips their bodies. A kernel that is not listed prevents replay.
    _REPLAYABLE: ClassVar[tuple[str, ...]]

    def __init__(self, run: Callable[[list[tuple[float, ...]]], None]) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self._run = run
        self._pool: TensorPool | None = None
        self._recording: Recording | None = None

    @contextmanager
    def reusing_memory(self) -> Iterator[None]:
        self._pool = TensorPool()
        try:
            yield
        finally:
            self._pool = None

    def replayer(self, function: Callable[..., Tensor], kept_rows: int = 0) -> CpuReplayer:
        return CpuReplayer(function, self._recording_into, self._run, kept_rows)

    @contextmanager
    def _recording_into(self, recording: Recording) -> Iterator[None]:
        """Wraps the kernels only while recording, so that other steps pay nothing for the check."""
        self._recording = recording
        for name in self._REPLAYABLE:
            setattr(self, name, functools.partial(recording.call_kernel, getattr(self, name)))
        try:
            yield
        finally:
            self._recording = None
            for name in self._REPLAYABLE:
                delattr(self, name)

    def _call(self, *call: float) -> None:
        self._run([call])
        if self._recording:
            self._recording.calls.append(call)

    def _empty(self, *shape: int) -> Tensor:
        if self._recording:
            return self._recording.pool.empty(shape)
        if self._pool and shape[0] >= _MIN_POOLED_ROWS:
            return self._pool.empty(shape)
        return torch.empty(shape, dtype=torch.float32, device=self.device)
