"""Turns answers into parts as they come, so that a killed job loses little."""

import threading
from collections.abc import Callable
from typing import Self

import pyarrow as pa

from foveate.cluster.batch.output import OutputFolder

ROWS_A_PART = 500
SECONDS_A_PART = 25  # which leaves time to write it within 30


class Committer:
    def __init__(self, folder: OutputFolder, check: Callable[[], None]) -> None:
        self._folder, self._check = folder, check
        # One value, so that an interrupt cannot part the two. A part is then at worst rewritten.
        self._next: tuple[int, list[pa.Table]] = (max(folder.parts, default=-1) + 1, [])
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._fault: OSError | None = None

    def __enter__(self) -> Self:
        threading.Thread(target=self._keep_time, name="foveate-commit", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._commit(1)

    def add(self, rows: pa.Table, is_last: bool = False) -> None:
        with self._lock:
            self._next[1].append(rows)
            self._commit(1 if is_last else ROWS_A_PART)

    def _commit(self, least_rows: int) -> None:
        with self._lock:
            if self._fault:
                raise self._fault
            while sum(map(len, self._next[1])) >= least_rows:
                number, table = self._next[0], pa.concat_tables(self._next[1])
                try:
                    self._folder.write_part(number, table[:ROWS_A_PART], self._check)
                except OSError as error:
                    self._fault = error
                    raise
                self._next = (number + 1, [table[ROWS_A_PART:]] * (len(table) > ROWS_A_PART))

    def _keep_time(self) -> None:
        """The next answer may be long in coming, as when a node is being replaced."""
        while not self._closed.wait(SECONDS_A_PART):
            try:
                self._commit(1)
            except OSError:
                return  # the job's own thread meets it next
