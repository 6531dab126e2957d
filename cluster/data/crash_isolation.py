"""Finds the row that kills its actor, as a crash in a decoder does, and fails only that row.

Ray Data restarts a dead actor and sends it the same batches, without limit. A batch that was
running at a crash is retried with other batches, then alone, and then row by row.
"""

import contextlib
import hashlib
import json
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from foveate.cluster import ray_compat
from foveate.cluster.data.inference import RowRequest
from foveate.models.errors import ModelError
from foveate.processors.errors import ModelExecutionError

Result = TypeVar("Result")

_NAMESPACE = "foveate-crashes"
_MAX_ROW_CRASHES = 2
_MAX_START_CRASHES = 3


class CrashIsolation:
    """Thread-safe. It records nothing until the actor has been restarted once."""

    def __init__(self) -> None:
        self._actor_id = ray_compat.restarted_actor_id()
        stored = self._actor_id and ray_compat.kv_get(_NAMESPACE, self._actor_id)
        self._crashes: dict[str, int] = json.loads(stored or "{}")  # by the key of the work
        self._unfinished = dict(self._crashes)
        self._record_lock = threading.Lock()
        self._entry = threading.Lock()
        self._batch_ended = threading.Condition()
        self._running = 0

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        with self._attempt("start") as crashes:
            if crashes >= _MAX_START_CRASHES:
                raise ModelError(
                    "The model's process is killed each time that it starts, most likely for lack "
                    "of memory: use fewer replicas or larger machines."
                )
            yield

    def run(
        self,
        requests: Sequence[RowRequest],
        work: Callable[[Sequence[RowRequest]], list[Result]],
        failed: Callable[[Exception], Result],
    ) -> list[Result]:
        if not self._actor_id:
            return work(requests)
        key = hashlib.sha256(pickle.dumps(requests)).hexdigest()[:16]
        with self._attempt(key) as crashes:
            if not crashes:
                with self._shared():
                    return work(requests)
            with self._exclusive(), self._attempt(f"{key} alone") as crashes:
                if not crashes and len(requests) > 1:
                    return work(requests)
                return [
                    self._run_row(f"{key} {number}", request, work, failed)
                    for number, request in enumerate(requests)
                ]

    def _run_row(
        self,
        key: str,
        request: RowRequest,
        work: Callable[[Sequence[RowRequest]], list[Result]],
        failed: Callable[[Exception], Result],
    ) -> Result:
        if self._crashes.get(key, 0) >= _MAX_ROW_CRASHES:
            # It stays on record, in case a later row of the batch crashes too.
            return failed(
                ModelExecutionError(
                    "The row ended its worker's process twice, by a crash or by running out of "
                    "memory: check its image, or lower max_image_pixels."
                )
            )
        with self._attempt(key):
            return work([request])[0]

    @contextlib.contextmanager
    def _attempt(self, key: str) -> Iterator[int]:
        """Gives the work's earlier crashes. It counts as crashed until it has finished."""
        crashes = self._crashes.get(key, 0)
        self._record(key, crashes + 1)
        yield crashes
        self._record(key, 0)

    def _record(self, key: str, crashes: int) -> None:
        if self._actor_id:
            with self._record_lock:
                self._unfinished[key] = crashes
                if not crashes:
                    del self._unfinished[key]
                ray_compat.kv_put(_NAMESPACE, self._actor_id, json.dumps(self._unfinished))

    @contextlib.contextmanager
    def _shared(self) -> Iterator[None]:
        with self._entry, self._batch_ended:
            self._running += 1
        try:
            yield
        finally:
            with self._batch_ended:
                self._running -= 1
                self._batch_ended.notify_all()

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._entry:
            with self._batch_ended:
                self._batch_ended.wait_for(lambda: not self._running)
            yield
