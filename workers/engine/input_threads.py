"""Threads that decode and tile images ahead of the engine, but never too far ahead."""

import threading
from collections import OrderedDict
from collections.abc import Callable

from foveate.workers.engine.request_handle import RequestHandle


class InputThreads:
    """A request in the backlog costs only what its caller already holds, such as a path.

    From the start of its preparation until `release`, it counts against the look-ahead.
    """

    def __init__(self, threads: int, max_requests: int, max_bytes: int) -> None:
        self._max_requests, self._max_bytes = max_requests, max_bytes
        self._backlog: OrderedDict[RequestHandle, Callable[[], None]] = OrderedDict()
        self._ahead: dict[RequestHandle, int] = {}
        self._bytes_ahead = 0
        self._closed = False
        self._changed = threading.Condition()
        for number in range(threads):
            threading.Thread(
                target=self._work, name=f"foveate-intake-{number}", daemon=True
            ).start()

    def add(self, handle: RequestHandle, prepare: Callable[[], None]) -> None:
        with self._changed:
            self._backlog[handle] = prepare
            self._changed.notify()

    def charge(self, handle: RequestHandle, size: int) -> None:
        """Records the bytes of a prepared request's tiles."""
        with self._changed:
            if handle in self._ahead:
                self._ahead[handle] = size
                self._bytes_ahead += size

    def release(self, handle: RequestHandle) -> None:
        """The request has started to run, or has ended."""
        with self._changed:
            self._backlog.pop(handle, None)
            self._bytes_ahead -= self._ahead.pop(handle, 0)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._backlog.clear()
            self._changed.notify_all()

    def _work(self) -> None:
        while self._prepare_one():
            pass

    def _prepare_one(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or (self._backlog and self._has_room()))
            if self._closed:
                return False
            handle, prepare = self._backlog.popitem(last=False)
            self._ahead[handle] = 0
        prepare()
        return True

    def _has_room(self) -> bool:
        return len(self._ahead) < self._max_requests and self._bytes_ahead < self._max_bytes
