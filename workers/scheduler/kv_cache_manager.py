"""Gives sequences their KV blocks: prefix hits, new blocks, and none behind a sliding window."""

from array import array
from collections.abc import Container

from foveate.workers.scheduler.block_pool import BlockPool
from foveate.workers.scheduler.sequence import Sequence

_UNUSED = 0  # the table's entry for a block behind the window, which attention never reads


class KVCacheManager:
    """All layers share a sequence's block table, so `window` is the widest of theirs.

    Without a window, a sequence holds blocks for all its tokens. With one, it holds those of the
    window and of its next chunk, which has at most `max_chunk` tokens or one bidirectional span.
    """

    def __init__(self, blocks: int, block_size: int, window: int | None, max_chunk: int) -> None:
        self.pool = BlockPool(blocks)
        self._size = block_size
        self._window = window
        self._max_chunk = max_chunk

    def find_prefix(
        self, sequence: Sequence, pending_hashes: Container[bytes]
    ) -> "array[int] | None":
        """The block table of the longest cached prefix. None if more of it is being computed."""
        table = array("i")
        last_miss = -1
        length = 0
        # The last token is always computed, for its logits.
        for index in range((len(sequence.token_ids) - 1) // self._size):
            block_hash = sequence.block_hash(index, self._size)
            block = self.pool.find(block_hash)
            table.append(_UNUSED if block is None else block)
            if block is None:
                if block_hash in pending_hashes:
                    return None
                if self._window is None:
                    break
                last_miss = index
            elif last_miss < self._first_needed((index + 1) * self._size):
                length = index + 1
        return table[:length]

    def admit(self, sequence: Sequence, prefix: "array[int]") -> bool:
        """Starts a sequence after a prefix, and allocates for it. False if there is no room."""
        start = len(prefix) * self._size
        first = self._first_needed(start)
        shared = prefix[first:]
        needed = self._end_needed(sequence, start) - first - sum(map(self.pool.is_in_use, shared))
        if needed > self.pool.num_free:
            return False
        for block in shared:
            self.pool.share(block)
        sequence.block_table = prefix
        sequence.first_block = first
        sequence.num_computed = start
        return self.allocate(sequence)

    def allocate(self, sequence: Sequence) -> bool:
        """Makes room for the sequence's next chunk. False if the free blocks ran out."""
        table = sequence.block_table
        if (first := self._first_needed(sequence.num_computed)) > sequence.first_block:
            self.pool.free(table[sequence.first_block : first])
            sequence.first_block = first
        for _ in range(len(table), self._end_needed(sequence, sequence.num_computed)):
            if not self.pool.num_free:
                return False
            table.append(self.pool.allocate())
        return True

    def allocate_drafts(self, sequence: Sequence, count: int) -> int:
        """Makes room for draft tokens after the last token. Returns for how many there is."""
        self.allocate(sequence)  # a step of several tokens may have left a block behind the window
        table = sequence.block_table
        length = len(sequence.token_ids)
        while len(table) * self._size < length + count and self.pool.num_free:
            table.append(self.pool.allocate())
        return min(count, len(table) * self._size - length)

    def cache(self, sequence: Sequence, start: int, end: int) -> None:
        """Adds the blocks that the tokens [start, end) filled to the prefix cache."""
        for index in range(start // self._size, end // self._size):
            self.pool.cache(sequence.block_table[index], sequence.block_hash(index, self._size))

    def uncache(self, sequence: Sequence) -> set[int]:
        """Removes the blocks that a sequence computed from the prefix cache, and returns them."""
        first = sequence.num_cached // self._size
        blocks = set(sequence.block_table[max(first, sequence.first_block) :])
        freed = (sequence.block_hash(i, self._size) for i in range(first, sequence.first_block))
        blocks.update(block for block in map(self.pool.find, freed) if block is not None)
        for block in blocks:
            self.pool.uncache(block)
        return blocks

    def free(self, sequence: Sequence) -> None:
        self.pool.free(sequence.block_table[sequence.first_block :])
        sequence.block_table = array("i")
        sequence.first_block = 0
        sequence.num_computed = 0

    def _first_needed(self, start: int) -> int:
        """The first block that the token at `start` attends to."""
        return max(0, start - self._window + 1) // self._size if self._window else 0

    def _end_needed(self, sequence: Sequence, start: int) -> int:
        end = len(sequence.token_ids)
        if self._window:
            span = sequence.span_across(start + 1)
            end = min(end, max(start + self._max_chunk, span.end if span else 0))
        return -(-end // self._size)
