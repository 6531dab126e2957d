"""Lets a CPU replica finish its first batch before it takes on the others.

A CPU encodes one tile per step, so each row in the engine delays the others' tokens. Without this,
the first answer would wait for the images of all the rows in flight.
"""

import contextlib
import threading
from collections.abc import Iterator

_HEAD_START_SECONDS = 0.5
_MAX_WAIT_SECONDS = 30  # so that one long answer does not hold up the rest


class RampUp:
    def __init__(self, is_on: bool) -> None:
        self._first = threading.Lock()  # taken by the first batch, and never released
        self._is_open = threading.Event()
        if not is_on:
            self._is_open.set()

    @contextlib.contextmanager
    def admitted(self, rows: int) -> Iterator[None]:
        if rows > 1:  # Ray starts the first calls together, and the job's first has one row
            self._is_open.wait(_HEAD_START_SECONDS)
        if not self._first.acquire(blocking=False):
            self._is_open.wait(_MAX_WAIT_SECONDS)
        try:
            yield
        finally:
            self._is_open.set()
