"""Bounds what the gateway holds, in requests and in bytes."""

import contextlib
from collections.abc import Callable, Iterator

from foveate.deploy.protocol.errors import ApiError

Charge = Callable[[int], None]


class AdmissionQueue:
    """For one event loop's use."""

    def __init__(self, name: str, most_requests: float, most_bytes: int) -> None:
        self._name, self._most_requests, self._most_bytes = name, most_requests, most_bytes
        self.requests = self.bytes = self.rejections = 0

    @contextlib.contextmanager
    def place(self) -> Iterator[Charge]:
        """Gives a function that counts more bytes for this request. Either may raise a 429."""
        own = 0

        def charge(size: int) -> None:
            nonlocal own
            # A request that is alone always fits, or it could never be answered.
            if self.bytes + size > self._most_bytes and self.bytes > own:
                raise self._full("max_queued_bytes")
            own, self.bytes = own + size, self.bytes + size

        if self.requests >= self._most_requests:
            raise self._full("max_num_queued_reqs")
        self.requests += 1
        try:
            yield charge
        finally:
            self.requests, self.bytes = self.requests - 1, self.bytes - own

    def _full(self, limit: str) -> ApiError:
        self.rejections += 1
        message = f"The queue of {self._name} is at its {limit}: try again shortly."
        return ApiError(429, message, code="queue_full")
