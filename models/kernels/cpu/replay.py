"""The CPU's counterpart of a CUDA graph: a step's kernel calls, kept to be made again in one go.

That spares the Python between them, and the wait for the GIL after each.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from foveate.models.kernels.cpu.memory import Pool

Work = Callable[..., Tensor]


@dataclass(frozen=True, slots=True)
class Tape:
    calls: list[tuple[float, ...]] = field(default_factory=list)
    pool: Pool = field(default_factory=Pool)  # the memory that they write to
    indices: list[object] = field(default_factory=list)  # which only they still read


class Replayer:
    """Records work once its inputs have had the same shapes twice running."""

    def __init__(
        self, record: Callable[[Tape, Callable[[], Tensor]], Tensor], run: Callable[[Tape], None]
    ) -> None:
        self._record, self._run = record, run
        self._shapes: list[torch.Size] = []
        self._owner: object = None
        self._recording: tuple[Tape, list[Tensor], Tensor] | None = None

    def __call__(self, work: Work, inputs: Sequence[Tensor], owner: object = None) -> Tensor:
        """`work` may call only kernels, since nothing else would be repeated.

        Any other tensors that it uses are those of the model, or of `owner`. The result lasts
        until the next call.
        """
        shapes = [tensor.shape for tensor in inputs]
        if shapes != self._shapes or owner is not self._owner:
            self._shapes, self._owner, self._recording = shapes, owner, None
            return work(*inputs)
        if self._recording is None:
            tape, kept = Tape(), [t.clone(memory_format=torch.contiguous_format) for t in inputs]
            result = self._record(tape, lambda: work(*kept))
            self._recording = tape, kept, result
        else:
            tape, kept, result = self._recording
            for own, tensor in zip(kept, inputs, strict=True):
                own.copy_(tensor)
            self._run(tape)
        return result
