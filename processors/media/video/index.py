"""What one pass over a video's packets finds: its frames, their keyframes, rate and shape."""

import array
import struct
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveate.processors.layout import Pixels, Size

Numbers = NDArray[np.int64]

_DEFAULT_RATE = Fraction(25)  # FFmpeg's, for a file that has no times


class Orientation(NamedTuple):
    """The steps that make a stored frame upright, in this order."""

    transposes: bool = False
    mirrors_x: bool = False
    mirrors_y: bool = False

    def upright(self, pixels: Pixels) -> Pixels:
        pixels = pixels.swapaxes(0, 1) if self.transposes else pixels
        return pixels[:: -1 if self.mirrors_y else 1, :: -1 if self.mirrors_x else 1]


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class VideoIndex:
    """The arrays have an entry for each frame, in the order of display."""

    size: Size  # upright, and with square pixels
    fps: Fraction
    orientation: Orientation
    decode_bytes: int
    skips_unreferenced: bool  # whether the decoder may skip frames that no other refers to
    times: Numbers | None  # None if frames can only be counted from the start
    packets: Numbers  # the number of the frame's packet
    key_packets: Numbers  # that of the keyframe from which the frame can be decoded

    @property
    def nbytes(self) -> int:
        return 3 * self.packets.nbytes


class PacketScan:
    """Collects a stream's packets, in the order of decoding."""

    def __init__(self) -> None:
        self.times = array.array("q")
        self.keys = array.array("q")  # the numbers of the keyframes' packets
        self.end = 0.0  # in seconds, of any stream
        self.first_frame: Any = None
        self._hidden = array.array("q")  # packets that an edit list cuts out
        self._has_times = True

    def note_end(self, packet: Any) -> None:
        if (start := packet.dts if packet.pts is None else packet.pts) is not None:
            self.end = max(self.end, (start + (packet.duration or 0)) * float(packet.time_base))

    def add(self, packet: Any) -> None:
        if packet.is_keyframe:
            self.keys.append(len(self.times))
        if packet.is_discard:
            self._hidden.append(len(self.times))
        self._has_times &= packet.pts is not None
        self.times.append(packet.pts or 0)

    def frames(self, trusts_times: bool) -> tuple[Numbers, Numbers, Numbers | None]:
        """Each shown frame's packet, its keyframe's packet, and its time if all have their own."""
        times = np.array(self.times, np.int64)
        keys = np.array(self.keys or [len(times)], np.int64)
        packets = np.setdiff1d(np.arange(keys[0], len(times)), np.array(self._hidden, np.int64))
        # Times that repeat or start again, as in joined files, do not give the frames' order.
        is_timed = trusts_times and self._has_times and len(packets) > 0
        if not is_timed or len(np.unique(times)) < len(times) or (np.diff(times[keys]) < 0).any():
            return packets, np.full_like(packets, keys[0]), None
        packets = packets[times[packets] >= times[keys[0]]]  # the others refer to a lost frame
        packets = packets[np.argsort(times[packets])]
        # A frame that is shown before the keyframe that it follows also needs the one before.
        nearest = np.minimum(
            keys.searchsorted(packets, "right"), times[keys].searchsorted(times[packets], "right")
        )
        return packets, keys[nearest - 1], times[packets]

    def frame_rate(self, stream: Any, count: int, times: Numbers | None) -> Fraction:
        """The stated mean rate, as transformers takes it, unless the frames' times refute it."""
        stated = Fraction(stream.average_rate or stream.guessed_rate or _DEFAULT_RATE)
        if times is None or count < 2:
            return stated
        measured: Fraction = (count - 1) / (int(times[-1] - times[0]) * Fraction(stream.time_base))
        return stated if abs(stated / measured - 1) < 0.02 + 1 / count else measured


def orientation_of(frame: Any) -> Orientation:
    """From the display matrix, which maps (x, y) to (a x + c y, b x + d y)."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return Orientation()
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    return Orientation(True, c < 0, b < 0) if abs(b) > abs(a) else Orientation(False, a < 0, d < 0)
