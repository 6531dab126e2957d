"""The base class for a family's video: which frames it sees, their size, and their prompt text."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from foveate.models.errors import ModelError
from foveate.models.families.registry import architecture_name
from foveate.models.layers.tower import PixelScale
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.config import Config
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.families.base import FamilyProcessor, Options, count_option, flag_option
from foveate.processors.layout import ImagePlan, Pixels, Size, tiles_in_order
from foveate.processors.media.resize import resize_frame
from foveate.processors.media.video.videos import MAX_FRAMES, OpenedVideo

NO_VIDEO_ADVICE = "use SmolVLM2, a Qwen-VL or InternVL on its native code, or send frames as images"
_LOW_DETAIL_FRAMES = 8
_REDUCTION = 0.9  # of the frames, from one candidate plan to the next
_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)


@dataclass(frozen=True, slots=True, kw_only=True)
class VideoPlan:
    """A video's frames and tokens, computed from its index alone."""

    frames: tuple[int, ...]  # numbers of available frames, which may repeat but never descend
    resizes: tuple[Size, ...]  # every frame is resized to each of these, in order
    item_rows: tuple[int, ...]
    text: str  # replaces the video's tag, and has one placeholder token for each segment

    @property
    def rows(self) -> int:
        return sum(self.item_rows)


class VideoProcessor(ABC):
    """By default a frame is one tile, and one segment of the prompt."""

    tag: ClassVar[re.Pattern[str]] = re.compile("<video>")  # marks a video in prompt text
    tag_example: ClassVar[str] = "<video>"
    after_tag: ClassVar[str] = ""  # in a chat, where the template itself knows no video
    option_names: ClassVar[tuple[str, ...]] = (
        "fps",
        "num_frames",
        "max_frames",
        "do_sample_frames",
    )
    combines_fps_and_count: ClassVar[bool] = False  # if False, only one of them may be given
    frames_per_item = 1
    chat_template: str | None = None  # replaces the checkpoint's in a chat with a video

    def __init__(self, family: FamilyProcessor[Any]) -> None:
        self._config = family.config
        self._checkpoint = family.checkpoint
        self._one_tile = (family.config.tower.tile_size,) * 2
        self._filter = Image.Resampling.BICUBIC
        self._scale: PixelScale = family.config.pixel_scale
        self.token = family.image_token  # the placeholder at each position of a layout
        self.read_settings(family)

    @abstractmethod
    def read_settings(self, family: FamilyProcessor[Any]) -> None:
        """Reads and checks the video settings in the checkpoint's configs."""

    @abstractmethod
    def sample(self, video: OpenedVideo, options: Options) -> Sequence[int]:
        """The publisher's choice among the available frames, for `fps` or `num_frames`."""

    @abstractmethod
    def text(self, video: OpenedVideo, frames: Sequence[int]) -> str:
        """The text that replaces the video's tag, with one `token` for each segment."""

    def frame_sizes(self, video: OpenedVideo, count: int, options: Options) -> tuple[Size, ...]:
        """The sizes that each of `count` frames is resized to, one after the other."""
        return (self._one_tile,)

    def smaller_sizes(self, video: OpenedVideo, size: Size, max_rows: float) -> Iterator[Size]:
        """For a tower that takes any size: `size` or less within `max_rows`, then ever smaller."""
        return iter(())

    def rows_per_item(self, size: Size) -> int:
        return int(self._config.rows_per_tile)

    def segments(self, video: OpenedVideo, plan: VideoPlan) -> list[ImagePlan]:
        """What each of the text's placeholder tokens becomes. They use the items in order."""
        rows = plan.item_rows[0]
        return [ImagePlan(item_rows=(rows,), layout=tiles_in_order(1, rows))] * len(plan.item_rows)

    def resize(self, frame: Pixels, size: Size) -> Pixels:
        return resize_frame(frame, size, self._filter)

    def make_items(self, video: OpenedVideo, plan: VideoPlan) -> Iterator[Pixels]:
        """Each frame is shrunk as it is decoded, so that only one is ever held at full size."""
        numbers = sorted(set(plan.frames))
        resized = {}
        for number, frame in zip(numbers, video.frames(numbers), strict=True):
            for size in plan.resizes:
                frame = self.resize(frame, size)
            resized[number] = frame
        for group in self._groups(plan.frames):
            frames = [resized[number] for number in group]
            yield self._normalised(frames[0] if self.frames_per_item == 1 else np.stack(frames))
            for number in set(group) - {group[-1]}:
                del resized[number]

    def candidate_plans(
        self, video: OpenedVideo, options: Options, max_item_rows: float
    ) -> Iterator[VideoPlan]:
        """The publisher's plan, then ones with ever fewer frames, and then with smaller ones."""
        frames = self._frames(video, options)
        resizes = self.frame_sizes(video, len(frames), options)
        yield self._plan(video, frames, resizes)
        smaller = self.smaller_sizes(video, resizes[-1], max_item_rows)
        if (size := next(smaller, resizes[-1])) != resizes[-1]:
            resizes = (size,)
            yield self._plan(video, frames, resizes)
        items = math.ceil(len(frames) / self.frames_per_item)
        while items := int(items * _REDUCTION):
            frames = self._frames(video, options, items * self.frames_per_item)
            yield self._plan(video, frames, resizes)
        yield from (self._plan(video, frames, (size,)) for size in smaller)

    def low_detail_plan(self, video: OpenedVideo, options: Options, max_rows: int) -> VideoPlan:
        frames = self._frames(video, options, _LOW_DETAIL_FRAMES)
        resizes = self.frame_sizes(video, len(frames), options)
        size = next(self.smaller_sizes(video, resizes[-1], max_rows), resizes[-1])
        return self._plan(video, frames, resizes if size == resizes[-1] else (size,))

    @classmethod
    def merge_options(cls, *levels: Options) -> dict[str, Any]:
        """Later levels win. Their `fps` replaces `num_frames`, and the reverse. Checks values."""
        merged: dict[str, Any] = {}
        for level in levels:
            given = {name: value for name, value in level.items() if value is not None}
            exclusive: set[str] = set() if cls.combines_fps_and_count else {"fps", "num_frames"}
            chosen = exclusive & given.keys()
            if len(chosen) > 1:
                raise RequestError("This model takes fps or num_frames for a video: give only one.")
            if chosen:
                merged = {name: merged[name] for name in merged if name not in exclusive}
            merged |= given
        if "fps" in merged:
            merged["fps"] = _checked_fps(merged["fps"])
        for name in ("num_frames", "max_frames"):
            count_option(merged, name, 1, MAX_FRAMES)
        flag_option(merged, "do_sample_frames", True)
        return merged

    def _frames(self, video: OpenedVideo, options: Options, most: int | None = None) -> list[int]:
        is_asked = "fps" in options or "num_frames" in options
        samples = options.get("do_sample_frames", is_asked or not video.is_sampled)
        frames = self.sample(video, options) if samples else range(video.count)
        most = min(most or len(frames), options.get("max_frames", len(frames)))
        if most < len(frames) and samples:
            whole_items = most - most % self.frames_per_item or most
            fewer = self.merge_options(options, {"num_frames": min(whole_items, MAX_FRAMES)})
            frames = self.sample(video, fewer)[:most]
        elif most < len(frames):
            frames = evenly_spaced(video.count, most)
        if len(frames) > MAX_FRAMES:
            raise RequestError(
                f"That takes {len(frames):,} of the video's frames, and the limit is "
                f"{MAX_FRAMES:,}: lower fps, or set max_frames in mm_processor_kwargs.",
                code=ErrorCode.VIDEO_TOO_LARGE,
            )
        return [min(int(number), video.count - 1) for number in frames]

    def _plan(self, video: OpenedVideo, frames: list[int], resizes: tuple[Size, ...]) -> VideoPlan:
        items = math.ceil(len(frames) / self.frames_per_item)
        return VideoPlan(
            frames=tuple(frames),
            resizes=resizes,
            item_rows=(self.rows_per_item(resizes[-1]),) * items,
            text=self.text(video, frames),
        )

    def _groups(self, frames: Sequence[int]) -> list[list[int]]:
        """Each item's frames. The last frame is repeated to fill its item."""
        size = self.frames_per_item
        padded = [*frames, *[frames[-1]] * (-len(frames) % size)]
        return [padded[start : start + size] for start in range(0, len(padded), size)]

    def _normalised(self, pixels: Pixels) -> Pixels:
        """The tower normalises 8-bit pixels as it does an image's, and video may differ."""
        if self._scale == self._config.pixel_scale:
            return pixels
        mean, std = np.array([self._scale.mean, self._scale.std], np.float32)
        return np.asarray((pixels / np.float32(255) - mean) / std)

    def _read_stored(self, scale: PixelScale, method: Image.Resampling) -> Config:
        """Reads what all of transformers' video processors share. The arguments are defaults."""
        stored = _video_processor_config(self._checkpoint)
        stored.expect(do_resize=True, do_center_crop=False)
        stored.expect_any("resample", *map(int, _FILTERS))
        self._filter = Image.Resampling(stored.get("resample", int(method)))
        self._scale = scale.updated(stored)
        return stored


def load_video_processor(family: FamilyProcessor[Any]) -> VideoProcessor:
    """Raises a `RequestError`, since a model that cannot take video still takes images."""
    name = architecture_name(family.checkpoint.config)
    if family.video_class is None:
        raise RequestError(
            f"This model, {name}, takes no video: {NO_VIDEO_ADVICE}.", code=ErrorCode.NO_VIDEO
        )
    try:
        processor: VideoProcessor = family.video_class(family)
    except ModelError as error:
        raise RequestError(
            f"This checkpoint of {name} cannot take video. {error}", code=ErrorCode.NO_VIDEO
        ) from None
    return processor


def evenly_spaced(total: int, count: int) -> list[int]:
    return list(np.linspace(0, total - 1, count).round().astype(int).tolist())


def stored_sampling(stored: Config, default: Options) -> Options:
    """The checkpoint's `num_frames` or else its `fps`, as options."""
    if stored.optional("num_frames", int) is not None:
        return {"num_frames": stored.size("num_frames")}
    return {"fps": fps} if (fps := stored.optional("fps", float)) else default


def _video_processor_config(checkpoint: Checkpoint) -> Config:
    """Where transformers looks, in order."""
    nested = checkpoint.read("processor_config.json", required=False).section("video_processor")
    beside = checkpoint.read("video_preprocessor_config.json", required=False)
    if nested.values:
        return nested
    return beside if beside.values else checkpoint.image_processor_config()


def _checked_fps(given: object) -> float:
    # qwen-vl-utils gives a list, with a rate for each video.
    is_list = isinstance(given, list | tuple) and given and all(n == given[0] for n in given)
    fps = given[0] if is_list else given  # type: ignore[index]
    if isinstance(fps, bool) or not isinstance(fps, Real) or not 1e-3 <= float(fps) <= 1000:
        raise RequestError(f"fps must be one number from 0.001 to 1000, not {given!r:.80}.")
    return float(fps)
