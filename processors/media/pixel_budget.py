"""Limits the memory that decoded images use."""

import contextlib
import threading
from collections.abc import Iterator


class PixelBudget:
    """Limits the decoded pixels that all threads hold at once. A larger image runs alone."""

    def __init__(self, max_pixels: int = 128_000_000) -> None:
        """The default is half a gigabyte, at Pillow's four bytes a pixel."""
        self._max_pixels = max_pixels
        self._held = 0
        self._released = threading.Condition()
        self._queue = threading.Lock()  # keeps small images from starving a large one

    @contextlib.contextmanager
    def hold(self, pixels: int) -> Iterator[None]:
        with self._queue, self._released:
            self._released.wait_for(
                lambda: not self._held or self._held + pixels <= self._max_pixels
            )
            self._held += pixels
        try:
            yield
        finally:
            with self._released:
                self._held -= pixels
                self._released.notify_all()
