"""What the engine asks of its executor in one step, and what comes back. All plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from foveate.processors.layout import Pixels
from foveate.workers.config.sampling_params import SamplingParams

NO_TOKEN = -1  # what `collect` gives a draw for this reason:
NO_FINITE_SCORE = "no token has a finite score; in float16, try dtype='float32'"


class ImageRows(NamedTuple):
    """The chunk's token `offsets[i]` takes row `rows[i]` of the tile in slot `slots[i]`."""

    offsets: NDArray[np.int64]
    slots: NDArray[np.int64]  # or SEPARATOR
    rows: NDArray[np.int64]


class SamplingMetadata(NamedTuple):
    """All that the choice of one token depends on besides the logits, so a rerun repeats it."""

    params: SamplingParams
    seed: int
    generated: int  # tokens of the answer so far
    history: Sequence[int] = ()  # the prompt and those tokens, where a penalty needs them
    banned: Sequence[int] = ()
    allowed: bytes | None = None  # a bit for each token, the lowest first; None allows all
    is_greedy: bool = False  # if True, the rest need not be read: the largest logit wins


def fussy(draws: Sequence[SamplingMetadata]) -> dict[int, SamplingMetadata]:
    """By row, those that want more than the token with the largest logit."""
    return {row: draw for row, draw in enumerate(draws) if not draw.is_greedy}


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence.

    In a launched step the last may be -1 - n, here and in the draw's history. That is the token
    which draw n of the launch before chose.
    """

    token_ids: list[int]
    start: int
    blocks: Sequence[int]
    image_rows: ImageRows | None = None
    long_rope: bool = False
    draw: SamplingMetadata | None = None  # set where the chunk ends at the sequence's last token


@dataclass(frozen=True, slots=True)
class Step:
    chunks: list[Chunk]
    encode: dict[int, Pixels] = field(default_factory=dict)  # by the slot that keeps the rows
    evict: list[int] = field(default_factory=list)
    tile_rows: dict[int, int] = field(default_factory=dict)  # of all tiles, whoever encodes them

    @property
    def draws(self) -> list[SamplingMetadata]:
        return [chunk.draw for chunk in self.chunks if chunk.draw is not None]

    def for_rank(self, rank: int, size: int) -> Self:
        """With only the pixels of the tiles that this rank encodes."""
        if not self.encode:
            return self
        own = list(self.encode)[rank::size]
        return replace(self, encode={slot: self.encode[slot] for slot in own})


class SampledToken(NamedTuple):
    token_id: int
    logprobs: list[tuple[int, float, int]] | None = None  # (token, logprob, rank), chosen first


bare_token = cache(SampledToken)  # looking one up is several times quicker than making it


class OutOfMemory(RuntimeError):
    """The step was too large. A smaller one may fit."""

    def __init__(self, message: str, in_tower: bool = False) -> None:
        super().__init__(message)
        self.in_tower = in_tower


class RanksLost(RuntimeError):
    """The step failed and every cache is gone. The executor is whole again for the next step.

    Where a rank ran out of memory, its cause is that `OutOfMemory`.
    """


class EngineStopped(RuntimeError):
    """No request is at fault, and no more can be answered."""


class Executor(Protocol):
    """Runs the model: a local runner, or a group of ranks."""

    encoder_seconds: float  # that the last step spent in the vision tower

    def execute(self, step: Any) -> list[SampledToken]:
        """One result for each draw in a `Step`, or in the other back end's `GenerateStep`.

        Running a chunk twice must do no harm.
        """

    def interrupt(self) -> None:
        """From any thread, before `close`: ends any wait that is longer than a step."""

    def close(self) -> None: ...


class TwoPhaseExecutor(Executor, Protocol):
    """Can start a step before the one before it has ended."""

    def launch(self, step: Step) -> None:
        """Queues it on the device. If this raises, there is nothing to collect."""

    def collect(self) -> list[SampledToken]:
        """Waits for the oldest launched step."""
