"""Validates the accepted forms of prompts and chat messages, and normalises them."""

from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any, cast, get_args

from foveate.models.errors import suggestion
from foveate.processors.errors import RequestError
from foveate.processors.labels import Level, is_ignorable
from foveate.processors.prompts import (
    FILE_ID_ADVICE,
    IMAGE_OPTIONS,
    PAGE_OPTIONS,
    REASONING_KEYS,
    VIDEO_OPTIONS,
    Chat,
    Detail,
    ImageInput,
    Message,
    Part,
    Prompt,
    VideoInput,
    file_url,
)
from foveate.processors.tools import parse_calls, short_call_id

_PROMPT_KEYS = (
    "prompt",
    "prompt_token_ids",
    "multi_modal_data",
    "mm_processor_kwargs",
    "detail",
    "pages",
    "dpi",
    "cache_salt",
    "add_special_tokens",
)
_KEY_HINTS = {
    "sampling_params": "Pass it as generate's second argument, one or one for each prompt.",
    "messages": "Use llm.chat(messages).",
    "image": "Write 'multi_modal_data': {'image': ...}.",
    "images": "Write 'multi_modal_data': {'image': [...]}.",
    "video": "Write 'multi_modal_data': {'video': ...}.",
}
_MESSAGE_HINTS = {
    "function_call": "Write it as tool_calls.",
    **dict.fromkeys(("image", "images"), "Give each image as a part of 'content'."),
    **dict.fromkeys(("video", "videos"), "Give each video as a part of 'content'."),
}
# For each type of text part, the key that holds the text.
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_ROLES = {"developer": "system"} | {role: role for role in ("system", "user", "assistant", "tool")}
_KEYS_BY_ROLE = {"assistant": ("tool_calls",), "tool": ("tool_call_id",)}
# For each type of image part, the keys that may hold the image.
_IMAGE_PARTS = {
    "image_url": ("image_url",),
    "input_image": ("image_url",),
    "image_pil": ("image_pil",),
    "image": ("image", "url", "path"),
    "file": ("file",),
}
_VIDEO_PARTS = {"video_url": ("video_url",), "video": ("video", "url", "path")}
# The keys that may hold one of OpenAI's objects, and the options that do not go inside it.
_OPTIONS_BESIDE: dict[str, tuple[str, ...]] = {
    "image_url": (*IMAGE_OPTIONS, *PAGE_OPTIONS),
    "file": (*IMAGE_OPTIONS, *PAGE_OPTIONS),
    "video_url": VIDEO_OPTIONS,
}


def parse_prompt(prompt: object) -> Prompt:
    if isinstance(prompt, str):
        return Prompt(content=check_text(prompt, "A prompt"))
    fields = as_mapping(prompt, "A prompt that is not a string")
    _check_keys(fields, _PROMPT_KEYS, "the prompt", _KEY_HINTS, "request")
    text = fields.get("prompt")
    token_ids = fields.get("prompt_token_ids")
    if (text is None) == (token_ids is None):
        raise RequestError("A prompt needs exactly one of 'prompt' and 'prompt_token_ids'.")
    media = as_mapping(fields.get("multi_modal_data"), "multi_modal_data")
    _check_keys(media, ("image", "video"), "multi_modal_data", level="request")
    sources = media.get("image")
    if not isinstance(sources, list | tuple):
        sources = [] if sources is None else [sources]
    detail = parse_detail(fields.get("detail"))
    add_special_tokens = fields.get("add_special_tokens")
    if not isinstance(add_special_tokens, bool | None):
        raise RequestError("'add_special_tokens' must be True or False.")
    return Prompt(
        content=_parse_token_ids(token_ids) if text is None else check_text(text, "'prompt'"),
        images=[
            ImageInput(source, detail, {}, *map(fields.get, PAGE_OPTIONS)) for source in sources
        ],
        videos=[] if media.get("video") is None else [VideoInput(media["video"], detail)],
        mm_processor_kwargs=as_mapping(fields.get("mm_processor_kwargs"), "mm_processor_kwargs"),
        cache_salt=check_text(fields.get("cache_salt") or "", "'cache_salt'"),
        add_special_tokens=add_special_tokens is not False,
    )


def parse_messages(chat: Chat) -> list[Message]:
    if not isinstance(chat.messages, list | tuple) or not chat.messages:
        raise RequestError("messages must be a list such as [{'role': 'user', 'content': 'Hi'}].")
    if chat.add_generation_prompt and chat.continue_final_message:
        raise RequestError("continue_final_message needs add_generation_prompt=False.")
    detail = parse_detail(chat.detail)
    return [_parse_message(as_mapping(message, "A message"), detail) for message in chat.messages]


def parse_detail(detail: object) -> Detail | None:
    if detail is not None and detail not in get_args(Detail):
        raise RequestError(f"detail must be 'auto', 'low' or 'high', not {detail!r}.")
    return cast(Detail | None, detail)


def as_mapping(value: object, name: str) -> Mapping[str, Any]:
    """Checks that `value` is a mapping. None counts as an empty one."""
    if value is not None and not isinstance(value, Mapping):
        raise RequestError(f"{name} must be a dict, not {type(value).__name__}.")
    return value or {}


def _parse_message(fields: Mapping[str, Any], detail: Detail | None) -> Message:
    role = fields.get("role")
    known = ("role", "content", "refusal", *_KEYS_BY_ROLE.get(str(role), ()))
    _check_keys(fields, known, "a message", _MESSAGE_HINTS)
    content = fields.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError(f"A message's role cannot be {role!r}. {suggestion(role, _ROLES)}")
    parts = [content] if isinstance(content, str) else [] if content is None else content
    # A reply may have been empty, but a user's missing content is a mistake.
    if not isinstance(parts, list | tuple) or (not parts and role == "user"):
        raise RequestError("A message's content must be a string, or a list of text and images.")
    if refusal := fields.get("refusal"):  # what the assistant said in place of an answer
        parts = [*parts, check_text(refusal, "A message's 'refusal'")]
    echoed = (fields.get(key) for key in REASONING_KEYS)
    reasoning = next((text for text in echoed if text and isinstance(text, str)), None)
    return Message(
        _ROLES[role],
        [_parse_part(part, detail) for part in parts] or [""],
        parse_calls(fields.get("tool_calls") or None),
        short_call_id(fields.get("tool_call_id") or "") if role == "tool" else None,
        reasoning and check_text(reasoning, "A message's reasoning"),
    )


def _parse_part(part: object, detail: Detail | None) -> Part:
    if isinstance(part, str):
        return check_text(part, "A message's text")
    fields = as_mapping(part, "A part of a message")
    part_type = fields.get("type") or next(
        (key for key in ("text", *_IMAGE_PARTS, *_VIDEO_PARTS) if fields.get(key) is not None), ""
    )
    if isinstance(part_type, str) and (key := TEXT_PARTS.get(part_type)):
        _check_keys(fields, ("type", key), "a text part")
        return check_text(fields.get(key), f"A text part's {key!r}")
    if isinstance(part_type, str) and part_type in _VIDEO_PARTS:
        return _parse_video(fields, part_type, detail)
    if isinstance(part_type, str) and part_type in _IMAGE_PARTS:
        return _parse_image(fields, part_type, detail)
    raise RequestError(
        f"Parts of type {part_type!r} are not supported: use 'text', 'image_url', "
        "'video_url' or 'file'."
    )


def _parse_image(fields: Mapping[str, Any], part_type: str, detail: Detail | None) -> ImageInput:
    keys = _IMAGE_PARTS[part_type]
    where = "a file part" if part_type == "file" else f"an {part_type} part"
    _check_keys(fields, ("type", "detail", *keys, *IMAGE_OPTIONS, *PAGE_OPTIONS), where)
    source, detail = _parse_source(fields, keys, detail, "An image")
    options = _not_null(fields, IMAGE_OPTIONS)
    return ImageInput(source, detail, options, fields.get("pages"), fields.get("dpi"))


def _parse_video(fields: Mapping[str, Any], part_type: str, detail: Detail | None) -> VideoInput:
    keys = _VIDEO_PARTS[part_type]
    _check_keys(fields, ("type", "detail", *keys, *VIDEO_OPTIONS), f"a {part_type} part")
    source, detail = _parse_source(fields, keys, detail, "A video")
    return VideoInput(source, detail, _not_null(fields, VIDEO_OPTIONS))


def _parse_source(
    fields: Mapping[str, Any], keys: Sequence[str], detail: Detail | None, name: str
) -> tuple[object, Detail | None]:
    """A part's image or video, which is under one of `keys`, and the most specific detail."""
    given = _not_null(fields, keys)
    if len(given) != 1:
        raise RequestError(f"{name} is missing or null: give one, under {keys[0]!r} in a chat.")
    key, source = given.popitem()
    detail = parse_detail(fields.get("detail")) or detail
    if key not in _OPTIONS_BESIDE or not isinstance(source, Mapping):
        return source, detail
    detail = parse_detail(source.get("detail")) or detail
    hints = dict.fromkeys(_OPTIONS_BESIDE[key], f"Put it in the part, beside {key!r}.")
    if key == "file":
        return _parse_file(source, hints), detail
    _check_keys(source, ("url", "detail"), key, hints)
    return source.get("url"), detail


def _not_null(fields: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: fields[key] for key in keys if fields.get(key) is not None}


def _parse_file(fields: Mapping[str, Any], hints: Mapping[str, str]) -> object:
    """OpenAI's file object. The format is read from the content, so the name has no effect."""
    if fields.get("file_id") is not None:
        raise RequestError(FILE_ID_ADVICE)
    _check_keys(fields, ("file_data", "filename", "detail"), "file", hints)
    if (data := fields.get("file_data")) is None:
        raise RequestError("A file part needs file_data: data:application/pdf;base64,<the base64>.")
    return file_url(data) if isinstance(data, str) else data


def check_text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise RequestError(f"{name} must be a string, not {type(value).__name__}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{name} has half a surrogate pair at character {error.start}: fix its encoding."
        ) from None
    return value


def _parse_token_ids(value: Any) -> list[int]:
    ids = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(ids, list | tuple) or not all(isinstance(n, Integral) for n in ids):
        raise RequestError("'prompt_token_ids' must be a flat list of integers.")
    return [int(token) for token in ids]


def _check_keys(
    fields: Mapping[str, Any],
    known: Collection[str],
    where: str,
    hints: Mapping[str, str] | None = None,
    level: Level = "message",
) -> None:
    for key, value in fields.items():
        if key not in known and not is_ignorable(key, value, level):
            hint = (hints or {}).get(key) or suggestion(key, known)
            raise RequestError(f"Unknown key {key!r} in {where}. {hint}")
