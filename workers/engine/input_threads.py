"""Threads that decode and tile images ahead of the engine, within a bounded look-ahead."""

import threading
from collections import OrderedDict
from collections.abc import Callable

from foveate.workers.engine.request_handle import RequestHandle


class InputThreads:
    """A request in the backlog costs only what its caller already holds, such as a path.

    From the start of its preprocessing until `release`, it counts against the look-ahead.
    """

    def __init__(self, threads: int, max_requests: int, max_bytes: int) -> None:
        self._max_requests = max_requests
        self._max_bytes = max_bytes
        self._backlog: OrderedDict[RequestHandle, Callable[[], None]] = OrderedDict()
        self._ahead: dict[RequestHandle, int] = {}  # with the bytes of their tiles
        self._closed = False
        self._changed = threading.Condition()
        for number in range(threads):
            threading.Thread(target=self._work, name=f"foveate-input-{number}", daemon=True).start()

    def add(self, handle: RequestHandle, preprocess: Callable[[], None]) -> None:
        with self._changed:
            self._backlog[handle] = preprocess
            self._changed.notify()

    def record_bytes(self, handle: RequestHandle, size: int) -> None:
        """Records the bytes of a preprocessed request's tiles."""
        with self._changed:
            if handle in self._ahead:
                self._ahead[handle] = size

    def release(self, handle: RequestHandle) -> None:
        """Called when a request starts to run, or ends."""
        with self._changed:
            self._backlog.pop(handle, None)
            self._ahead.pop(handle, None)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._backlog.clear()
            self._changed.notify_all()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or (self._backlog and self._has_room()))
                if self._closed:
                    return
                handle, preprocess = self._backlog.popitem(last=False)
                self._ahead[handle] = 0
            preprocess()
            del handle, preprocess  # or an idle thread would keep the last request's images

    def _has_room(self) -> bool:
        return len(self._ahead) < self._max_requests and sum(self._ahead.values()) < self._max_bytes
