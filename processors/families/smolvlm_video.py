"""SmolVLM2's video: a sentence on its length, then each frame as one tile after its time."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
from PIL import Image

from foveate.models.layers.tower import HALF_SCALE
from foveate.processors.families.base import FamilyProcessor, Options
from foveate.processors.families.idefics3_size import LONGEST_EDGE_CAP, requested_size
from foveate.processors.families.video import VideoProcessor
from foveate.processors.layout import Size
from foveate.processors.media.video.videos import OpenedVideo

_SKIPPED_SECONDS = 1  # at each end of a long video
_TILE = "<fake_token_around_image><global-img><image><fake_token_around_image>"
_UNITS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen"),
    "nineteen",
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")


class SmolVlmVideoProcessor(VideoProcessor):
    combines_fps_and_count = True  # `num_frames` is the most

    def read_settings(self, family: FamilyProcessor[Any]) -> None:
        stored = self._read_stored(HALF_SCALE, Image.Resampling.LANCZOS)
        stored.section("max_image_size").expect(longest_edge=self._one_tile[0])
        sampling = stored.section("video_sampling")
        self._max_frames = sampling.size("max_frames", stored.size("num_frames", 64))
        self._fps = sampling.get("fps", stored.get("fps", 1.0))
        self._size = stored.get("size", sampling.get("video_size", {"longest_edge": 4 * 364}))
        # The published template drops a video, so transformers takes this one for any checkpoint.
        self.chat_template = family.fallback_template

    def sample(self, video: OpenedVideo, options: Options) -> Sequence[int]:
        most = options.get("num_frames", self._max_frames)
        fps = options.get("fps", self._fps)
        count = min(round(fps * video.duration) if video.has_rate else video.count, most)
        first = 0
        last = video.count - 1
        if video.has_rate and video.duration - 2 * _SKIPPED_SECONDS > most * fps:
            start = int(_SKIPPED_SECONDS * video.rate)
            end = min(int(video.count - _SKIPPED_SECONDS * video.rate), last)
            first, last = (start, end) if start < end else (first, last)
        return list(np.unique(np.linspace(first, last, max(count, 1), dtype=int)).tolist())

    def frame_sizes(self, video: OpenedVideo, count: int, options: Options) -> tuple[Size, ...]:
        """Each resize rounds to 8 bits, so matching the publisher's pixels takes both."""
        wanted = options.get("size", self._size)
        return requested_size(video.size, wanted, LONGEST_EDGE_CAP), self._one_tile

    def text(self, video: OpenedVideo, frames: Sequence[int]) -> str:
        times = (divmod(int(video.seconds(number)), 60) for number in frames)
        lines = (f"\nFrame from {minutes:02d}:{seconds:02d}:{_TILE}" for minutes, seconds in times)
        return (
            f"You are provided the following series of {in_words(len(frames))} frames from a "
            f"{timedelta(seconds=int(video.duration))} [H:MM:SS] video.\n{''.join(lines)}\n\n"
        )


def in_words(number: int) -> str:
    """A number under a million, as num2words spells it."""
    if number < 20:
        return _UNITS[number]
    if number < 100:
        tens, units = divmod(number, 10)
        return _TENS[tens - 2] + (f"-{_UNITS[units]}" if units else "")
    unit, name = (100, "hundred") if number < 1000 else (1000, "thousand")
    count, rest = divmod(number, unit)
    ending = f"{' and' if rest < 100 else ','} {in_words(rest)}" if rest else ""
    return f"{in_words(count)} {name}{ending}"
