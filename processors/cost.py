"""Lets preprocessing announce its work before doing it, and stop when its request is aborted.

The engine's input threads set a meter. Without one, as in a Ray Data stage, these calls do nothing.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

# Rough CPU seconds. They only sort requests into lanes whose limits are far apart.
SECONDS_PER_PIXEL = 2e-8  # to decode and resize
SECONDS_PER_IMAGE_BYTE = 1e-8  # to decode base64, parse metadata and decompress
SECONDS_PER_HASHED_BYTE = 1e-9
SECONDS_PER_PAGE = 0.03  # to open a PDF or a page. A slow one is charged more as it runs.
SECONDS_PER_VIDEO = 0.06  # to open one and decode its first frame
SECONDS_PER_VIDEO_BYTE = 2e-9  # to read its packets
SECONDS_PER_VIDEO_PIXEL = 2e-9  # to decode a frame, which may only lead to a later one
SECONDS_PER_PACKET = 1e-5  # to index it. Their number is known only once they are read.
SECONDS_PER_FRAME = 1e-4  # to open one of a list
SECONDS_PER_CHARACTER = 2e-6  # to escape and tokenize
SECONDS_PER_PART = 2e-5  # to parse and render
SECONDS_PER_TOKEN = 1e-6
SECONDS_PER_IMAGE_TOKEN = 3e-5  # to make and hash its share of a tile


class Interrupted(BaseException):
    """The request was aborted, or is over its meter's limit.

    Like `asyncio.CancelledError`, it must pass through handlers of `Exception`.
    """


@dataclass(slots=True)
class CostMeter:
    max_seconds: float
    is_aborted: Callable[[], bool]
    seconds: float = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[CostMeter | None] = ContextVar("cost_meter", default=None)


def charge(seconds: float) -> None:
    """Call before work that the request's size decides. May raise `Interrupted`."""
    if meter := _current.get():
        meter.seconds += seconds
        if meter.seconds > meter.max_seconds or meter.is_aborted():
            raise Interrupted


def check_aborted() -> None:
    charge(0)
