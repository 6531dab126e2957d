"""Decides which fields of a request cannot change its answer, and so are accepted and not read.

The server, `LLM` and batch rows all use this rule. Any other field that is not read is an error.
"""

from typing import Literal

# A "request" is a body or a prompt. A "message" is a message, or any object inside one.
Level = Literal["request", "message"]

_IDENTIFIERS = {"id", "uuid", "user", "metadata", "timestamp", "created"}
# Every prefix is cached, by its tokens and pixels.
_CACHE_HINTS = {
    "cache_control",
    "multi_modal_uuids",
    "prompt_cache_breakpoint",
    "prompt_cache_options",
    "prompt_cache_retention",
}
_REQUEST_LABELS = {
    "chat_id",
    "request_id",
    "safety_identifier",
    "service_tier",
    "session_id",
    "trace_id",
    "user_id",
}
_MESSAGE_LABELS = {"name", "index", "type", "status", "extras", "weight"}
_FILE_LABELS = {"filename", "format", "media_type", "mime_type"}  # the bytes decide the format
# What clients copy from a reply when they send it back as history.
_ECHOES = {
    "annotations",
    "citations",
    "finish_reason",
    "logprobs",
    "model",
    "parsed",
    "provider_specific_fields",
    "reasoning",
    "reasoning_content",
    "reasoning_details",
    "stop_reason",
    "thinking_blocks",
    "token_ids",
    "usage",
}
_LABELS = {
    "request": _IDENTIFIERS | _CACHE_HINTS | _REQUEST_LABELS,
    "message": _IDENTIFIERS | _CACHE_HINTS | _MESSAGE_LABELS | _FILE_LABELS | _ECHOES,
}
# Only in messages: in a request, names such as eos_token_id are settings.
_LABEL_SUFFIXES = ("_id", "_at", "_metadata")
_REFERENCES = {"file_id", "tool_call_id"}  # these stand for content


def is_ignorable(name: object, value: object, level: Level) -> bool:
    """Whether a field that is not read is null, a label, an echo, or empty in a message."""
    if value is None or name in _LABELS[level]:
        return True
    if level == "request":
        return False
    if isinstance(value, str | list | tuple | dict) and not value:
        return True
    return isinstance(name, str) and name.endswith(_LABEL_SUFFIXES) and name not in _REFERENCES
