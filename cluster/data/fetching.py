"""Downloads a row's remote images in advance, so that the engine's few threads do not block."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from foveate.cluster.storage import BUCKET_SCHEMES, RETRY_DELAYS, Location, SourceUnavailable
from foveate.processors.errors import ErrorCode, RequestError, TransientDownloadError
from foveate.processors.media.fetch_policy import FetchPolicy
from foveate.processors.media.sources import (
    EncodedImage,
    ImageLimits,
    download,
    redact_url,
    resolve_source,
    scheme_of,
)
from foveate.processors.prompts import Chat, ImageInput, parse_messages

Fetch = Callable[[str, int], EncodedImage]

_POLICY = FetchPolicy(retry_delays=RETRY_DELAYS)


def remote_url(source: object) -> str | None:
    """The http(s) or bucket URL of an image source, if it has one."""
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


def load_source(source: Any) -> Any:
    """Downloads or locates one image, with the default limits. Returns None if that fails."""
    limits = ImageLimits()
    try:
        url = remote_url(source)
        return resolve_source(fetch(url, limits.max_bytes) if url else source, limits)
    except RequestError:
        return None


def image_sources(chat: Chat) -> list[Any]:
    parts = (part for message in parse_messages(chat) for part in message.parts)
    return [part.source for part in parts if isinstance(part, ImageInput)]


def has_remote_images(chat: Chat) -> bool:
    return any(map(remote_url, image_sources(chat)))


def with_fetched_images(chat: Chat, max_bytes: int, fetch: Fetch = fetch) -> Chat:
    """A copy of the chat in which each remote image is replaced by its bytes."""

    def fetch_part(part: str | ImageInput) -> object:
        if isinstance(part, str):
            return part
        url = remote_url(part.source)
        return {
            "type": "image",
            "image": fetch(url, max_bytes) if url else part.source,
            "detail": part.detail,
            **part.options,
        }

    messages = [
        {"role": message.role, "content": [fetch_part(part) for part in message.parts]}
        for message in parse_messages(chat)
    ]
    return replace(chat, messages=messages)
