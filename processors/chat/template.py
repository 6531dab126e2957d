"""Loads chat templates, and applies them to messages."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from foveate.models.errors import ModelError
from foveate.models.loading.checkpoint import Checkpoint
from foveate.processors.chat import jinja
from foveate.processors.errors import RequestError
from foveate.processors.prompt_parsing import as_mapping
from foveate.processors.prompts import Chat, Message, VideoInput

TemplateMessages = list[dict[str, Any]]
MessageFormatter = Callable[[Sequence[Message]], TemplateMessages]
# The files that may hold a template, in transformers' order of precedence.
_JINJA_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/default.jinja")
_PROCESSOR_TEMPLATES = ("processor_config.json", "chat_template.json", *_JINJA_TEMPLATES)
_TOKENIZER_TEMPLATES = (*_JINJA_TEMPLATES[::-1], "tokenizer_config.json")
# Two Unicode noncharacters. With continue_final_message, the prompt is cut where they appear.
_END_OF_FINAL_MESSAGE = "\ufdd4\ufded"


def stored_template(checkpoint: Checkpoint, tokenizer_first: bool = False) -> str | None:
    """The checkpoint's template, as transformers' processor or else its tokenizer picks it."""
    names = (*_PROCESSOR_TEMPLATES, *_TOKENIZER_TEMPLATES)
    for name in (*_TOKENIZER_TEMPLATES, *names) if tokenizer_first else names:
        if (template := _template_in(checkpoint, name)) is not None:
            return template
    return None


def _template_in(checkpoint: Checkpoint, name: str) -> str | None:
    path = checkpoint.folder / name
    if path.suffix == ".jinja":
        try:
            return path.read_text(encoding="utf-8") if path.is_file() else None
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read {path} ({error}): repair or fetch it again.") from None
    template = checkpoint.read(name, required=False).optional("chat_template", object)
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    if isinstance(template, dict):
        template = template.get("default")
    return template if isinstance(template, str) else None


def given_template(template: str | None) -> str | None:
    """Resolves the `chat_template` option, which is Jinja text or the path of a Jinja file."""
    if template is None or "{" in template:
        return template
    try:
        return Path(template).expanduser().read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise RequestError(
            f"chat_template is neither Jinja nor a readable file ({error})."
        ) from None


def as_parts(messages: Sequence[Message]) -> TemplateMessages:
    """Formats messages for templates that insert the image tags themselves."""
    return [{"role": message.role, "content": [*_content_parts(message)]} for message in messages]


def _content_parts(message: Message) -> Iterator[dict[str, str]]:
    """Adjacent texts are merged, because some templates read only a message's first text part."""
    for is_text, parts in itertools.groupby(message.parts, lambda part: isinstance(part, str)):
        if is_text:
            yield {"type": "text", "text": "".join(map(str, parts))}
        else:
            yield from ({"type": "video" if isinstance(p, VideoInput) else "image"} for p in parts)


@dataclass(frozen=True, slots=True)
class AsText:
    """Formats messages for templates that take strings."""

    image_tag: str  # replaces each image; any {number} in it becomes the image's number, from 1
    separator: str = ""  # between a message's parts

    def __call__(self, messages: Sequence[Message]) -> TemplateMessages:
        tags = (self.image_tag.replace("{number}", str(n)) for n in itertools.count(1))
        return [
            {
                "role": message.role,
                "content": self.separator.join(
                    part if isinstance(part, str) else next(tags) for part in message.parts
                ),
            }
            for message in messages
        ]


def apply_template(
    template: str,
    messages: Sequence[Message],
    format_messages: MessageFormatter,
    chat: Chat,
    named_tokens: dict[str, str],
) -> str:
    """`format_messages` converts the messages to the form that the template expects."""
    if not chat.continue_final_message:
        return _render(template, messages, format_messages, chat, named_tokens)
    *earlier, final = messages
    *parts, text = final.parts
    if not isinstance(text, str):
        raise RequestError("continue_final_message needs a last message that ends in text.")
    # As in transformers, the space shows whether the template trims the message.
    marked = replace(final, parts=[*parts, f"{text}{_END_OF_FINAL_MESSAGE} "])
    rendered = _render(template, [*earlier, marked], format_messages, chat, named_tokens)
    prompt, found, rest = rendered.partition(_END_OF_FINAL_MESSAGE)
    if not found:
        raise RequestError(
            "continue_final_message needs a chat template that writes the end of the last "
            "message: change that message, or give a chat_template."
        )
    return prompt if rest.startswith(" ") else prompt.rstrip()


def _render(
    template: str,
    messages: Sequence[Message],
    format_messages: MessageFormatter,
    chat: Chat,
    named_tokens: dict[str, str],
) -> str:
    variables: dict[str, Any] = {
        **named_tokens,
        **as_mapping(chat.chat_template_kwargs, "chat_template_kwargs"),
    }
    try:
        return jinja.render(
            template,
            messages=_with_extra_fields(format_messages(messages), messages),
            add_generation_prompt=chat.add_generation_prompt,
            **variables,
        )
    except Exception as error:  # a template can raise any exception
        # Many clients always send a system message, and some templates have no such role.
        kept = [message for message in messages if not _is_empty_system_message(message)]
        if 0 < len(kept) < len(messages):
            return _render(template, kept, format_messages, chat, named_tokens)
        raise RequestError(
            f"The chat template rejects this conversation ({error}): change the messages, or "
            "give a chat_template."
        ) from None


def _with_extra_fields(
    formatted: TemplateMessages, messages: Sequence[Message]
) -> TemplateMessages:
    if not any(message.extra_fields for message in messages):
        return formatted
    for fields, message in zip(formatted, messages, strict=True):
        fields |= message.extra_fields
        if message.as_text:
            fields["content"] = "".join(map(str, message.parts))
    return formatted


def _is_empty_system_message(message: Message) -> bool:
    is_blank = all(isinstance(part, str) and not part.strip() for part in message.parts)
    return message.role == "system" and is_blank
