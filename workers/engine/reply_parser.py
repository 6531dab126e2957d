"""Splits a sequence's text into reasoning, answer and tool calls, as it is generated."""

import json
import secrets
import string
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import TypeVar

from foveate.processors.reply_format import CALL_ID, ArgumentTags, ReplyFormat
from foveate.processors.tools import CALL_ID_LENGTH, TOOL_NAME, Tool, ToolOffer
from foveate.workers.outputs import ToolCall
from foveate.workers.sampling.schemas import branches, value_as_json

_T = TypeVar("_T")
_Reader = Generator[None, None, _T]  # yields when it needs more text


@dataclass(slots=True)
class ReplyDelta:
    """What one token adds."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    is_reasoning_token: bool = False


class ReplyParser:
    """It also decides where the grammar applies, which keeps calls well-formed.

    A call may still be cut short, or be a structured answer that only starts like one.
    """

    def __init__(self, reply: ReplyFormat, start_grammar: Callable[[str], bool] | None) -> None:
        """`start_grammar` ends the grammar's wait. It takes text that is already generated and
        that the grammar must begin with, and returns False if that text has to be dropped.
        """
        self.in_reasoning = reply.starts_in_reasoning
        self.in_calls = False
        self.num_calls = 0
        self._reply = reply
        self._start_grammar = start_grammar
        self._buffer = ""
        self._is_last = False
        self._delta = ReplyDelta()
        self._reader = self._read()

    def push(self, text: str) -> ReplyDelta:
        self._delta = ReplyDelta(is_reasoning_token=self.in_reasoning)
        self._buffer += text
        next(self._reader, None)
        self._delta.is_reasoning_token |= self.in_reasoning
        return self._delta

    def finish(self, text: str) -> None:
        """Adds all that was held back to the last delta. A call may be incomplete."""
        self._is_last = True
        self._buffer += text
        next(self._reader, None)

    def _read(self) -> _Reader[None]:
        reply = self._reply
        if reply.reasoning and not self.in_reasoning:
            self.in_reasoning = yield from self._accept(reply.reasoning.start, after_space=True)
        if reply.reasoning and self.in_reasoning:
            yield from self._skip_space()
            yield from self._read_until(reply.reasoning.end, self._add_reasoning, trims=True)
            self.in_reasoning = False
            if reply.is_constrained:
                self._buffer = self._buffer.lstrip()
            else:
                yield from self._skip_space()
        if reply.is_constrained:
            self._begin_grammar()
        if reply.offer and (yield from self._find_calls(reply.offer)):
            self.in_calls = True
            yield from self._read_calls(reply.offer)
            return
        while True:
            self._add_text(self._take(len(self._buffer)))
            yield

    def _begin_grammar(self) -> None:
        if self._start_grammar and not self._is_last and not self._start_grammar(self._buffer):
            self._buffer = ""

    def _find_calls(self, offer: ToolOffer) -> _Reader[bool]:
        """Reads up to the first call's name."""
        form = self._reply.tool_format
        if offer.required:
            yield from self._accept(form.start)
            return True
        if self._reply.is_constrained:  # an answer in JSON may start as a call does
            for tool in offer.callable:
                if (yield from self._comes_next(form.start + tool.name + form.middle)):
                    return (yield from self._accept(form.start))
            return False
        if form.has_tag:
            found = yield from self._read_until(form.trigger, self._add_text, trims=True)
        else:
            found = yield from self._accept(form.trigger, after_space=True)
        if found:
            self._begin_grammar()
            yield from self._accept(form.start.removeprefix(form.trigger))
        return found

    def _read_calls(self, offer: ToolOffer) -> _Reader[None]:
        form = self._reply.tool_format
        tools = {tool.name: tool for tool in offer.callable}
        while True:
            while not self._buffer or TOOL_NAME.fullmatch(self._buffer):
                yield
            match = TOOL_NAME.match(self._buffer)
            if not match or not (tool := tools.get(self._take(match.end()))):
                return
            alphabet = string.ascii_letters + string.digits
            call_id = "".join(secrets.choice(alphabet) for _ in range(CALL_ID_LENGTH))
            self._delta.tool_calls.append(ToolCall(self.num_calls, call_id, tool.name))
            self.num_calls += 1
            if not (yield from self._accept(form.middle)):
                return
            if form.argument_tags:
                yield from self._read_tagged(tool, form.argument_tags)
            elif not (yield from self._comes_next("{")):
                return
            elif form.quote:
                yield from self._read_bare(form.quote)
            else:
                yield from self._read_json()
            if not form.between or not (yield from self._accept(form.between)):
                return

    def _read_json(self) -> _Reader[None]:
        depth = 0
        in_string = False
        is_escaped = False
        while True:
            for count, character in enumerate(self._buffer, 1):
                if in_string:
                    in_string = is_escaped or character != '"'
                    is_escaped = not is_escaped and character == "\\"
                    continue
                in_string = character == '"'
                depth += (character == "{") - (character == "}")
                if not depth:
                    self._add_arguments(self._take(count))
                    return
            self._add_arguments(self._take(len(self._buffer)))
            yield

    def _read_bare(self, quote: str) -> _Reader[None]:
        """Converts an object with bare keys to JSON."""
        brackets: list[str] = []
        while True:
            if (yield from self._accept(quote)):
                self._add_arguments('"')
                if not (yield from self._read_until(quote, self._add_to_string)):
                    return
                self._add_arguments('"')
            while not self._buffer:
                yield
            if self._is_last and quote.startswith(self._buffer):
                return
            character = self._take(1)
            self._add_arguments(", " if character == "," else character)
            if character in "{[":
                brackets.append(character)
            elif character in "}]":
                brackets.pop()
                if not brackets:
                    return
            may_be_key = character in "{," and brackets[-1] == "{"
            if may_be_key and not (yield from self._comes_next("}")):
                key: list[str] = []
                if not (yield from self._read_until(":", key.append)):
                    return
                self._add_arguments(json.dumps("".join(key), ensure_ascii=False) + ": ")

    def _read_tagged(self, tool: Tool, tags: ArgumentTags) -> _Reader[None]:
        """Converts the arguments to JSON. A string is passed on as it comes."""
        self._add_arguments("{")
        separator = ""
        while (yield from self._accept(tags.before_key)):
            pieces: list[str] = []
            if not (yield from self._read_until(tags.before_value, pieces.append)):
                return
            key = "".join(pieces)
            schema = tool.parameters.get("properties", {}).get(key, {})
            types = {branch["type"] for branch in branches(schema, tool.parameters)}
            self._add_arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            separator = ", "
            if types == {"string"}:
                self._add_arguments('"')
                is_whole = yield from self._read_until(tags.after_value, self._add_to_string)
                rest = '"'
            else:
                pieces.clear()
                is_whole = yield from self._read_until(tags.after_value, pieces.append)
                rest = value_as_json("".join(pieces), types)
            if not is_whole:
                return
            self._add_arguments(rest)
        if not tags.before_key.startswith(self._buffer):  # or the answer was cut short
            self._add_arguments("}")

    def _accept(self, literal: str, after_space: bool = False) -> _Reader[bool]:
        """Consumes `literal` if it comes next."""
        found = yield from self._comes_next(literal, after_space)
        if found:
            self._buffer = (self._buffer.lstrip() if after_space else self._buffer)[len(literal) :]
        return found

    def _comes_next(self, literal: str, after_space: bool = False) -> _Reader[bool]:
        while True:
            text = self._buffer.lstrip() if after_space else self._buffer
            pairs = zip(text, literal, strict=False)
            if not all(own == wanted or wanted in CALL_ID for own, wanted in pairs):
                return False
            if len(text) >= len(literal) or self._is_last:
                return len(text) >= len(literal)
            yield

    def _read_until(
        self, literal: str, emit: Callable[[str], None], trims: bool = False
    ) -> _Reader[bool]:
        """Emits the text before `literal`, and consumes both. `trims` drops space between them."""
        while True:
            before, found, after = self._buffer.partition(literal)
            if found or self._is_last:
                self._buffer = after
                emit(before.rstrip() if trims and found else before)
                return bool(found)
            lengths = range(len(literal) - 1, 0, -1)
            held = next((n for n in lengths if before.endswith(literal[:n])), 0)
            safe = before[: len(before) - held]
            emit(self._take(len(safe.rstrip() if trims else safe)))
            yield

    def _skip_space(self) -> _Reader[None]:
        while not self._buffer.strip() and not self._is_last:
            self._buffer = ""
            yield
        self._buffer = self._buffer.lstrip()

    def _take(self, count: int) -> str:
        taken = self._buffer[:count]
        self._buffer = self._buffer[count:]
        return taken

    def _add_text(self, text: str) -> None:
        self._delta.text += text

    def _add_reasoning(self, text: str) -> None:
        self._delta.reasoning += text

    def _add_to_string(self, text: str) -> None:
        self._add_arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    def _add_arguments(self, text: str) -> None:
        if text:
            self._delta.tool_calls.append(ToolCall(self.num_calls - 1, arguments=text))
