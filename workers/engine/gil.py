"""Lets the engine's thread take the GIL back quickly from preprocessing and Serve."""

import math
import sys

# A step gives up the GIL at each of its dozens of torch calls. If another thread runs Python, it
# then waits for a whole switch interval, which by default is 5 ms.
_SWITCH_SECONDS = 0.0001


class QuickGilSwitch:
    def __init__(self) -> None:
        self._interval: float | None = None  # the program's own, while it is replaced

    def apply(self) -> None:
        """Call before each step, since another engine may have restored the interval."""
        if (interval := sys.getswitchinterval()) > _SWITCH_SECONDS and not _is_ours(interval):
            self._interval = interval
            sys.setswitchinterval(_SWITCH_SECONDS)

    def restore(self) -> None:
        if self._interval is not None and _is_ours(sys.getswitchinterval()):
            sys.setswitchinterval(self._interval + 5e-7)  # it is cut to whole microseconds
        self._interval = None


def _is_ours(interval: float) -> bool:
    return math.isclose(interval, _SWITCH_SECONDS, abs_tol=2e-6)
