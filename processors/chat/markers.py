"""Finds a checkpoint's markers: the added tokens that delimit a turn or stand for an image.

Markers in a message's text are escaped. Other added tokens, such as task tokens, reach the model.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from foveate.processors.chat.template import MessageFormatter, apply_template
from foveate.processors.chat.tool_probe import derive_tool_format
from foveate.processors.errors import RequestError
from foveate.processors.prompts import Chat, ImageInput, Message
from foveate.processors.reply_format import ToolFormat
from foveate.processors.tokenizer import Tokenizer

SAMPLE_IMAGE_SIZE = (1200, 900)  # large enough to be split into tiles

# The names under which configs, tokenizers and processors state a marker, as text or as ids.
_MARKER_SETTING = re.compile(
    r"(\w+_)?(bos|eos|eot|sep|pad|turn|utterance|boi|eoi|img|image|vision|video|audio)"
    r"(_\w+)?_(token|tag)(_id|_ids|_index)?"
)
_SYSTEM = Message("system", ["a"])
_USER = Message("user", ["a"])
_SAMPLE_ANSWER = "a sample answer"
_ASSISTANT = Message("assistant", [_SAMPLE_ANSWER])
# Each ends with the user, because a template may open the last answer with a task token.
_SAMPLE_CONVERSATIONS = (
    [_USER, _ASSISTANT, _USER],
    [_SYSTEM, _USER],
    [Message("user", [ImageInput(None), "a"])],
)
_MAX_CACHED_TEMPLATES = 16


class Markers:
    """Looks for the markers only once a message holds an added token. Thread-safe."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: Sequence[Mapping[str, Any]],
        template: str | None,
        formatter_for: Callable[[str], MessageFormatter],
        sample_image_ids: Callable[[], Iterable[int]],
    ) -> None:
        """`settings` are the checkpoint's configs, and `template` is its own chat template.

        `sample_image_ids` returns the tokens of a prompt that is only an image.
        """
        self.tokenizer = tokenizer
        self.formatter_for = formatter_for
        self._settings = settings
        self._template = template
        self._sample_image_ids = sample_image_ids
        self._written_by = functools.lru_cache(_MAX_CACHED_TEMPLATES)(self._find_in_template)
        self.tool_format = functools.lru_cache(_MAX_CACHED_TEMPLATES)(self._find_tool_format)

    def escape(self, texts: Sequence[str], template: str) -> list[str]:
        """Escapes the checkpoint's markers, and those of the `template` in use."""

        def is_marker(token: str) -> bool:
            return (
                token in self._stated
                or token in self._written_by(template)
                or (self._template is not None and token in self._written_by(self._template))
                or token in self._around_images
            )

        return self.tokenizer.escape(texts, is_marker)

    @functools.cached_property
    def _stated(self) -> set[str | None]:
        return {
            self.tokenizer.control_tokens.get(value) if isinstance(value, int) else str(value)
            for settings in (self.tokenizer.named_tokens, *self._settings)
            for value in _marker_values(settings)
        }

    @functools.cached_property
    def _around_images(self) -> set[str]:
        """Includes tokens that differ only in their numbers, such as each tile's position."""
        tokens = self.tokenizer.control_tokens
        forms = {_without_numbers(tokens[n]) for n in set(self._sample_image_ids()) & tokens.keys()}
        return {token for token in tokens.values() if _without_numbers(token) in forms}

    def _find_in_template(self, template: str) -> set[str]:
        """The template is run, because it may build a marker from a role's name."""
        written = self._render_samples(template, add_generation_prompt=False)
        if _SAMPLE_ANSWER not in written:  # the template is for a single turn
            written = self._render_samples(template, add_generation_prompt=True) or template
        return {token for token in self.tokenizer.control_tokens.values() if token in written}

    def _find_tool_format(self, template: str) -> ToolFormat | None:
        format_messages = self.formatter_for(template)
        named_tokens = self.tokenizer.named_tokens

        def render(messages: Sequence[Message], tools: list[dict[str, Any]]) -> str:
            variables = {"tools": tools}
            chat = Chat(messages=(), add_generation_prompt=False, chat_template_kwargs=variables)
            return apply_template(template, messages, format_messages, chat, named_tokens)

        return derive_tool_format(render)

    def _render_samples(self, template: str, add_generation_prompt: bool) -> str:
        chat = Chat(messages=(), add_generation_prompt=add_generation_prompt)
        format_messages = self.formatter_for(template)
        named_tokens = self.tokenizer.named_tokens
        text = ""
        for messages in _SAMPLE_CONVERSATIONS:
            with contextlib.suppress(RequestError):  # not every template takes every role
                text += apply_template(template, messages, format_messages, chat, named_tokens)
        return text


def _marker_values(settings: Mapping[str, Any]) -> Iterator[object]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _marker_values(value)
        elif value is not None and _MARKER_SETTING.fullmatch(str(name)):
            yield from value if isinstance(value, list | tuple) else [value]


def _without_numbers(token: str) -> str:
    return re.sub(r"\d+", "0", token)
