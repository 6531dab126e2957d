"""Groups finished blocks into parts, and has tasks write them, so that a killed job loses little.

Ray Data's write operator groups blocks by their size alone, and a slow job needs a time limit too.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Self

from foveate.cluster.batch.summary import Summary
from foveate.cluster.batch.tasks import TableRef, unwrapping_errors

ROWS_PER_PART = 500
SECONDS_PER_PART = 25  # which leaves time to write it within 30
_MAX_WRITES = 8  # at once

Write = Callable[[int, Sequence[TableRef]], "Future[Summary]"]


class Committer:
    def __init__(
        self, write: Write, first_number: int, on_written: Callable[[Summary], None]
    ) -> None:
        self._write = write
        self._number = first_number
        self._on_written = on_written
        self._blocks: list[TableRef] = []
        self._rows = 0
        self._writes: deque[Future[Summary]] = deque()
        self._lock = threading.RLock()
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(
            target=self._flush_periodically, name="foveate-commit", daemon=True
        ).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self.flush()
        wait(self._writes)
        self._collect(0)

    def add(self, blocks: Sequence[TableRef], rows: int) -> None:
        """Raises the error of an earlier write, if one has failed."""
        with self._lock:
            self._blocks += blocks
            self._rows += rows
            if self._rows >= ROWS_PER_PART:
                self.flush()
        self._collect(_MAX_WRITES)

    def flush(self) -> None:
        with self._lock:
            # Taken first, so that an interrupt can lose these rows but cannot write them twice.
            blocks = self._blocks
            self._blocks = []
            self._rows = 0
            if blocks:
                self._number += 1
                self._writes.append(self._write(self._number - 1, blocks))

    def _collect(self, most_running: int) -> None:
        with unwrapping_errors():
            while self._writes and (len(self._writes) > most_running or self._writes[0].done()):
                self._on_written(self._writes.popleft().result())

    def _flush_periodically(self) -> None:
        """The next block may take long, as when a node is being replaced."""
        while not self._closed.wait(SECONDS_PER_PART):
            self.flush()
