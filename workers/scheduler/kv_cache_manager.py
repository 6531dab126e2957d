"""Gives sequences their KV blocks: prefix hits, new blocks, and none behind a sliding window."""

from array import array
from collections.abc import Container, Iterator
from typing import NamedTuple

from foveate.workers.scheduler.block_pool import BlockPool
from foveate.workers.scheduler.sequence import Sequence
from foveate.workers.scheduler.state_manager import StateManager

_UNUSED = 0  # the table's entry for a block behind the window, which attention never reads


class Prefix(NamedTuple):
    """The cached start of a sequence."""

    length: int  # in tokens
    tables: "list[array[int]]"  # one for each group
    seen_length: int  # tokens that full attention has cached, which may be more


class _Group(NamedTuple):
    """Layers that share a block table."""

    window: int | None
    block_size: int
    tag: bytes  # sets the group's blocks apart in the prefix cache

    def first_needed(self, start: int) -> int:
        """The first block that the token at `start` attends to."""
        return max(0, start - self.window + 1) // self.block_size if self.window else 0


class KVCacheManager:
    """A sequence has a block table for each KV cache group. All groups draw on one pool.

    Without a window, a table holds blocks for all the tokens. With one, it holds those of the
    window and of the next chunk, which has at most `max_chunk` tokens or one bidirectional span.
    """

    def __init__(
        self,
        blocks: int,
        block_size: int,
        windows: tuple[int | None, ...],
        max_chunk: int,
        states: StateManager | None = None,
    ) -> None:
        """The pool has `blocks` blocks for each group, and a group for each of `windows`."""
        self.pool = BlockPool(blocks * len(windows))
        self.states = states
        self._size = block_size
        self._groups = [_Group(window, block_size, bytes([n])) for n, window in enumerate(windows)]
        self._max_chunk = max_chunk

    def no_prefix(self) -> Prefix:
        return Prefix(0, [array("i") for _ in self._groups], 0)

    def find_prefix(self, sequence: Sequence, pending_hashes: Container[bytes]) -> Prefix | None:
        """The longest prefix that every group has cached. None if more of it is being computed."""
        tables = self.no_prefix().tables
        last_misses = [-1] * len(tables)
        length = 0
        seen = 0
        # The last token is always computed, for its logits.
        for index in range((len(sequence.token_ids) - 1) // self._size):
            block_hash = sequence.block_hash(index, self._size)
            end = (index + 1) * self._size
            is_hit = self.states is None or self.states.has_snapshot(block_hash)
            has_ended = False
            for number, group in enumerate(self._groups):
                block = self.pool.find(block_hash + group.tag)
                tables[number].append(_UNUSED if block is None else block)
                if block is None:
                    if block_hash in pending_hashes:
                        return None
                    has_ended |= group.window is None
                    last_misses[number] = index
                is_hit &= last_misses[number] < group.first_needed(end)
            if has_ended:
                break
            seen = end
            length = end if is_hit else length
        is_short = self.states is not None and seen > length
        if is_short and sequence.block_hash(seen // self._size - 1, self._size) in pending_hashes:
            return None  # the sequence that computes it may leave a snapshot there
        return Prefix(length, [table[: length // self._size] for table in tables], seen)

    def admit(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Starts a sequence after a prefix, and allocates for it. False if there is no room."""
        start = prefix.length
        firsts = [group.first_needed(start) for group in self._groups]
        shared = [
            block
            for table, first in zip(prefix.tables, firsts, strict=True)
            for block in table[first:]
        ]
        held = sum(self._end_needed(sequence, group, start) for group in self._groups) - sum(firsts)
        if held - sum(map(self.pool.is_in_use, shared)) > self.pool.num_free:
            return False
        if self.states and not self.states.admit(sequence, start, prefix.seen_length):
            return False
        for block in shared:
            self.pool.share(block)
        sequence.block_tables = prefix.tables
        sequence.first_blocks = firsts
        sequence.num_computed = start
        return self.allocate(sequence)

    def allocate(self, sequence: Sequence) -> bool:
        """Makes room for the sequence's next chunk. False if the free blocks ran out."""
        start = sequence.num_computed
        firsts = sequence.first_blocks
        for number, group in enumerate(self._groups):
            if (first := group.first_needed(start)) > firsts[number]:
                self.pool.free(sequence.block_tables[number][firsts[number] : first])
                firsts[number] = first
        return all(
            self._extend(table, self._end_needed(sequence, group, start))
            for group, table in zip(self._groups, sequence.block_tables, strict=True)
        )

    def allocate_drafts(self, sequence: Sequence, count: int) -> int:
        """Makes room for draft tokens after the last token. Returns for how many there is."""
        self.allocate(sequence)  # a step of several tokens may have left a block behind the window
        tables = sequence.block_tables
        length = len(sequence.token_ids)
        blocks = min(map(len, tables))
        while blocks * self._size < length + count and self.pool.num_free >= len(tables):
            blocks += 1
            for table in tables:
                self._extend(table, blocks)
        count = min(count, blocks * self._size - length)
        return self.states.allocate_drafts(sequence, count) if self.states else count

    def cache(self, sequence: Sequence, start: int, end: int) -> None:
        """Adds the blocks that the tokens [start, end) filled to the prefix cache."""
        for index in range(start // self._size, end // self._size):
            block_hash = sequence.block_hash(index, self._size)
            for group, table in zip(self._groups, sequence.block_tables, strict=True):
                self.pool.cache(table[index], block_hash + group.tag)

    def uncache(self, sequence: Sequence) -> set[int]:
        """Removes the blocks that a sequence computed from the prefix cache, and returns them."""
        own = sequence.num_cached // self._size
        blocks: set[int] = set()
        for group, table, first in self._tables(sequence):
            blocks.update(table[max(own, first) :])
            freed = (sequence.block_hash(i, self._size) + group.tag for i in range(own, first))
            blocks.update(block for block in map(self.pool.find, freed) if block is not None)
        for block in blocks:
            self.pool.uncache(block)
        if self.states:
            self.states.uncache(sequence)
        return blocks

    def holds_any(self, sequence: Sequence, blocks: set[int]) -> bool:
        return not all(blocks.isdisjoint(table[n:]) for _, table, n in self._tables(sequence))

    def free(self, sequence: Sequence) -> None:
        # By position, so that every group loses a prefix's end before any loses its start.
        tables = list(self._tables(sequence))
        end = max(map(len, sequence.block_tables), default=0)
        self.pool.free(
            [
                table[index]
                for index in range(min(sequence.first_blocks, default=0), end)
                for _, table, first in tables
                if first <= index < len(table)
            ]
        )
        if self.states:
            self.states.free(sequence)
        sequence.block_tables = []
        sequence.first_blocks = []
        sequence.num_computed = 0

    def _tables(self, sequence: Sequence) -> "Iterator[tuple[_Group, array[int], int]]":
        """Each group with its table and first block. Empty unless the sequence is running."""
        return zip(self._groups, sequence.block_tables, sequence.first_blocks, strict=False)

    def _extend(self, table: "array[int]", length: int) -> bool:
        for _ in range(len(table), length):
            if not self.pool.num_free:
                return False
            table.append(self.pool.allocate())
        return True

    def _end_needed(self, sequence: Sequence, group: _Group, start: int) -> int:
        end = len(sequence.token_ids)
        if group.window and end > start + self._max_chunk:
            span = sequence.span_across(start + 1)
            end = max(start + self._max_chunk, span.end if span else 0)
        return -(-end // self._size)
