"""InternVL's video: each frame is stretched to one tile, on a line that starts with its number."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image

from foveate.models.layers.clip import CLIP_SCALE
from foveate.processors.families.base import FamilyProcessor, Options
from foveate.processors.families.video import VideoProcessor, stored_sampling
from foveate.processors.layout import Pixels, Size
from foveate.processors.media.resize import resize
from foveate.processors.media.video.videos import OpenedVideo

_DEFAULT_SAMPLING = {"num_frames": 8}  # the configs state none, and the publisher's example has 8


class _InternVlVideoBase(VideoProcessor):
    after_tag = "\n"
    _sampling: Options = _DEFAULT_SAMPLING

    def text(self, video: OpenedVideo, frames: Sequence[int]) -> str:
        return "\n".join(f"Frame{n + 1}: <img>{self.token}</img>" for n in range(len(frames)))

    def _count(self, video: OpenedVideo, options: Options) -> int:
        options = self.merge_options(self._sampling, options)
        count = options.get("num_frames") or int(video.count / video.rate * options["fps"])
        return max(1, min(count, video.count))


class InternVlVideoProcessor(_InternVlVideoBase):
    """As the model card's `load_video`, which resizes with Pillow."""

    def read_settings(self, family: FamilyProcessor[Any]) -> None:
        """The original layout has no settings for video."""

    def sample(self, video: OpenedVideo, options: Options) -> Sequence[int]:
        count = self._count(video, options)
        step = (video.count - 1) / count
        return [int(step / 2 + round(step * n)) for n in range(count)]

    def resize(self, frame: Pixels, size: Size) -> Pixels:
        return resize(frame, size, self._filter)


class InternVlHfVideoProcessor(_InternVlVideoBase):
    def read_settings(self, family: FamilyProcessor[Any]) -> None:
        """`size` is not read: the tower takes only its tiles, whatever a config says."""
        stored = self._read_stored(CLIP_SCALE, Image.Resampling.BICUBIC)
        stored.expect(initial_shift=True)
        self._sampling = stored_sampling(stored, _DEFAULT_SAMPLING)

    def sample(self, video: OpenedVideo, options: Options) -> Sequence[int]:
        step = video.count / self._count(video, options)
        return torch.arange(step / 2, video.count, step).int().tolist()  # in torch's rounding
