"""Tracks what the ranks keep of each sequence, so that a step carries only the differences."""

import heapq
from collections.abc import Container, Iterable
from collections.abc import Sequence as Blocks
from dataclasses import dataclass, field

from foveate.workers.executor import BlockUpdate, Step
from foveate.workers.sampling.metadata import SamplingMetadata
from foveate.workers.scheduler.interface import SchedulerOutput
from foveate.workers.scheduler.sequence import Sequence


@dataclass(slots=True)
class _SentTable:
    group: int
    table: Blocks[int] = ()
    length: int = 0


@dataclass(slots=True)
class _Sent:
    seq_index: int
    tables: list[_SentTable] = field(default_factory=list)


class RankState:
    """Ranks keep a sequence's block tables and sampling state under its sequence index.

    An index is reused at once. That is safe, since a device runs its steps in order. A block table
    may only grow at its end. For any other change, the scheduler replaces it by a new object.
    """

    def __init__(self) -> None:
        self._sent: dict[Sequence, _Sent] = {}
        self._free: list[int] = []  # a heap, so that the ranks' tables stay small

    def add_block_tables(self, step: Step, sequences: Iterable[Sequence]) -> None:
        """Gives the chunks their sequences' indices, and the step its new blocks."""
        known = self._sent
        for chunk, sequence in zip(step.chunks, sequences, strict=True):
            sent = known.get(sequence) or self._add(sequence)
            chunk.seq_index = sent.seq_index
            for old in sent.tables:
                table = sequence.block_tables[old.group]
                if table is not old.table or len(table) != old.length:
                    first = old.length if table is old.table else 0
                    step.block_updates.append(
                        BlockUpdate(sent.seq_index, old.group, first, table[first:])
                    )
                    old.table = table
                    old.length = len(table)

    def sampling(
        self, scheduled: SchedulerOutput, running: Container[Sequence]
    ) -> SamplingMetadata:
        """The rows of sequences that have stopped since the step was scheduled stay greedy."""
        metadata = SamplingMetadata()
        previous = None
        first_row = 0
        for row, sequence in enumerate(scheduled.sampled):
            state = sequence.sampling
            if state.is_plain or sequence not in running:
                continue
            token_ids = sequence.token_ids
            if sequence is previous:
                draft = scheduled.drafts[sequence][: row - first_row]
                state.write_draft_row(metadata, row, token_ids, sequence.prompt_length, draft)
            else:
                sent = self._sent.get(sequence) or self._add(sequence)
                state.write_row(metadata, row, sent.seq_index, token_ids, sequence.prompt_length)
                previous = sequence
                first_row = row
        return metadata

    def forget(self, sequences: Iterable[Sequence]) -> None:
        """For sequences that have ended, or whose state on the ranks is in doubt after an error."""
        for sequence in sequences:
            if sent := self._sent.pop(sequence, None):
                heapq.heappush(self._free, sent.seq_index)
                sequence.sampling.forget_sent()

    def forget_all(self) -> None:
        self.forget(list(self._sent))

    def _add(self, sequence: Sequence) -> _Sent:
        seq_index = heapq.heappop(self._free) if self._free else len(self._sent) + 1  # 0 is padding
        tables = list(map(_SentTable, range(len(sequence.block_tables))))
        self._sent[sequence] = _Sent(seq_index, tables)
        return self._sent[sequence]
