"""Prepares a conversation's tools, calls and results for the chat template."""

import functools
import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from foveate.processors import cost
from foveate.processors.chat.markers import Markers
from foveate.processors.errors import RequestError
from foveate.processors.prompt_parsing import as_mapping
from foveate.processors.prompts import Chat, Message, Part
from foveate.processors.reply_format import (
    PLAIN_TOOL_FORMAT,
    ReplyFormat,
    ToolFormat,
    find_reasoning_tags,
)
from foveate.processors.tokenizer import Tokenizer
from foveate.processors.tools import ToolOffer, parse_offer

logger = logging.getLogger(__name__)

_INSTRUCTION = (
    '\n\nAnswer with a call of a function, as {"name": ..., "arguments": {...}}. The functions:\n'
)


@dataclass(frozen=True, slots=True)
class ToolChat:
    """A chat as its template takes it. For a template without tools, they become plain text."""

    chat: Chat
    messages: list[Message]
    reply: ReplyFormat

    @classmethod
    def prepare(cls, chat: Chat, messages: list[Message], template: str, markers: Markers) -> Self:
        """The markers in the messages' parts must already be escaped."""
        offer = parse_offer(chat.tools, chat.tool_choice, chat.parallel_tool_calls)
        messages = [_escape_reasoning(message, markers.tokenizer) for message in messages]
        has_history = any(message.tool_calls or message.role == "tool" for message in messages)
        if not offer and not has_history:
            return cls(chat, messages, ReplyFormat())
        if offer and offer.required and chat.continue_final_message:
            raise RequestError("continue_final_message cannot be used with a required tool call.")
        tokenizer = markers.tokenizer
        tool_format = markers.tool_format(template)
        messages = [_escape_message(m, tool_format, tokenizer) for m in _with_tool_names(messages)]
        if tool_format:
            if offer:
                variables = as_mapping(chat.chat_template_kwargs, "chat_template_kwargs")
                tools = _escaped(offer.definitions, tokenizer)
                chat = replace(chat, chat_template_kwargs={**variables, "tools": tools})
            return cls(chat, messages, ReplyFormat(offer, tool_format))
        messages = _as_plain_messages(messages)
        if offer and offer.required:
            return cls(chat, _with_instruction(messages, offer, tokenizer), ReplyFormat(offer))
        if offer:
            _warn_once_about_tools()
        return cls(chat, messages, ReplyFormat(tools_ignored=bool(offer)))

    def reply_format(self, template: str, prompt: str) -> ReplyFormat | None:
        """None if the answer is only text. `prompt` is what the template wrote."""
        reply = self.reply
        system = (p for m in self.messages if m.role == "system" for p in m.parts)
        tags = find_reasoning_tags([template, *(part for part in system if isinstance(part, str))])
        ending = prompt.rstrip()
        starts_answer = self.chat.add_generation_prompt and self.chat.separates_reasoning
        if tags and starts_answer and not ending.endswith(tags.end):
            reply = replace(reply, reasoning=tags, starts_in_reasoning=ending.endswith(tags.start))
        return None if reply == ReplyFormat() else reply


@functools.cache
def _warn_once_about_tools() -> None:
    logger.warning(
        "A request offers tools, and the chat template has none, so the model answers without "
        "seeing them. Such outputs have tools_ignored set. Require a call with tool_choice, or "
        "give a chat_template that has tools."
    )


def _with_tool_names(messages: Sequence[Message]) -> Iterator[Message]:
    """Gives each result the name of its call.

    Some clients repeat ids, or send none. An id then means the latest message's calls, in order.
    """
    names_by_id: dict[str | None, list[str]] = {}
    for message in messages:
        latest: dict[str | None, list[str]] = defaultdict(list)
        for call in reversed(message.tool_calls):
            latest[call.id].append(call.name)
        names_by_id.update(latest)
        if names := names_by_id.get(message.tool_call_id):
            yield replace(message, tool_name=names.pop() if len(names) > 1 else names[0])
        else:
            yield message


def _escaped(value: Any, tokenizer: Tokenizer) -> Any:
    """Escapes every added token. What a tool returns must not be able to forge a call or a turn."""
    cost.charge(cost.SECONDS_PER_PART)
    if isinstance(value, str):
        cost.charge(len(value) * cost.SECONDS_PER_CHARACTER)
        return tokenizer.escape([value], lambda _: True)[0]
    if isinstance(value, dict):
        return {_escaped(key, tokenizer): _escaped(item, tokenizer) for key, item in value.items()}
    return [_escaped(item, tokenizer) for item in value] if isinstance(value, list) else value


def _escape_reasoning(message: Message, tokenizer: Tokenizer) -> Message:
    if not message.reasoning:
        return message
    return replace(message, reasoning=_escaped(message.reasoning, tokenizer))


def _escape_message(
    message: Message, tool_format: ToolFormat | None, tokenizer: Tokenizer
) -> Message:
    if message.role != "tool":
        calls = (c._replace(arguments=_escaped(c.arguments, tokenizer)) for c in message.tool_calls)
        return replace(message, tool_calls=tuple(calls))
    texts = [part for part in message.parts if isinstance(part, str)]
    escaped = iter(tokenizer.escape(texts, lambda _: True))
    parts = [next(escaped) if isinstance(part, str) else part for part in message.parts]
    as_text = bool(tool_format and tool_format.results_as_text) and len(texts) == len(parts)
    return replace(message, parts=parts, as_text=as_text)


def _as_plain_messages(messages: Sequence[Message]) -> list[Message]:
    """Results become the user's text. They share a message, since roles may have to alternate."""
    form = PLAIN_TOOL_FORMAT
    plain: list[Message] = []
    follows_result = False
    for message in messages:
        parts: list[Part] = list(message.parts)
        for call in message.tool_calls:
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            space = "\n" if parts != [""] else ""
            parts.append(space + form.start + call.name + form.middle + arguments + form.end)
        is_result = message.role == "tool"
        if is_result:
            parts.insert(0, f"The result of {message.tool_name or 'the call'}: ")
        role = "user" if is_result else message.role
        if follows_result and role == "user":
            plain[-1].parts.extend(["\n", *parts])
        else:
            plain.append(Message(role, parts, reasoning=message.reasoning))
        follows_result = is_result
    return plain


def _with_instruction(
    messages: list[Message], offer: ToolOffer, tokenizer: Tokenizer
) -> list[Message]:
    names = {tool.name for tool in offer.callable}
    functions = [tool["function"] for tool in offer.definitions]
    lines = (json.dumps(one, ensure_ascii=False) for one in functions if one["name"] in names)
    text = _INSTRUCTION + _escaped("\n".join(lines), tokenizer)
    if messages[-1].role != "user":
        return [*messages, Message("user", [text.lstrip()])]
    return [*messages[:-1], replace(messages[-1], parts=[*messages[-1].parts, text])]
