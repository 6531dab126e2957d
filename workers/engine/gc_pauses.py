"""Avoids long pauses of Python's garbage collector.

A full collection visits every object of torch and Ray, and stops all threads for about 0.2 s.
"""

import contextlib
import gc
import time
from collections.abc import Iterator

_NEVER = 2**30  # as the oldest generation's threshold
_LONGEST_DELAY_SECONDS = 300


@contextlib.contextmanager
def short_pauses() -> Iterator[None]:
    """Hides the objects that exist now from the collector. Only for a process of our own."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


class FullCollectionPostponer:
    """Postpones automatic full collections while an engine is busy, in any program.

    Unlike `gc.freeze`, this hides nothing: young garbage is still collected, `gc.collect()` still
    frees everything, and a collection that is due runs once the engine is idle.
    """

    def __init__(self) -> None:
        self._threshold: int | None = None  # the program's own, while it is replaced
        self._deadline = 0.0

    def apply(self) -> None:
        """Call before each step."""
        if self._threshold is None:
            young, middle, oldest = gc.get_threshold()
            if oldest != _NEVER:  # or another engine has replaced it
                self._threshold = oldest
                self._deadline = time.monotonic() + _LONGEST_DELAY_SECONDS
                gc.set_threshold(young, middle, _NEVER)
        elif time.monotonic() > self._deadline:
            if gc.isenabled() and gc.get_count()[2] > self._threshold:
                gc.collect()
            self.restore()

    def restore(self) -> None:
        young, middle, oldest = gc.get_threshold()
        if self._threshold is not None and oldest == _NEVER:  # or the program has set its own
            gc.set_threshold(young, middle, self._threshold)
        self._threshold = None
