"""Admission control: limits the number and the total size of unfinished requests."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from foveate.deploy.protocol.errors import ApiError

ReserveBytes = Callable[[int], None]  # counts more bytes for a request, and may raise a 429


@dataclass(slots=True)
class AdmissionQueue:
    """Counts admitted requests, which wait here, in Serve or in an engine. Not thread-safe."""

    name: str
    max_requests: float
    max_bytes: int
    num_requests: int = 0
    num_bytes: int = 0
    rejections: int = 0

    @contextlib.contextmanager
    def admit(self) -> Iterator[ReserveBytes]:
        """Counts one request until the context exits. Raises a 429 if the queue is full."""
        charged = 0

        def charge(size: int) -> None:
            nonlocal charged
            # A request that is alone always fits, or it could never be answered.
            if self.num_bytes + size > self.max_bytes and self.num_bytes > charged:
                raise self._reject("max_queued_bytes")
            charged += size
            self.num_bytes += size

        if self.num_requests >= self.max_requests:
            raise self._reject("max_num_queued_reqs")
        self.num_requests += 1
        try:
            yield charge
        finally:
            self.num_requests -= 1
            self.num_bytes -= charged

    def _reject(self, limit: str) -> ApiError:
        self.rejections += 1
        return ApiError(
            429,
            f"The queue of {self.name} is at its {limit}: try again shortly.",
            code="queue_full",
        )
