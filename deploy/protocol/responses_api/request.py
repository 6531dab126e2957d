"""The body of `/v1/responses`, and its conversion to a chat request."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, ValidationError, model_validator

from foveate.deploy.protocol.errors import first_error
from foveate.deploy.protocol.fields import Fields
from foveate.deploy.protocol.replies import Json
from foveate.deploy.protocol.requests import MAX_MESSAGES, Body, ChatRequest, Effort, Sources
from foveate.processors.prompts import FILE_ID_ADVICE, PromptInput

_NO_STATE = "Foveate stores no responses, so it cannot take {}: {}."
_SEND_HISTORY = "send the earlier items in input"
_LOGPROBS = "message.output_text.logprobs"
# Fields that mean the same in a chat request.
_SHARED = (
    *("model", "stream", "temperature", "top_p", "top_logprobs", "parallel_tool_calls"),
    *("prompt_cache_key", "request_id", "cache_salt", "chat_template_kwargs"),
    *("mm_processor_kwargs", "seed", "stop", "top_k", "repetition_penalty"),
    *("presence_penalty", "frequency_penalty", "logit_bias"),
)


class Reasoning(Fields):
    # The whole reasoning is returned, so no summary is written.
    unsupported: ClassVar = dict.fromkeys(("summary", "generate_summary"), ("auto",))

    effort: Effort | None = None


class Text(Fields):
    unsupported: ClassVar = {"verbosity": ("medium",)}

    format: Json = Field(default_factory=lambda: {"type": "text"})


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesRequest(Body):
    unsupported: ClassVar = {
        "truncation": ("disabled",),
        "context_management": ([],),
        "stream_options": ({}, {"include_obfuscation": False}),
        **dict.fromkeys(("store", "background"), (False,)),
        **dict.fromkeys(("max_tool_calls", "moderation"), ()),
    }
    replaced: ClassVar = {
        "previous_response_id": _NO_STATE.format("previous_response_id", _SEND_HISTORY),
        "conversation": _NO_STATE.format("conversation", _SEND_HISTORY),
        "prompt": _NO_STATE.format("a stored prompt", "send instructions"),
        "store": _NO_STATE.format("store=true", "leave it out"),
        "background": _NO_STATE.format("background=true", "leave it out, or stream"),
        "messages": "For messages, write input.",
        "max_tokens": "For max_tokens, write max_output_tokens.",
        "response_format": "For response_format, write text: {'format': ...}.",
    }

    input: Annotated[
        list[Json],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_as_items, json_schema_input_type=str | list[Json]),
    ]
    instructions: str | None = None
    max_output_tokens: Annotated[int | None, Field(ge=1)] = None
    text: Text = Field(default_factory=Text)
    reasoning: Reasoning | None = None
    tools: list[Json] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    # Reasoning is returned as text, which can be sent back, so nothing is encrypted.
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field(
        default_factory=list
    )
    metadata: dict[str, str] | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: int | None = None
    prompt_cache_key: str | None = None
    # vLLM's extra fields.
    request_id: str | None = None
    cache_salt: str | None = None
    chat_template_kwargs: Json | None = None
    mm_processor_kwargs: Json | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None

    _chat: ChatRequest = PrivateAttr()

    @model_validator(mode="after")
    def _convert(self) -> Self:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            _add_item(messages, item)
        fields = {name: getattr(self, name) for name in _SHARED} | {
            "messages": messages,
            "max_tokens": self.max_output_tokens,
            "logprobs": _LOGPROBS in self.include or bool(self.top_logprobs),
            "response_format": _nested(self.text.format, "json_schema"),
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "tools": [_nested(tool, "function") for tool in self.tools],
            "tool_choice": _tool_choice(self.tool_choice),
        }
        try:
            self._chat = ChatRequest.model_validate(fields)
        except ValidationError as error:
            raise ValueError(first_error(error)[1].replace("messages[", "message [", 1)) from None
        return self

    @property
    def resolved(self) -> ChatRequest:
        return self._chat

    def prompts(self, sources: Sources) -> list[PromptInput]:
        return self._chat.prompts(sources)


def _without(fields: Json, *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names}


def _nested(given: Any, kind: str) -> Any:
    """Chat completions keep the fields of a tool or a format under the name of its type."""
    if not isinstance(given, dict) or given.get("type") != kind:
        return given
    fields = {name: value for name, value in _without(given, "type").items() if value is not None}
    if kind in fields:
        raise ValueError(f"In /v1/responses, put the fields of {kind!r} beside 'type'.")
    return {"type": kind, kind: fields}


def _tool_choice(choice: str | Json) -> Any:
    if isinstance(choice, dict) and isinstance(tools := choice.get("tools"), list):
        nested = [_nested(tool, "function") for tool in tools]
        return _nested(choice | {"tools": nested}, "allowed_tools")
    return _nested(choice, "function")


def _add_item(messages: list[Json], item: Json) -> None:
    """A reply's reasoning, message and calls are separate items, and become one message."""
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    last = messages[-1] if messages and messages[-1].get("role") == "assistant" else None
    if kind == "message":
        message = _without(item, "phase") | {"content": _content(item.get("content"))}
        if last and last.keys() == {"role", "reasoning"} and item.get("role") == "assistant":
            last |= message
        else:
            messages.append(message)
    elif kind == "reasoning":
        parts = item.get("content") or []
        if not isinstance(parts, list) or not all(map(_has_text, parts)):
            raise ValueError("The content of a reasoning item must be a list of parts with text.")
        if text := "".join(part["text"] for part in parts):
            messages.append({"role": "assistant", "reasoning": text})
    elif kind == "function_call":
        if last is None:
            last = {"role": "assistant"}
            messages.append(last)
        function = {"name": item.get("name"), "arguments": item.get("arguments")}
        calls = last.setdefault("tool_calls", [])
        if not isinstance(calls, list):
            raise ValueError("Give each call as an item of type 'function_call'.")
        calls.append({"id": item.get("call_id"), "type": "function", "function": function})
    elif kind == "function_call_output":
        content = _content(item.get("output"))
        messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
    elif kind == "item_reference":
        raise ValueError(_NO_STATE.format("an item_reference", "send the item, with its role"))
    else:
        raise ValueError(
            f"Foveate does not support items of type {kind!r:.80}: send 'message', 'reasoning', "
            "'function_call' or 'function_call_output'."
        )


def _has_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _content(given: Any) -> Any:
    return [_part(part) for part in given] if isinstance(given, list) else given


def _part(part: Any) -> Any:
    if not isinstance(part, dict) or part.get("type") not in ("input_image", "input_file"):
        return part
    if part.get("file_id") is not None:
        raise ValueError(FILE_ID_ADVICE)
    keys = ("image_url",) if part["type"] == "input_image" else ("file_data", "file_url")
    sources = [part[key] for key in keys if part.get(key) is not None]
    if len(sources) != 1:
        raise ValueError(f"A part of type {part['type']!r} needs {' or '.join(keys)}.")
    kind, key = ("image_url", "url") if part["type"] == "input_image" else ("file", "file_data")
    source = {key: sources[0], "detail": part.get("detail")}
    return _without(part, *keys, "detail") | {"type": kind, kind: source}
