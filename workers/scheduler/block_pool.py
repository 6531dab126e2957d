"""The books of the KV cache: who holds which block, and which prefix a free block still stores."""

from collections import OrderedDict
from collections.abc import Reversible


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._blank: list[int] = []  # used before, and storing nothing of value
        self._untouched = 0  # blocks from this one on have never been written
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached but unheld, oldest first
        self._block_of: dict[bytes, int] = {}
        self._prefix_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._holders)

    def find(self, prefix: bytes) -> int | None:
        return self._block_of.get(prefix)

    def is_held(self, block: int) -> bool:
        return block in self._holders

    def share(self, block: int) -> None:
        """Takes one more hold on a block that `find` gave."""
        self._idle.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1

    def allocate(self) -> int:
        """Prefers memory that is already touched, and evicts a prefix only as a last resort."""
        if self._blank:
            block = self._blank.pop()
        elif self._untouched < self.size:
            block = self._untouched
            self._untouched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._prefix_of.pop(block)]
        self._holders[block] = 1
        return block

    def publish(self, block: int, prefix: bytes) -> None:
        """Offers a full block to later requests, unless another already stores that prefix."""
        if self._block_of.setdefault(prefix, block) == block:
            self._prefix_of[block] = prefix

    def withdraw(self, block: int) -> None:
        """Takes back the offer of a block that is held."""
        if (prefix := self._prefix_of.pop(block, None)) is not None:
            del self._block_of[prefix]

    def release(self, blocks: Reversible[int]) -> None:
        # Last first: a prefix's end is of no use without its start, so it must be evicted sooner.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._prefix_of:
                self._idle[block] = None
            else:
                self._blank.append(block)
