"""Qwen-VL's video: each pair of frames is one encoder item, with the tokens of one image.

Qwen2-VL's rope counts the pairs, Qwen2.5-VL's the seconds, and Qwen3-VL writes the time as text.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from foveate.models.layers.clip import CLIP_SCALE
from foveate.models.layers.tower import HALF_SCALE
from foveate.models.loading.config import Config
from foveate.processors.families.base import FamilyProcessor, Options, count_option, flag_option
from foveate.processors.families.qwen_grid import PixelLimits, grid_plan, smaller_grids, token_grid
from foveate.processors.families.video import (
    VideoPlan,
    VideoProcessor,
    evenly_spaced,
    stored_sampling,
)
from foveate.processors.layout import ImagePlan, Size, TileGrid
from foveate.processors.media.video.videos import OpenedVideo

_PAD = "<|video_pad|>"
_WRAPPED_PAD = f"<|vision_start|>{_PAD}<|vision_end|>"
_FRAME_TOKENS = 768  # the most that the publisher's qwen-vl-utils gives a frame
_CAP_MARGIN = 1.05  # a cap on a frame's pixels stays this far above the least


class Qwen2VlVideoProcessor(VideoProcessor):
    tag = re.compile(re.escape(_PAD))
    tag_example = _WRAPPED_PAD
    option_names = (*VideoProcessor.option_names, "cap_pixels_per_frame", "max_video_tokens")
    _default_scale = CLIP_SCALE
    _default_video_tokens = 128000

    def read_settings(self, family: FamilyProcessor[Any]) -> None:
        config = self._config
        stored = self._read_stored(self._default_scale, Image.Resampling.BICUBIC)
        stored.expect(
            merge_size=config.shuffle,
            patch_size=config.tower.patch_size,
            temporal_patch_size=config.frames,
        )
        family.tokenizer.require(_PAD)
        self.token = _PAD
        self.frames_per_item = config.frames
        self._cell: int = config.cell_size
        self._sampling = stored_sampling(stored, {"fps": 2.0})
        self._min_frames = stored.size("min_frames", 4)
        self._max_frames = stored.size("max_frames", 768)
        self._caps_frames = stored.get("cap_pixels_per_frame", False)
        self._video_tokens = stored.size("max_video_tokens", self._default_video_tokens)
        self._limits = self._read_limits(stored)

    def sample(self, video: OpenedVideo, options: Options) -> Sequence[int]:
        options = self.merge_options(self._sampling, options)
        size = self.frames_per_item
        if count := options.get("num_frames"):
            count = min(max(round(count / size), 1) * size, video.count)
        else:
            count = self._count_at(video, options) // size * size or video.count
        # In torch's rounding, which may also add one at the end.
        return torch.arange(0, video.count, video.count / count).int().tolist()[:count]

    def frame_sizes(self, video: OpenedVideo, count: int, options: Options) -> tuple[Size, ...]:
        least, most = self._limits.with_size(options).with_pixels(options)
        if tokens := self._token_cap(options):
            share = int(tokens * self._cell**2 * 0.9) * self.frames_per_item // count
            most = max(min(most, share), int(least * _CAP_MARGIN))
        return (token_grid(video.size, PixelLimits(least, most), self._cell).canvas(self._cell),)

    def smaller_sizes(self, video: OpenedVideo, size: Size, max_rows: float) -> Iterator[Size]:
        grid = self._grid_of(size)
        grids = itertools.chain([grid], smaller_grids(video.size, grid, 1, self._cell))
        most = min(max_rows, _FRAME_TOKENS)
        return (grid.canvas(self._cell) for grid in grids if grid.rows * grid.columns <= most)

    def rows_per_item(self, size: Size) -> int:
        return size[0] * size[1] // self._cell**2

    def text(self, video: OpenedVideo, frames: Sequence[int]) -> str:
        return _PAD

    def segments(self, video: OpenedVideo, plan: VideoPlan) -> list[ImagePlan]:
        steps = np.arange(len(plan.item_rows), dtype=np.float32) * self._time_step(video, plan)
        return [grid_plan(self._grid_of(plan.resizes[-1]), tuple(steps.astype(int).tolist()))]

    def _time_step(self, video: OpenedVideo, plan: VideoPlan) -> np.float32:
        """Positions from one item to the next, in float32 as transformers rounds them."""
        return np.float32(1)

    def _read_limits(self, stored: Config) -> PixelLimits:
        size = stored.section("size")
        return PixelLimits(
            stored.size("min_pixels", size.size("shortest_edge", 128 * 28**2)),
            stored.size("max_pixels", size.size("longest_edge", _FRAME_TOKENS * 28**2)),
        )

    def _count_at(self, video: OpenedVideo, options: Options) -> int:
        count = max(int(video.count / video.rate * options["fps"]), self._min_frames)
        return int(min(count, options.get("max_frames", self._max_frames), video.count))

    def _token_cap(self, options: Options) -> int | None:
        tokens = count_option(options, "max_video_tokens", self._video_tokens, 2**24)
        is_capped = self._caps_frames or "max_video_tokens" in options
        return tokens if flag_option(options, "cap_pixels_per_frame", is_capped) else None

    def _grid_of(self, size: Size) -> TileGrid:
        return TileGrid(size[1] // self._cell, size[0] // self._cell)


class Qwen25VlVideoProcessor(Qwen2VlVideoProcessor):
    def read_settings(self, family: FamilyProcessor[Any]) -> None:
        super().read_settings(family)
        vision = self._checkpoint.config.section("vision_config")
        self._tokens_per_second = vision.get("tokens_per_second", 4.0)

    def _time_step(self, video: OpenedVideo, plan: VideoPlan) -> np.float32:
        seconds = self.frames_per_item / video.rate_of(len(plan.frames))
        return np.float32(self._tokens_per_second) * np.float32(seconds)


class Qwen3VlVideoProcessor(Qwen2VlVideoProcessor):
    """Its limits on pixels are for all frames together."""

    tag = re.compile(f"{re.escape(_WRAPPED_PAD)}|{re.escape(_PAD)}")
    _default_scale = HALF_SCALE
    _default_video_tokens = _FRAME_TOKENS  # here for each frame

    def sample(self, video: OpenedVideo, options: Options) -> Sequence[int]:
        options = self.merge_options(self._sampling, options)
        return evenly_spaced(
            video.count, options.get("num_frames") or self._count_at(video, options)
        )

    def frame_sizes(self, video: OpenedVideo, count: int, options: Options) -> tuple[Size, ...]:
        cell = self._cell
        padded = count + -count % self.frames_per_item
        least, most = self._limits.with_size(options).with_pixels(options, padded)
        if tokens := self._token_cap(options):
            # transformers takes `shortest_edge` as one frame's here, although it is for all.
            floor = int(options.get("min_pixels", least) * _CAP_MARGIN)
            most = count * max(min(tokens * cell**2, most // count), floor)
        scale = max(1, cell / min(video.size))
        size = int(video.size[0] * scale), int(video.size[1] * scale)
        return (token_grid(size, PixelLimits(least, most), cell, padded).canvas(cell),)

    def text(self, video: OpenedVideo, frames: Sequence[int]) -> str:
        times = (
            (video.seconds(group[0]) + video.seconds(group[-1])) / 2
            for group in self._groups(frames)
        )
        return "".join(f"<{seconds:.1f} seconds>{_WRAPPED_PAD}" for seconds in times)

    def segments(self, video: OpenedVideo, plan: VideoPlan) -> list[ImagePlan]:
        return [grid_plan(self._grid_of(plan.resizes[-1]))] * len(plan.item_rows)

    def _read_limits(self, stored: Config) -> PixelLimits:
        size = stored.section("size")
        return PixelLimits(
            size.size("shortest_edge", 128 * 32**2),
            size.size("longest_edge", _FRAME_TOKENS * 32**2),
        )
