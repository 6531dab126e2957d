"""KV block allocator, with reference counts and prefix hashes."""

from collections import OrderedDict
from collections.abc import Reversible


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._ref_counts: dict[int, int] = {}  # of the blocks in use
        self._free_uncached: list[int] = []
        self._free_cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._first_unwritten = 0  # blocks from this one on have never been written
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.size - len(self._ref_counts)

    def find(self, block_hash: bytes) -> int | None:
        return self._block_by_hash.get(block_hash)

    def is_in_use(self, block: int) -> bool:
        return block in self._ref_counts

    def share(self, block: int) -> None:
        """Adds a reference to a block that `find` returned."""
        self._free_cached.pop(block, None)
        self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def allocate(self) -> int:
        """Prefers memory that is already paged in, and evicts a cached block as a last resort."""
        if self._free_uncached:
            block = self._free_uncached.pop()
        elif self._first_unwritten < self.size:
            block = self._first_unwritten
            self._first_unwritten += 1
        else:
            block, _ = self._free_cached.popitem(last=False)
            self.uncache(block)
        self._ref_counts[block] = 1
        return block

    def cache(self, block: int, block_hash: bytes) -> None:
        """Adds a full block to the prefix cache, unless another block has the same hash."""
        if self._block_by_hash.setdefault(block_hash, block) == block:
            self._hash_by_block[block] = block_hash

    def uncache(self, block: int) -> None:
        """Removes a block from the prefix cache."""
        if (block_hash := self._hash_by_block.pop(block, None)) is not None:
            del self._block_by_hash[block_hash]
        if block in self._free_cached:
            del self._free_cached[block]
            self._free_uncached.append(block)

    def free(self, blocks: Reversible[int]) -> None:
        # In reverse, so that a prefix's end is evicted before its start, which it needs.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            del self._ref_counts[block]
            if block in self._hash_by_block:
                self._free_cached[block] = None
            else:
                self._free_uncached.append(block)
