"""Returns freed memory to the system, such as that of decoded images.

glibc keeps what a thread frees in that thread's arena. So threads that decode large images in turn
would each keep an image's worth, however few run at once.
"""

import ctypes
import sys
import threading

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_heap() -> None:
    if _malloc_trim is not None:
        _malloc_trim(0)


class HeapTrimmer:
    """Trims only when the arenas could exceed `max_bytes`, because new pages are slow to touch."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._peaks: dict[int, int] = {}  # each thread's largest use since the last trim
        self._lock = threading.Lock()

    def record(self, size: int) -> None:
        """Call before this thread uses `size` bytes, and again when it has freed them."""
        thread = threading.get_ident()
        with self._lock:
            self._peaks[thread] = max(self._peaks.get(thread, 0), size)
            if sum(self._peaks.values()) <= self._max_bytes:
                return
            self._peaks = {thread: size}
        trim_heap()
