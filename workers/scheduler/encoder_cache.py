"""Tracks which items are encoded. The model runner keeps their rows, in slots assigned here."""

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
    """Idle items are dropped, oldest first, while the total is over `capacity` bytes.

    Pinned items, which a running prefill needs, are never dropped. So a capacity of 0 turns the
    cache off, and no capacity can stall a request.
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

    def pin(self, key: bytes, size: int) -> EncoderCacheEntry:
        if key not in self._entries:
            self._entries[key] = EncoderCacheEntry(key, next(self._slots), size)
            self.used += size
        entry = self._entries[key]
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

    def evict(self, all_idle: bool = False) -> list[int]:
        """Drops idle items down to the capacity. Returns the slots that the runner must free."""
        while self._idle and (all_idle or self.used > self.capacity):
            self._drop(next(iter(self._idle.values())))
        return self._evicted.copy()

    def confirm_evicted(self, count: int) -> None:
        """`evict` repeats slots until a step with them has been launched."""
        del self._evicted[:count]

    def _drop(self, entry: EncoderCacheEntry) -> None:
        del self._entries[entry.key]
        self._idle.pop(entry.key, None)
        self.used -= entry.size
        self._evicted.append(entry.slot)
