"""The types of prompts and chat messages, before validation and after."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from foveate.processors.errors import RequestError
from foveate.processors.layout import ProcessedPrompt
from foveate.processors.reply_format import ReplyFormat
from foveate.processors.tools import PastCall

Detail = Literal["auto", "low", "high"]

REASONING_KEYS = ("reasoning", "reasoning_content")  # vLLM's name, and its earlier one
PAGE_OPTIONS = ("pages", "dpi")  # of a part that holds a document
FILE_ID_ADVICE = "Foveate stores no files, so it cannot take a file_id: send the file as file_data."
IMAGE_OPTIONS = ("min_pixels", "max_pixels")  # mm_processor_kwargs that an image part may set
VIDEO_OPTIONS = ("fps", "num_frames", "max_frames", *IMAGE_OPTIONS)


@dataclass(frozen=True, slots=True, kw_only=True)
class Chat:
    """A chat request before validation."""

    messages: Sequence[Mapping[str, Any]]
    chat_template: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    detail: Detail | None = None
    cache_salt: str | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    separates_reasoning: bool = False  # otherwise it is part of the text, and a grammar covers it


RawPrompt = str | Mapping[str, Any] | Chat
# A `ProcessedPrompt` must come from an identical processor, and must fit the context.
PromptInput = RawPrompt | ProcessedPrompt


@dataclass(frozen=True, slots=True)
class ImageInput:
    source: object
    detail: Detail | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    pages: object = None  # these two are checked when a document is replaced by its pages
    dpi: Any = None

    def check_options(self, known: Collection[str] = ()) -> None:
        if unknown := sorted(self.options.keys() - known):
            raise RequestError(
                f"Only a native Qwen-VL model takes {unknown[0]!r} in an image part: leave it out."
            )


@dataclass(frozen=True, slots=True)
class VideoInput:
    source: object
    detail: Detail | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def check_options(self, known: Collection[str]) -> None:
        if unknown := sorted(self.options.keys() - known):
            raise RequestError(f"This model takes no {unknown[0]!r} in a video part: leave it out.")


Part = str | ImageInput | VideoInput


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    parts: list[Part]
    tool_calls: tuple[PastCall, ...] = ()
    tool_call_id: str | None = None  # of the call that a tool's message answers
    reasoning: str | None = None
    as_text: bool = False  # the template gets the content as one string
    tool_name: str | None = None  # of the call that a tool's message answers

    @property
    def extra_fields(self) -> dict[str, Any]:
        """All but the role and the content, as transformers passes it to a template."""
        calls = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id_, name, arguments in self.tool_calls
        ]
        fields = {"tool_calls": calls, "tool_call_id": self.tool_call_id, "name": self.tool_name}
        fields |= dict.fromkeys(REASONING_KEYS, self.reasoning)
        return {key: value for key, value in fields.items() if value}


@dataclass(frozen=True, slots=True, kw_only=True)
class Prompt:
    content: str | list[int]
    images: list[ImageInput] = field(default_factory=list)
    # Until `read_prompt` has split them, one entry holds all of multi_modal_data's videos.
    videos: list[VideoInput] = field(default_factory=list)
    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    cache_salt: str = ""
    add_special_tokens: bool = True
    from_chat: bool = False
    reply: ReplyFormat | None = None


def file_url(data: str) -> str:
    """OpenAI's file_data is a data URL, or bare base64. A PDF's or TIFF's base64 becomes a URL."""
    is_base64 = data.startswith(("JVBERi0", "SUkqA", "SUkrA", "TU0AK"))
    return f"data:application/octet-stream;base64,{data}" if is_base64 else data


def as_part(source: object, **page_options: object) -> dict[str, Any]:
    """The part of a message for an image's source, or for a `VideoInput`."""
    if isinstance(source, VideoInput):
        return {"type": "video", "video": source.source, "detail": source.detail, **source.options}
    return {"type": "image", "image": source, **page_options}


def ask_about(
    images: Sequence[object],
    question: str,
    system: str | None = None,
    *,
    pages: str | None = None,
    dpi: float | None = None,
) -> Chat:
    """A chat of one user message, with the images and any `VideoInput` before the question."""
    parts = [as_part(image, pages=pages, dpi=dpi) for image in images]
    system_messages = [{"role": "system", "content": system}] if system else []
    return Chat(messages=[*system_messages, {"role": "user", "content": [*parts, question]}])
