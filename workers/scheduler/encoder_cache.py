"""The books of the tile cache. The executor keeps the encoded rows, under slots assigned here."""

import itertools
from collections import OrderedDict
from dataclasses import dataclass


@dataclass(slots=True)
class EncoderCacheEntry:
    key: bytes
    slot: int
    size: int
    pins: int = 0
    encoded: bool = False


class EncoderCache:
    """Idle tiles are dropped, oldest first, while the total is over `capacity` bytes.

    Pinned tiles, which a prefill is in the middle of, are never dropped. So a capacity of 0 turns
    the cache off, and no capacity can stall a request.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._entries: dict[bytes, EncoderCacheEntry] = {}
        self._idle: OrderedDict[bytes, EncoderCacheEntry] = OrderedDict()
        self._slots = itertools.count()
        self._evicted: list[int] = []

    def __contains__(self, key: bytes) -> bool:
        return key in self._entries

    @property
    def pinned(self) -> int:
        return len(self._entries) - len(self._idle)

    def pin(self, key: bytes, size: int) -> EncoderCacheEntry:
        entry = self._entries.get(key)
        if entry is None:
            entry = self._entries[key] = EncoderCacheEntry(key, next(self._slots), size)
            self.used += size
        self._idle.pop(key, None)
        entry.pins += 1
        return entry

    def unpin(self, entry: EncoderCacheEntry) -> None:
        entry.pins -= 1
        if entry.pins:
            return
        if entry.encoded:
            self._idle[entry.key] = entry
        else:  # its step failed
            self._drop(entry)

    def evict(self) -> list[int]:
        """Comes within the capacity, and returns every slot given up since the last call."""
        while self.used > self.capacity and self._idle:
            self._drop(self._idle.popitem(last=False)[1])
        slots, self._evicted = self._evicted, []
        return slots

    def drop_idle(self) -> None:
        while self._idle:
            self._drop(self._idle.popitem()[1])

    def _drop(self, entry: EncoderCacheEntry) -> None:
        del self._entries[entry.key]
        self.used -= entry.size
        self._evicted.append(entry.slot)
