"""Reads a cell that holds a conversation, in OpenAI's form or in LLaVA's and ShareGPT's."""

import json
import re
from collections.abc import Sequence
from typing import Any

from foveate.cluster.data.columns import without_nulls
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.prompts import VideoInput, as_part

Messages = list[dict[str, Any]]

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
IMAGE_KEYS = ("image", "image_url", "image_pil", "url", "path", "video", "video_url")
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
}
_IMAGE_MARKER = re.compile(r"\n?<image>\n?")
_ANY_MARKER = re.compile(r"\n?<(?:image|video)>\n?")


def read_messages(cell: object) -> Messages | None:
    """Returns None if the cell is not a list of dicts, or its JSON."""
    if isinstance(cell, str) and not cell.lstrip().startswith(("[", "{")):
        return None
    try:
        messages = without_nulls(json.loads(cell) if isinstance(cell, str) else cell)
    except (ValueError, RecursionError):
        return None
    # Hugging Face's `Sequence` feature stores a list of dicts as a dict of lists.
    if isinstance(messages, dict) and all(isinstance(own, list) for own in messages.values()):
        turns = zip(*messages.values(), strict=False)
        messages = [dict(zip(messages, turn, strict=True)) for turn in turns]
    is_list = isinstance(messages, list) and all(isinstance(item, dict) for item in messages)
    return messages if is_list else None


def read_conversation(cell: object) -> Messages | None:
    """For a cell that may also be a plain prompt, which can itself be JSON."""
    messages = read_messages(cell)
    is_chat = messages and all("role" in item or _is_sharegpt(item) for item in messages)
    return messages if is_chat else None


def is_sharegpt(messages: Messages) -> bool:
    return any(map(_is_sharegpt, messages))


def from_training_example(messages: Messages, images: Sequence[object] = ()) -> Messages:
    """Drops the reference answer at the end, and turns each `<image>` into an empty image part.

    If the row's `images` hold a video, `<video>` is such a marker too.
    """
    marker = _ANY_MARKER if any(isinstance(one, VideoInput) for one in images) else _IMAGE_MARKER
    messages = [_as_openai(message) for message in messages]
    while len(messages) > 1 and messages[-1].get("role") == "assistant":
        messages.pop()
    for message in messages:
        content = message.get("content")
        if isinstance(content, list) or (isinstance(content, str) and marker.search(content)):
            parts = content if isinstance(content, list) else [content]
            message["content"] = [piece for part in parts for piece in _split_at(marker, part)]
    return messages


def dict_parts(messages: Any) -> list[dict[str, Any]]:
    contents = (m["content"] for m in messages if isinstance(m.get("content"), list))
    return [part for content in contents for part in content if isinstance(part, dict)]


def has_image(part: dict[str, Any]) -> bool:
    return any(key in part for key in IMAGE_KEYS)


def insert_images(messages: Messages, images: list[object], always: bool) -> bool:
    """Fills the empty image parts, or else prepends the images to the first user message.

    Returns False if it did neither, since the messages have images of their own.
    """
    parts = dict_parts(messages)
    empty = (part for part in parts if not has_image(part))
    if placeholders := [part for part in empty if part.get("type") in ("image", "video")]:
        if len(placeholders) != len(images):
            raise RequestError(
                f"The row's messages have {len(placeholders)} empty image parts for its "
                f"{len(images)} images: give one for each.",
                code=ErrorCode.BAD_PARAMETERS if images else ErrorCode.EMPTY_CELL,
            )
        # Hugging Face data sets name each placeholder's image by its index.
        indices = [part.get("index") for part in placeholders]
        if all(number in indices for number in range(len(images))):
            placeholders.sort(key=lambda part: part["index"])
        for part, image in zip(placeholders, images, strict=True):
            is_video = part["type"] == "video" and not isinstance(image, VideoInput)
            filled = as_part(VideoInput(image) if is_video else image)
            part.update({key: value for key, value in filled.items() if key != "detail"})
    elif not always and any(map(has_image, parts)):
        return False
    elif images:
        first = next((m for m in messages if m.get("role") == "user"), None)
        if first is None:
            raise RequestError("The row's messages have none by the user, to take its images.")
        content = first.get("content", [])
        rest = content if isinstance(content, list) else [content]
        first["content"] = [*map(as_part, images), *rest]
    return True


def _is_sharegpt(message: dict[str, Any]) -> bool:
    return "from" in message and "role" not in message


def _as_openai(message: dict[str, Any]) -> dict[str, Any]:
    if _is_sharegpt(message):
        message = {"role": message["from"], "content": message.get("value")}
    speaker = str(message.get("role")).lower()
    return message | {"role": _SHAREGPT_ROLES.get(speaker, speaker)}


def _split_at(marker: re.Pattern[str], part: Any) -> list[Any]:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str) or not marker.search(text):
        return [part]
    first, *others = marker.split(text)
    pieces = [first, *(piece for rest in others for piece in ({"type": "image"}, rest))]
    return [piece for piece in pieces if piece]
