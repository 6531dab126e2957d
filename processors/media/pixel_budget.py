"""Limits the memory that images use while they are decoded and resized, and in the cache."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from foveate.processors.cost import check_aborted
from foveate.processors.media.cache import MediaCache
from foveate.processors.media.heap import HeapTrimmer

# Beside the main pool, there is one for each of these fractions of it. Larger images cannot use
# them, so a screenshot never waits for a photo, nor a photo for a huge scan.
_RESERVES = (64, 8)
_CACHE_DIVISOR = 16
_ABORT_POLL_SECONDS = 0.1


def total_bytes(memory_bytes: int) -> int:
    """The most that a budget hands out: its main pool, the reserves and the cache."""
    return memory_bytes + sum(memory_bytes // divisor for divisor in (*_RESERVES, _CACHE_DIVISOR))


@dataclass(slots=True)
class _Pool:
    capacity: int
    held: int = 0
    waiters: deque[object] = field(default_factory=deque)  # in order, so that none starves


class PixelBudget:
    """Thread-safe. A holder of more than `memory_bytes` has the main pool to itself."""

    def __init__(self, memory_bytes: int) -> None:
        self.cache = MediaCache(memory_bytes // _CACHE_DIVISOR)
        self._pools = [_Pool(memory_bytes // divisor) for divisor in (*_RESERVES, 1)]
        self._changed = threading.Condition()
        self._heap = HeapTrimmer(memory_bytes)

    @contextlib.contextmanager
    def hold(self, size: int) -> Iterator[None]:
        """Waits for `size` bytes. An abort of the thread's request ends the wait."""
        size = min(size, self._pools[-1].capacity)
        pool = self._acquire(size)
        try:
            self._heap.record(size)
            yield
        finally:
            self._heap.record(size)
            with self._changed:
                pool.held -= size
                self._changed.notify_all()

    def _acquire(self, size: int) -> _Pool:
        """Queues at the smallest pool that fits, and takes a larger one if nobody waits for it."""
        pools = [pool for pool in self._pools if size <= pool.capacity]
        ticket = object()
        with self._changed:
            pools[0].waiters.append(ticket)
            try:
                while True:
                    check_aborted()
                    for pool in pools:
                        is_next = not pool.waiters or pool.waiters[0] is ticket
                        if is_next and pool.held + size <= pool.capacity:
                            pool.held += size
                            return pool
                    self._changed.wait(_ABORT_POLL_SECONDS)
            finally:
                pools[0].waiters.remove(ticket)
                self._changed.notify_all()
