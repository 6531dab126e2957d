"""Finds the row that kills its process, as a crash in a decoder does, and fails only that one.

Ray Data retries a task for ever. Work that has been killed runs with ever less company: first
among other parcels, then alone, then row by row.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import ray

from foveate.processors.errors import ModelExecutionError

Result = TypeVar("Result")

_DEATHS_IN_COMPANY = 2
_DEATHS_OF_A_ROW = 2
_FATAL = (
    "The row ended its worker's process twice, by a crash or by running out of memory: check its "
    "image, or lower max_image_pixels."
)


class Quarantine:
    """For the threads of one process."""

    def __init__(self, clerk: Any) -> None:
        self._clerk = clerk
        self._turn, self._changed, self._running = threading.Lock(), threading.Condition(), 0

    def run(
        self,
        key: Hashable,
        count: int,
        work: Callable[[slice], list[Result]],
        failed: Callable[[Exception], Result],
    ) -> list[Result]:
        """`work` takes a slice of the parcel's `count` rows."""
        with self._attempt(key) as deaths:
            if deaths < _DEATHS_IN_COMPANY:
                with self._in_company():
                    return work(slice(None))
            with self._alone(), self._attempt((key, "alone")) as deaths:
                if not deaths and count > 1:
                    return work(slice(None))
                return [self._run_row(key, row, work, failed) for row in range(count)]

    def _run_row(
        self,
        key: Hashable,
        row: int,
        work: Callable[[slice], list[Result]],
        failed: Callable[[Exception], Result],
    ) -> Result:
        if ray.get(self._clerk.begin.remote((key, row))) >= _DEATHS_OF_A_ROW:
            # It stays on record, in case a later row is fatal too.
            return failed(ModelExecutionError(_FATAL))
        (result,) = work(slice(row, row + 1))
        self._clerk.end.remote((key, row))
        return result

    @contextlib.contextmanager
    def _attempt(self, key: Hashable) -> Iterator[int]:
        yield ray.get(self._clerk.begin.remote(key))
        self._clerk.end.remote(key)

    @contextlib.contextmanager
    def _in_company(self) -> Iterator[None]:
        with self._turn, self._changed:
            self._running += 1
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        with self._turn:
            with self._changed:
                self._changed.wait_for(lambda: not self._running)
            yield
