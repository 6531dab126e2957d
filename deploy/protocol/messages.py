"""The messages of a chat request."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from foveate.deploy.protocol.fields import Fields

_MAX_PARTS = 4096


class ImageUrl(Fields):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


def _as_object(given: Any) -> Any:
    return {"url": given} if isinstance(given, str) else given


class Part(Fields):
    labels: ClassVar = ("cache_control", "prompt_cache_breakpoint")  # all prefixes are cached

    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: Annotated[ImageUrl | None, BeforeValidator(_as_object)] = None

    @model_validator(mode="before")
    @classmethod
    def _check_type(cls, given: Any) -> Any:
        kind = given.get("type") if isinstance(given, dict) else None
        if isinstance(kind, str) and kind not in ("text", "image_url"):
            raise ValueError(
                f"Foveate does not support parts of type {kind[:80]!r}: send 'text' or 'image_url'."
            )
        return given

    @model_validator(mode="after")
    def _check_fields_match_type(self) -> Self:
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"A part of type {self.type!r} must hold {self.type!r} and no more.")
        return self

    def for_engine(self, sources: dict[str, str | bytes]) -> str | dict[str, Any]:
        if self.image_url is None:
            return self.text or ""
        detail = "high" if self.image_url.detail == "original" else self.image_url.detail
        return {"type": "image", "image": sources[self.image_url.url], "detail": detail}


def _as_parts(given: Any) -> Any:
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


class Message(Fields):
    unsupported: ClassVar = {
        "tool_calls": ([],),
        "annotations": ([],),
        **dict.fromkeys(("tool_call_id", "function_call", "audio", "refusal"), ()),
    }
    labels: ClassVar = ("name",)

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[Part],
        Field(min_length=1, max_length=_MAX_PARTS),
        BeforeValidator(_as_parts, json_schema_input_type=str | list[Part]),
    ]

    @model_validator(mode="before")
    @classmethod
    def _reject_tool_roles(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("role") in ("tool", "function"):
            raise ValueError("Foveate does not support tools: leave out their messages.")
        return given
