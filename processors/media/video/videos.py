"""Opens a video from any source: a file, or frames that the caller has already decoded."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
from PIL import Image

from foveate.models.errors import suggestion
from foveate.processors import cost
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.layout import Pixels, Size
from foveate.processors.media.admission import charge_opening
from foveate.processors.media.cache import MediaCache
from foveate.processors.media.decoding.colour import array_to_rgb, channels_last, find_full_scale
from foveate.processors.media.images import OpenedImage, open_image
from foveate.processors.media.sources import (
    EncodedImage,
    ImageLimits,
    is_file,
    resolve_source,
    unwrap,
)
from foveate.processors.media.video.deadline import VideoDeadline
from foveate.processors.media.video_formats import is_video

MAX_FRAMES = 2**14  # that a caller may give, or ask for
_DEFAULT_FPS = 24.0  # transformers', for frames that come with no metadata
_FRAMES_URL = "data:video/jpeg;base64,"  # vLLM's: each frame's base64, with commas between
_METADATA_KEYS = (
    *("fps", "duration", "total_num_frames", "frames_indices", "do_sample_frames"),
    *("width", "height", "video_backend"),  # these change nothing
)


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class OpenedVideo:
    """A video's `count` available frames, which may be a sample of a longer original."""

    size: Size  # upright, and with square pixels
    count: int
    fps: float  # this and the next three describe the original
    duration: float
    total_frames: int
    indices: Sequence[int]  # of each available frame
    has_rate: bool = True  # False if `fps` is only a default
    is_sampled: bool = False  # if so, all frames are used unless the request says otherwise
    frames: Callable[[Sequence[int]], Iterator[Pixels]]  # takes ascending, distinct numbers
    decode_bytes: int
    decode_seconds: Callable[[Sequence[int]], float]  # an estimate
    content_key: Callable[[], Hashable]  # None if the frames are not worth caching

    @property
    def rate(self) -> float:
        """Available frames per second."""
        return self.fps if self.count == self.total_frames else self.rate_of(self.count)

    def rate_of(self, count: int) -> float:
        return count / self.total_frames * self.fps

    def seconds(self, number: int) -> float:
        return self.indices[number] / self.fps

    def at_rate(self, fps: float) -> "OpenedVideo":
        """For frames without metadata, whose rate the request gives."""
        return replace(self, fps=fps, duration=self.indices[-1] / fps, has_rate=True)


def split_videos(given: object) -> list[object]:
    """A list holds several videos, unless its items are the frames of one."""
    if given is None:
        return []
    if not isinstance(given, list | tuple) or _is_pair(given):
        return [given]
    return list(given) if not given or any(map(_is_whole_video, given)) else [given]


def frame_files(source: object) -> list[object] | None:
    """The items of a video that is a list of frames."""
    frames = source[0] if isinstance(source, list | tuple) and _is_pair(source) else source
    return list(frames) if isinstance(frames, list | tuple) else None


def with_frame_files(source: Any, frames: list[object]) -> object:
    return (frames, source[1]) if _is_pair(source) else frames


def open_video(source: Any, limits: ImageLimits, cache: MediaCache) -> OpenedVideo:
    """Decodes at most one frame."""
    metadata = None
    if _is_pair(source):
        source, metadata = source
    source = unwrap(source)
    if isinstance(source, str) and source[: len(_FRAMES_URL)].lower() == _FRAMES_URL:
        pieces = source[len(_FRAMES_URL) :].split(",", MAX_FRAMES)
        source = [f"data:image/jpeg;base64,{piece}" for piece in pieces]
    if is_file(source):
        if metadata:
            raise RequestError("A video file has its own metadata: give the file alone.")
        charge_opening([source])
        return _from_file(resolve_source(source, limits, "video"), limits, cache)
    if hasattr(source, "__array__") and (source := np.asarray(source)).ndim != 4:
        raise RequestError(
            f"An array with shape {source.shape} is not a video: give [frames, height, width, 3]."
        )
    if not isinstance(source, list | tuple | np.ndarray):
        raise RequestError(
            "A video must be a path, a URL, bytes, an array or a list of frames, not "
            f"{'null' if source is None else type(source).__name__}."
        )
    video = _from_frames(source, limits)
    return video if metadata is None else _with_metadata(video, metadata)


def first_frame(source: object, limits: ImageLimits) -> OpenedImage:
    """As an image, for a preview."""
    video = open_video(source, limits, MediaCache(0))

    def decode() -> Image.Image:
        (frame,) = video.frames([0])
        return Image.fromarray(frame)

    return OpenedImage("the video", video.size, decode, video.decode_bytes)


def _is_pair(given: object) -> bool:
    """vLLM's (frames, metadata). A dict with bytes or a path is Hugging Face's form of a file."""
    if not isinstance(given, list | tuple) or len(given) != 2:
        return False
    if isinstance(given[1], Mapping):
        return not {"bytes", "path"} & set(given[1])
    return given[1] is None and isinstance(given, tuple)


def _is_whole_video(item: object) -> bool:
    if isinstance(item, list | tuple) or getattr(item, "ndim", 0) == 4:
        return True
    return is_video(item)


def _from_file(file: EncodedImage, limits: ImageLimits, cache: MediaCache) -> OpenedVideo:
    from foveate.processors.media.video.container import VideoFile  # PyAV is slow to import

    # A file on disk is known by its inode and time, since hashing it would read it all.
    is_on_disk = not isinstance(file.content, bytes)
    key = file.version() if is_on_disk else file.digest()
    reader = VideoFile(file, limits)
    read_seconds = cost.SECONDS_PER_VIDEO + file.size() * cost.SECONDS_PER_VIDEO_BYTE
    if ("index", key) not in cache:
        cost.charge(read_seconds)
    index = cache.get(("index", key) if cache.capacity else None, reader.read_index)
    if index.decode_bytes > limits.memory_bytes:
        raise RequestError(
            f"Cannot read {file.name}: decoding it takes {index.decode_bytes:,} bytes of memory, "
            f"and the limit is {limits.memory_bytes:,}. Shrink it, or raise image_memory_bytes.",
            code=ErrorCode.VIDEO_TOO_LARGE,
        )

    def frames(numbers: Sequence[int]) -> Iterator[Pixels]:
        if is_on_disk and file.version() != key:
            raise RequestError(f"{file.name} changed while it was read: try it again.")
        return reader.frames(index, numbers)

    def decode_seconds(numbers: Sequence[int]) -> float:
        spans = index.packets[numbers] - index.key_packets[numbers] + 1
        decoded = min(int(spans.sum()), len(index.packets))
        each = decoded * cost.SECONDS_PER_VIDEO_PIXEL + len(numbers) * cost.SECONDS_PER_PIXEL
        return read_seconds + each * math.prod(index.size)

    count = len(index.packets)
    return OpenedVideo(
        size=index.size,
        count=count,
        fps=float(index.fps),
        duration=float(count / index.fps),
        total_frames=count,
        indices=range(count),
        frames=frames,
        decode_bytes=index.decode_bytes,
        decode_seconds=decode_seconds,
        content_key=file.version if is_on_disk else lambda: key,
    )


def _from_frames(sources: Any, limits: ImageLimits) -> OpenedVideo:
    if not 1 <= len(sources) <= MAX_FRAMES:
        raise RequestError(f"A video must have 1 to {MAX_FRAMES:,} frames, not {len(sources):,}.")
    cost.charge(len(sources) * cost.SECONDS_PER_FRAME)
    charge_opening(sources)
    deadline = VideoDeadline("the video", limits)
    images: list[OpenedImage] = []
    for source in sources:
        deadline.check()
        images.append(open_image(source, limits))
    size = images[0].size
    width, height = size
    if other := next((image.size for image in images if image.size != size), None):
        raise RequestError(
            f"A video's frames must have one size, not {width}x{height} and {other[0]}x{other[1]}: "
            "resize them, or send them as images."
        )
    if width * height > limits.video_pixels:
        raise RequestError(
            f"The video's frames are {width}x{height}, over the limit of {limits.video_pixels:,} "
            "pixels: shrink them, or raise max_video_pixels.",
            code=ErrorCode.VIDEO_TOO_LARGE,
        )

    def frames(numbers: Sequence[int]) -> Iterator[Pixels]:
        # Judged alone, a dark frame of floats up to 255 would pass for one of floats up to 1.
        floats = _float_frames(sources)
        white = find_full_scale(floats.values()) if floats else None
        for number in numbers:
            deadline.check()
            is_float = number in floats
            image = array_to_rgb(floats[number], white) if is_float else images[number].decode()
            yield np.asarray(image)

    return OpenedVideo(
        size=size,
        count=len(images),
        fps=_DEFAULT_FPS,
        duration=(len(images) - 1) / _DEFAULT_FPS,
        total_frames=len(images),
        indices=range(len(images)),
        has_rate=False,
        is_sampled=True,
        frames=frames,
        decode_bytes=max(image.decode_bytes for image in images),
        decode_seconds=lambda numbers: len(numbers) * width * height * cost.SECONDS_PER_PIXEL,
        content_key=lambda: None,
    )


def _float_frames(sources: Iterable[object]) -> dict[int, Pixels]:
    """The frames that are arrays of floats, by their numbers."""
    arrays = {n: np.asarray(one) for n, one in enumerate(sources) if hasattr(one, "__array__")}
    return {n: channels_last(array) for n, array in arrays.items() if array.dtype.kind == "f"}


def _with_metadata(video: OpenedVideo, given: Mapping[str, Any]) -> OpenedVideo:
    """Takes transformers' `VideoMetadata`, or vLLM's dict of the same keys."""
    metadata = {key: given[key] for key in given if given[key] is not None}
    if dataclasses.is_dataclass(given):  # a later transformers may add fields
        metadata = {key: value for key, value in metadata.items() if key in _METADATA_KEYS}
    for key in metadata:
        if key not in _METADATA_KEYS:
            hint = suggestion(key, _METADATA_KEYS)
            raise RequestError(f"Unknown key {key!r} in a video's metadata. {hint}")
    indices = _frame_indices(metadata.get("frames_indices"), video.count)
    least = indices[-1] + 1 if indices else video.count
    total = int(_number(metadata, "total_num_frames", least, least))
    is_whole = indices is None and total == video.count
    samples = metadata.get("do_sample_frames", is_whole and "fps" in metadata)
    if not isinstance(samples, bool):
        raise RequestError("do_sample_frames in a video's metadata must be True or False.")
    indices = indices or np.linspace(0, total - 1, video.count).round().astype(int).tolist()
    stated_duration = _number(metadata, "duration", 0, 0)
    fps = _number(metadata, "fps", total / stated_duration if stated_duration else video.fps, 1e-3)
    return replace(
        video,
        fps=fps,
        duration=stated_duration or (total if samples else indices[-1]) / fps,
        total_frames=total,
        indices=indices,
        has_rate="fps" in metadata or stated_duration > 0,
        is_sampled=not samples,
    )


def _number(metadata: Mapping[str, Any], key: str, default: float, least: float) -> float:
    value = metadata.get(key, default)
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= 1e9:
        raise RequestError(
            f"{key} in a video's metadata must be a number of at least {least:g}, not "
            f"{value!r:.80}."
        )
    return float(value)


def _frame_indices(given: Any, count: int) -> list[int] | None:
    if given is None:
        return None
    indices = given.tolist() if hasattr(given, "tolist") else given
    is_list = isinstance(indices, list | tuple | range) and len(indices) == count
    if not is_list or not all(isinstance(n, Integral) and 0 <= int(n) < 1e9 for n in indices):
        raise RequestError(
            f"frames_indices in a video's metadata must be {count} whole numbers, one for each "
            "frame."
        )
    if list(indices) != sorted(indices):
        raise RequestError("frames_indices in a video's metadata must ascend: sort the frames.")
    return [int(index) for index in indices]
