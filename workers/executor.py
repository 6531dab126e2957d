"""The executor interface: a step's inputs, its output and its errors. All are plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from foveate.models.lora import NO_LORA, Adapter
from foveate.processors.layout import SEPARATOR, Pixels, Positions
from foveate.workers.sampling.metadata import SamplerOutput, SamplingMetadata, TokenLogprob


class ImageRows(NamedTuple):
    """The chunk's token `offsets[i]` takes embedding `rows[i]` of the item in slot `slots[i]`."""

    offsets: NDArray[np.int64]
    slots: NDArray[np.int64]  # or a `separator_slot`
    rows: NDArray[np.int64]


def separator_slot(lora_slot: int) -> int:
    """Where the runner keeps the separators' rows for an adapter. SEPARATOR without one."""
    return SEPARATOR + NO_LORA - lora_slot


class StateSlots(NamedTuple):
    """Where a chunk's recurrent layers find their state, and leave it."""

    read: int  # a slot, NO_SLOT or PREVIOUS_TOKEN
    writes: dict[int, int]  # by a token's offset in the chunk, the slot for the state after it


@dataclass(slots=True)  # quicker to make than a NamedTuple, and every step makes one per sequence
class Chunk:
    """Consecutive tokens of one sequence.

    With async scheduling the last token may be a placeholder. The id -1 - n stands for the token
    that the previous step sampled in row n, which the host has not seen yet.
    """

    token_ids: list[int]
    start: int
    long_rope: bool = False
    position_offset: int = 0  # a token's rope position minus its index, unless `positions` is given
    image_rows: ImageRows | None = None
    positions: Positions | None = None
    key_ends: NDArray[np.int64] | None = None  # as in `PagedBatch`. None for causal attention.
    num_drafts: int = 0  # how many of the last tokens are guesses, which the step verifies
    states: StateSlots | None = None  # without it, recurrent layers start empty and keep nothing
    seq_index: int = 0  # under which ranks keep the sequence's block tables; 0 is for padding
    lora_slot: int = NO_LORA

    def __reduce__(self) -> tuple[type["Chunk"], tuple[Any, ...]]:
        return Chunk, _chunk_fields(self)  # several times quicker than the default for slots


_chunk_fields = attrgetter(*(own.name for own in fields(Chunk)))


class BlockUpdate(NamedTuple):
    """A sequence's block table in one KV cache group has these blocks from entry `first` on."""

    seq_index: int
    group: int
    first: int
    blocks: Sequence[int]


class PromptTargets(NamedTuple):
    """The prompt tokens that follow a chunk's first tokens, whose logprobs are wanted."""

    chunk: int  # its index in the step
    first: int  # the first target's index in the prompt
    token_ids: list[int]
    num_logprobs: int


@dataclass(slots=True)
class Step:
    chunks: list[Chunk]
    # Indices of the chunks that end at their sequence's last token. Each is a row of the logits.
    # A chunk with drafts is listed once more for each, and its rows are those of its last tokens.
    sampled_chunks: list[int] = field(default_factory=list)
    # None if it needs tokens that the host has not seen. It then follows, in `Executor.sample`.
    sampling: SamplingMetadata | None = field(default_factory=SamplingMetadata)
    encode: dict[int, Pixels] = field(default_factory=dict)  # items, by encoder cache slot
    item_rows: dict[int, int] = field(default_factory=dict)  # embeddings per item, for all ranks
    evict: list[int] = field(default_factory=list)  # encoder cache slots to free
    block_updates: list[BlockUpdate] = field(default_factory=list)
    load_adapters: dict[int, Adapter] = field(default_factory=dict)  # by LoRA slot
    item_lora_slots: dict[int, int] = field(default_factory=dict)  # of items with an adapter
    prompt_targets: list[PromptTargets] = field(default_factory=list)

    def for_rank(self, rank: int, size: int) -> Self:
        """The step with only the pixels that this rank encodes. The ranks get similar loads."""
        if not self.encode:
            return self
        loads = [0] * size
        own = {}
        for slot in sorted(self.encode, key=self.item_rows.__getitem__, reverse=True):
            owner = loads.index(min(loads))
            loads[owner] += self.item_rows[slot]
            if owner == rank:
                own[slot] = self.encode[slot]
        return replace(self, encode=own)


class StepOutput(NamedTuple):
    samples: SamplerOutput  # empty on ranks other than 0
    encoder_seconds: float = 0.0  # spent in the vision tower
    prompt_logprobs: Sequence[list[TokenLogprob]] = ()  # for each token of `prompt_targets`


class OutOfMemory(RuntimeError):
    """The step was too large. A smaller one may fit."""

    def __init__(self, message: str, in_tower: bool = False) -> None:
        super().__init__(message)
        self.in_tower = in_tower


class RanksLost(RuntimeError):
    """The step failed and all caches are lost. The executor restarts its ranks for the next step.

    If a rank ran out of memory, `__cause__` is that `OutOfMemory`.
    """


class EngineStopped(RuntimeError):
    """The engine can answer no more requests. No request is at fault."""


class Executor(Protocol):
    """Runs the model: a model runner in this process, or several ranks on Ray."""

    def launch(self, step: Any) -> None:
        """Starts a `Step`, or the transformers backend's `GenerateStep`.

        A GPU only queues the work, and a CPU finishes it here. If this raises, there is nothing to
        collect, and the step's chunks may be launched again.
        """

    def sample(self, metadata: SamplingMetadata) -> None:
        """Finishes the launch of the latest step, whose `sampling` was None. It fails alike.

        The step before that one is collected in between, while the device runs the model.
        """
        raise RuntimeError("this executor cannot run with async scheduling")

    def collect(self) -> StepOutput:
        """Waits for the oldest step that was launched and not yet collected."""

    def interrupt(self) -> None:
        """Ends any wait that is longer than a step. Called from any thread, before `close`."""
        return  # a runner in this process has no such wait

    def close(self) -> None: ...
