"""Gives sequences their slots of recurrent state, and keeps snapshots for the prefix cache.

A step never updates a state in place. It reads one slot and writes others, and the sequence moves
on only when the step is committed. So a failed step changes nothing, a rejected draft needs no
rollback, and a snapshot needs no copy.
"""

from dataclasses import dataclass

from foveate.models.kernels.delta_slots import NO_SLOT
from foveate.workers.executor import StateSlots
from foveate.workers.scheduler.block_pool import BlockPool
from foveate.workers.scheduler.sequence import Sequence


@dataclass(slots=True)
class _SequenceSlots:
    own: tuple[int, int]  # the steps write to these in turn, so decoding never runs out of slots
    current: int  # has the state after the computed tokens. It may be a snapshot or a draft's.
    snapshot_at: set[int]  # lengths at which another prompt is likely to branch off
    latest_snapshot: bytes | None = None  # of generated tokens


class StateManager:
    """A snapshot is the state at the end of a full block, under that block's hash.

    A state is as large as the keys and values of a thousand tokens or more, so few are kept.
    """

    def __init__(self, slots: int, block_size: int, prefix_caching: bool) -> None:
        self.pool = BlockPool(slots)
        self._size = block_size
        self._prefix_caching = prefix_caching
        self._held: dict[Sequence, _SequenceSlots] = {}
        # Of the latest step: the slot for the state after each of these numbers of tokens.
        self._writes: dict[Sequence, dict[int, int]] = {}

    def has_snapshot(self, block_hash: bytes) -> bool:
        return self.pool.find(block_hash) is not None

    def admit(self, sequence: Sequence, start: int, seen_length: int) -> bool:
        """Starts from the snapshot at `start`. Earlier prompts shared `seen_length` tokens."""
        snapshot = self.pool.find(self._hash(sequence, start)) if start else None
        if self.pool.num_free < 2 + (snapshot is not None and not self.pool.is_in_use(snapshot)):
            return False
        if snapshot is not None:
            self.pool.share(snapshot)
        # The same prompt again or its next turn, and another question about the same images.
        branches = [seen_length, sequence.prompt_length - 1]
        branches += (sequence.prompt.image_indices[-1:] + 1).tolist()
        self._held[sequence] = _SequenceSlots(
            own=(self.pool.allocate(), self.pool.allocate()),
            current=NO_SLOT if snapshot is None else snapshot,
            snapshot_at={length - length % self._size for length in branches},
        )
        return True

    def start_step(self) -> None:
        """Frees what the previous step left: slots of rejected drafts, or all if it failed."""
        for sequence, writes in self._writes.items():
            self._release(self._held[sequence], list(writes.values()))
        self._writes.clear()

    def allocate_drafts(self, sequence: Sequence, count: int) -> int:
        """Takes a slot for the state after each draft token. Returns for how many there is one."""
        count = min(count, self.pool.num_free)
        first = len(sequence.token_ids) + 1
        self._writes[sequence] = {first + n: self.pool.allocate() for n in range(count)}
        return count

    def plan(self, sequence: Sequence, end: int, num_drafts: int) -> StateSlots:
        """The slots of a chunk that computes the tokens up to `end`, and then drafts."""
        held = self._held[sequence]
        start = sequence.num_computed
        writes = self._writes.setdefault(sequence, {})
        if self._prefix_caching:
            for length in self._snapshot_lengths(sequence, end):
                if self.pool.num_free:
                    writes[length] = self.pool.allocate()
        writes.setdefault(end, held.own[held.current == held.own[0]])
        last = end + num_drafts
        return StateSlots(
            held.current, {n - start - 1: slot for n, slot in writes.items() if n <= last}
        )

    def advance(self, sequence: Sequence) -> None:
        """Moves to the state after `num_computed` tokens, which the latest step wrote."""
        held = self._held[sequence]
        writes = self._writes[sequence]
        for length in sorted(n for n in writes if n <= sequence.num_computed):
            self._release(held, [held.current])
            held.current = writes.pop(length)
            if self._prefix_caching and not length % self._size and held.current not in held.own:
                self._keep_snapshot(sequence, length)

    def uncache(self, sequence: Sequence) -> None:
        """Drops the snapshots that a sequence may have written."""
        first = (sequence.num_cached // self._size + 1) * self._size
        for length in range(first, sequence.num_computed + 1, self._size):
            self._drop_snapshot(self._hash(sequence, length))

    def free(self, sequence: Sequence) -> None:
        if held := self._held.pop(sequence, None):
            self._release(held, [held.current, *self._writes.pop(sequence, {}).values()])
            self.pool.free(held.own)

    def _snapshot_lengths(self, sequence: Sequence, end: int) -> list[int]:
        start = sequence.num_computed
        lengths = {n for n in self._held[sequence].snapshot_at if start < n <= end}
        if end >= sequence.prompt_length and not end % self._size:
            lengths.add(end)
        return sorted(lengths)

    def _keep_snapshot(self, sequence: Sequence, length: int) -> None:
        held = self._held[sequence]
        block_hash = self._hash(sequence, length)
        if self.has_snapshot(block_hash):
            return
        self.pool.cache(held.current, block_hash)
        if length not in held.snapshot_at:
            # Only the latest serves after a preemption, and the others would evict the prompts'.
            if held.latest_snapshot:
                self._drop_snapshot(held.latest_snapshot)
            held.latest_snapshot = block_hash

    def _drop_snapshot(self, block_hash: bytes) -> None:
        if (slot := self.pool.find(block_hash)) is not None:
            self.pool.uncache(slot)

    def _release(self, held: _SequenceSlots, slots: list[int]) -> None:
        self.pool.free([slot for slot in slots if slot != NO_SLOT and slot not in held.own])

    def _hash(self, sequence: Sequence, length: int) -> bytes:
        return sequence.block_hash(length // self._size - 1, self._size)
