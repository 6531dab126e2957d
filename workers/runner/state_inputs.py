"""Builds the recurrent layers' inputs from a step's chunks."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from foveate.models.kernels.delta_slots import NO_SLOT, PREVIOUS_TOKEN
from foveate.workers.executor import Chunk, StateSlots
from foveate.workers.transfers import Arrays


def state_inputs(chunks: Sequence[Chunk], starts: NDArray[np.int64]) -> Arrays:
    """For each token, the slots of the state before it and after it, as in `StateBatch`."""
    reads = np.full(starts[-1], PREVIOUS_TOKEN, np.int64)
    writes = np.full(starts[-1], NO_SLOT, np.int64)
    for chunk, start in zip(chunks, starts.tolist(), strict=False):
        if chunk.states is not None:
            reads[start] = chunk.states.read
            for offset, slot in chunk.states.writes.items():
                writes[start + offset] = slot
        elif chunk.token_ids:
            reads[start] = NO_SLOT
    return {"state_reads": reads, "state_writes": writes}


def token_states(states: StateSlots | None, offset: int) -> StateSlots | None:
    """The slots of one of a chunk's tokens, when each is a row of a decode graph."""
    if states is None:
        return None
    read = PREVIOUS_TOKEN if offset else states.read
    return StateSlots(read, {0: states.writes.get(offset, NO_SLOT)})
