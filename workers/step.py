"""What the engine asks of its executor in one step, and what comes back. All plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from foveate.processors.tiles import Pixels
from foveate.workers.sampling_params import SamplingParams


class ImageRows(NamedTuple):
    """The chunk's token `offsets[i]` takes row `rows[i]` of the tile in slot `slots[i]`."""

    offsets: NDArray[np.int64]
    slots: NDArray[np.int64]  # or SEPARATOR
    rows: NDArray[np.int64]


class Draw(NamedTuple):
    """All that the choice of one token depends on besides the logits, so a rerun repeats it."""

    params: SamplingParams
    seed: int
    generated: int  # tokens of the answer so far
    history: Sequence[int] = ()  # the prompt and those tokens, where a penalty needs them
    banned: Sequence[int] = ()


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    token_ids: list[int]
    start: int
    blocks: list[int]
    image_rows: ImageRows | None = None
    long_rope: bool = False
    draw: Draw | None = None  # set where the chunk ends at the sequence's last token


@dataclass(frozen=True, slots=True)
class Step:
    chunks: list[Chunk]
    encode: dict[int, Pixels] = field(default_factory=dict)  # by the slot that keeps the rows
    evict: list[int] = field(default_factory=list)


class Sampled(NamedTuple):
    token_id: int
    logprobs: list[tuple[int, float, int]] | None = None  # (token, logprob, rank), chosen first


class Executor(Protocol):
    """Runs the model: a local runner, or a group of ranks."""

    def execute(self, step: Step) -> list[Sampled]:
        """One result for each chunk with a draw. Running a chunk twice must do no harm."""

    def close(self) -> None: ...
