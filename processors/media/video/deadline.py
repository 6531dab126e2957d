"""Enforces `max_video_decode_seconds`."""

import time

from foveate.processors import cost
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.media.sources import ImageLimits


class VideoDeadline:
    """Counts this thread's CPU time from now on."""

    def __init__(self, name: str, limits: ImageLimits) -> None:
        self._name = name
        self._seconds = limits.video_decode_seconds
        self._end = time.thread_time() + self._seconds

    def check(self) -> None:
        """Also stops for an aborted request."""
        cost.check_aborted()
        if time.thread_time() > self._end:
            raise RequestError(
                f"Cannot read {self._name}: decoding it takes over {self._seconds:g} seconds of "
                "CPU time. Ask for fewer frames, shrink it, or raise max_video_decode_seconds.",
                code=ErrorCode.VIDEO_TOO_LARGE,
            )
