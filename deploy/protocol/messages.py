"""The messages of a chat request."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from foveate.deploy.protocol.fields import Fields
from foveate.processors.prompt_parsing import TEXT_PARTS
from foveate.processors.prompts import (
    FILE_ID_ADVICE,
    IMAGE_OPTIONS,
    PAGE_OPTIONS,
    VIDEO_OPTIONS,
    file_url,
)

_MAX_PARTS = 4096
_MAX_FRAMES = 1024  # in a list of URLs
_MEDIA_OPTIONS = {  # by the part's type
    **dict.fromkeys(("image_url", "file"), frozenset((*IMAGE_OPTIONS, *PAGE_OPTIONS))),
    **dict.fromkeys(("video_url", "video"), frozenset(VIDEO_OPTIONS)),
}
_CONTENT_KEYS = TEXT_PARTS | {name: name for name in _MEDIA_OPTIONS}


class MessageFields(Fields):
    level: ClassVar = "message"


class ImageUrl(MessageFields):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


class VideoUrl(ImageUrl):
    replaced: ClassVar = {
        name: f"Put {name!r} in the part, beside 'video_url'." for name in VIDEO_OPTIONS
    }


class File(MessageFields):
    replaced: ClassVar = {
        "file_id": FILE_ID_ADVICE,
        **{name: f"Put {name!r} in the part, beside 'file'." for name in PAGE_OPTIONS},
    }

    file_data: str
    filename: str | None = None  # the content decides the format
    detail: Literal["auto", "low", "high", "original"] | None = None


def _as_object(given: Any) -> Any:
    return {"url": given} if isinstance(given, str) else given


def _as_ranges(given: Any) -> Any:
    return str(given) if type(given) is int and given >= 0 else given


class Part(MessageFields):
    type: Literal[
        "text", "image_url", "file", "video_url", "video", "input_text", "output_text", "refusal"
    ]
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[ImageUrl | None, BeforeValidator(_as_object)] = None
    file: File | None = None
    video_url: Annotated[VideoUrl | None, BeforeValidator(_as_object)] = None
    # The URLs of its frames.
    video: Annotated[list[str] | None, Field(min_length=1, max_length=_MAX_FRAMES)] = None
    pages: Annotated[str | None, BeforeValidator(_as_ranges, json_schema_input_type=str | int)] = (
        None
    )
    dpi: float | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    fps: float | None = None
    num_frames: int | None = None
    max_frames: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_type(cls, given: Any) -> Any:
        if isinstance(given, str):
            return {"type": "text", "text": given}
        kind = given.get("type") if isinstance(given, dict) else None
        if isinstance(kind, str) and kind not in _CONTENT_KEYS:
            raise ValueError(
                f"Foveate does not support parts of type {kind[:80]!r}: send 'text', "
                "'image_url', 'video_url' or 'file'."
            )
        if kind == "video" and isinstance(url := given.get("video"), str):
            others = {key: value for key, value in given.items() if key != "video"}
            return {**others, "type": "video_url", "video_url": url}
        return given

    @model_validator(mode="after")
    def _check_fields_match_type(self) -> Self:
        key = _CONTENT_KEYS[self.type]
        options = _MEDIA_OPTIONS.get(self.type, ())
        others = self.model_fields_set - {"type", key, *options}
        if key not in self.model_fields_set or any(getattr(self, name) for name in others):
            raise ValueError(f"A part of type {self.type!r} must hold {key!r} and no more.")
        return self

    def for_engine(self, sources: dict[str, str | bytes]) -> str | dict[str, Any]:
        if self.type in TEXT_PARTS:
            return self.text or self.refusal or ""
        options = self.model_dump(include=set(_MEDIA_OPTIONS[self.type]), exclude_none=True)
        if (media := self.image_url or self.video_url) is None:
            return {"type": "video", "video": [sources[url] for url in self.video or ()], **options}
        kind = "image" if self.image_url else "video"
        detail = "high" if media.detail == "original" else media.detail
        return {"type": kind, kind: sources[media.url], "detail": detail, **options}


def _file_as_image(part: Part) -> Part:
    """A file is then checked and fetched as any image URL is."""
    if part.file is None:
        return part
    image_url = ImageUrl(url=file_url(part.file.file_data), detail=part.file.detail)
    return part.model_copy(update={"type": "image_url", "image_url": image_url, "file": None})


def _as_parts(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


class Message(MessageFields):
    unsupported: ClassVar = {"audio": ()}
    replaced: ClassVar = {"function_call": "For function_call, write tool_calls."}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[Annotated[Part, AfterValidator(_file_as_image)]],
        Field(max_length=_MAX_PARTS, fail_fast=True, default_factory=list),
        BeforeValidator(_as_parts, json_schema_input_type=str | list[Part | str]),
    ]
    refusal: str | None = None
    tool_calls: Annotated[list[dict[str, Any]] | None, Field(max_length=_MAX_PARTS)] = None
    tool_call_id: str | None = None
    # The chat template gets either as text. Other providers' objects are not read.
    reasoning: Any = None
    reasoning_content: Any = None

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.role == "user" and not self.content:
            raise ValueError("A user's message needs content: give a string or a list of parts.")
        return self

    def for_engine(self, sources: dict[str, str | bytes]) -> dict[str, Any]:
        parts = [part.for_engine(sources) for part in self.content]
        return {name: getattr(self, name) for name in self.model_fields_set} | {"content": parts}
