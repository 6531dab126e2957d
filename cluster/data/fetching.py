"""Downloads a conversation's images ahead of the engine, whose few threads should not wait."""

from collections.abc import Callable
from dataclasses import replace

from foveate.cluster.storage import BUCKET_SCHEMES, Location, with_retries
from foveate.processors.errors import RequestError
from foveate.processors.media.sources import EncodedImage, download, scheme_of, without_secrets
from foveate.processors.prompts import Chat, ImageInput, parse_messages


def remote_url(source: object) -> str | None:
    if isinstance(source, dict) and not source.get("bytes"):  # as Hugging Face datasets have it
        source = source.get("path")
    if isinstance(source, str) and scheme_of(source) in ("http", "https", *BUCKET_SCHEMES):
        return source
    return None


def fetch(url: str, most_bytes: int) -> EncodedImage:
    """A result longer than `most_bytes` is cut off, and the image loader refuses it."""
    name = without_secrets(url)
    if scheme_of(url) not in BUCKET_SCHEMES:
        return EncodedImage(with_retries(lambda: download(url, most_bytes)), name)
    try:
        location = Location.parse(url)
        return EncodedImage(location.read(most_bytes + 1), str(location))
    except (OSError, ValueError) as error:
        raise RequestError(
            f"Cannot fetch {name} ({error}): check the URL and the credentials."
        ) from None


def has_remote_images(chat: Chat) -> bool:
    parts = (part for message in parse_messages(chat) for part in message.parts)
    return any(isinstance(part, ImageInput) and remote_url(part.source) for part in parts)


def with_fetched_images(chat: Chat, fetch_one: Callable[[str], EncodedImage]) -> Chat:
    def fetched(part: str | ImageInput) -> object:
        if isinstance(part, str):
            return part
        url = remote_url(part.source)
        image = fetch_one(url) if url else part.source
        return {"type": "image", "image": image, "detail": part.detail}

    messages = [{"role": m.role, "content": [*map(fetched, m.parts)]} for m in parse_messages(chat)]
    return replace(chat, messages=messages)
