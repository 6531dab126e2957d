"""Lets a CPU replica finish its first batches before it takes on the others.

A CPU encodes one tile per step, so each row in the engine delays the others' tokens. Without this,
the first answer would wait for the images of all the rows in flight.
"""

import contextlib
import threading
from collections.abc import Iterator

# How many batches may have started, by how many have finished. Each stage costs a few decode steps.
_STAGES = (1, 3)
_MAX_WAIT_SECONDS = 30  # so that one long answer does not hold up the rest


class RampUp:
    def __init__(self, is_on: bool) -> None:
        self._changed = threading.Condition()
        self._arrived = 0
        self._finished = 0 if is_on else len(_STAGES)

    @contextlib.contextmanager
    def admitted(self) -> Iterator[None]:
        with self._changed:
            self._arrived += 1
            number = self._arrived
            self._changed.wait_for(lambda: self._may_start(number), _MAX_WAIT_SECONDS)
        try:
            yield
        finally:
            with self._changed:
                self._finished += 1
                self._changed.notify_all()

    def _may_start(self, number: int) -> bool:
        return self._finished >= len(_STAGES) or number <= _STAGES[self._finished]
