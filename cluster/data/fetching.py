"""Downloads a row's remote media in advance, so that the engine's few threads do not block."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from foveate.cluster.storage import BUCKET_SCHEMES, RETRY_DELAYS, Location, SourceUnavailable
from foveate.processors.errors import ErrorCode, RequestError, TransientDownloadError
from foveate.processors.media.fetch_policy import FetchPolicy
from foveate.processors.media.pages import Page
from foveate.processors.media.sources import (
    EncodedImage,
    ImageLimits,
    download,
    redact_url,
    resolve_source,
    scheme_of,
)
from foveate.processors.media.video.videos import frame_files, with_frame_files
from foveate.processors.media.video_formats import is_video
from foveate.processors.prompt_parsing import parse_messages
from foveate.processors.prompts import Chat, Part, VideoInput, as_part

Fetch = Callable[[str, int], EncodedImage]

_POLICY = FetchPolicy(retry_delays=RETRY_DELAYS)
_CACHED_DOCUMENTS = 8


@dataclass(slots=True)
class _Download:
    lock: threading.Lock = field(default_factory=threading.Lock)
    file: EncodedImage | None = None


def remote_url(source: object) -> str | None:
    """The http(s) or bucket URL of an image source, if it has one."""
    if isinstance(source, Page):
        source = source.document
    if isinstance(source, dict) and not source.get("bytes"):  # the form of Hugging Face datasets
        source = source.get("path")
    if isinstance(source, str) and scheme_of(source) in ("http", "https", *BUCKET_SCHEMES):
        return source
    return None


def fetch(url: str, max_bytes: int, retry: bool = True) -> EncodedImage:
    """A result longer than `max_bytes` is truncated, and the image loader refuses it."""
    if scheme_of(url) not in BUCKET_SCHEMES:
        return download(url, max_bytes, _POLICY if retry else FetchPolicy())
    try:
        location = Location.parse(url)
        return EncodedImage(location.read(max_bytes + 1), str(location))
    except (OSError, ValueError) as error:
        kind = TransientDownloadError if isinstance(error, SourceUnavailable) else RequestError
        raise kind(
            f"Cannot fetch {redact_url(url)} ({error}): check the URL and the credentials.",
            code=ErrorCode.DOWNLOAD_FAILED,
        ) from None


def _fetched(source: Any, max_bytes: int, fetch: Fetch) -> Any:
    if (url := remote_url(source)) is None:
        return source
    if not isinstance(source, Page):
        return fetch(url, max_bytes)
    shared = _download_of(url, max_bytes)
    with shared.lock:
        shared.file = shared.file or fetch(url, max_bytes)
    return replace(source, document=shared.file)


@functools.lru_cache(_CACHED_DOCUMENTS)
def _download_of(url: str, max_bytes: int) -> _Download:
    """The pages of a document share one download."""
    return _Download()


def load_source(source: Any) -> Any:
    """Downloads or locates one file, with the default limits. Returns None if that fails."""
    limits = ImageLimits()
    limits = replace(limits, max_bytes=limits.video_bytes) if is_video(source) else limits
    try:
        source = _fetched(source, limits.max_bytes, fetch)
        if isinstance(source, Page):
            return replace(source, document=resolve_source(source.document, limits))
        return resolve_source(source, limits)
    except RequestError:
        return None


def image_sources(chat: Chat) -> list[Any]:
    """The sources of its images, its videos, and the frames of videos that are lists."""
    return [
        source
        for part in _parts(chat)
        if not isinstance(part, str)
        for source in (isinstance(part, VideoInput) and frame_files(part.source)) or [part.source]
    ]


def has_videos(chat: Chat) -> bool:
    return any(isinstance(part, VideoInput) for part in _parts(chat))


def _parts(chat: Chat) -> list[Part]:
    return [part for message in parse_messages(chat) for part in message.parts]


def has_remote_images(chat: Chat) -> bool:
    return any(map(remote_url, image_sources(chat)))


def with_fetched_images(chat: Chat, limits: ImageLimits, fetch: Fetch = fetch) -> Chat:
    """A copy of the chat in which each remote image or video is replaced by its bytes."""
    max_bytes = limits.max_bytes

    def fetch_video(source: object) -> object:
        if (frames := frame_files(source)) is None:
            return _fetched(source, limits.video_bytes, fetch)
        return with_frame_files(source, [_fetched(frame, max_bytes, fetch) for frame in frames])

    def fetch_part(part: Part) -> object:
        if isinstance(part, str):
            return part
        if isinstance(part, VideoInput):
            return as_part(replace(part, source=fetch_video(part.source)))
        return {
            "type": "image",
            "image": _fetched(part.source, max_bytes, fetch),
            "detail": part.detail,
            "pages": part.pages,
            "dpi": part.dpi,
            **part.options,
        }

    messages = [
        {"role": message.role, "content": [fetch_part(part) for part in message.parts]}
        | message.extra_fields
        for message in parse_messages(chat)
    ]
    return replace(chat, messages=messages)
