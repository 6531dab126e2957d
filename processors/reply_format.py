"""How a model writes its reasoning and its tool calls, as plain data for the engine."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from foveate.processors.tools import CALL_ID_LENGTH, ToolOffer

CALL_ID = "\ufdd5" * CALL_ID_LENGTH  # in a `ToolFormat`, where the model writes an id of its own

_LEADING_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


class ReasoningTags(NamedTuple):
    start: str
    end: str


_REASONING_TAGS = (
    ReasoningTags("<think>", "</think>"),  # Qwen, GLM, InternVL
    ReasoningTags("[THINK]", "[/THINK]"),  # Mistral
    ReasoningTags("<|channel>thought", "<channel|>"),  # Gemma
    ReasoningTags("◁think▷", "◁/think▷"),  # Kimi
)


class ArgumentTags(NamedTuple):
    """Each argument is `before_key key before_value value after_value`. Strings have no quotes."""

    before_key: str
    before_value: str
    after_value: str


@dataclass(frozen=True, slots=True)
class ToolFormat:
    """Calls are `start name middle arguments`, then `between name middle arguments`, and `end`."""

    start: str
    middle: str
    end: str
    between: str | None  # None if a message holds only one call
    argument_tags: ArgumentTags | None = None  # None if the arguments are a JSON object
    quote: str | None = None  # if set, that object has bare keys, and this tag around each string
    results_as_text: bool = True  # the template takes a tool's result as a string, not as parts

    @property
    def has_tag(self) -> bool:
        """Without a tag, calls are told from text only at the start of an answer."""
        return bool(_LEADING_TAG.match(self.start))

    @property
    def trigger(self) -> str:
        """The beginning of `start` after which a call must follow."""
        tag = _LEADING_TAG.match(self.start)
        return tag[0] if tag else self.start.rstrip('" \n')

    @property
    def literals(self) -> list[str]:
        optional = [self.between, self.quote, *(self.argument_tags or ())]
        return [self.start, self.middle, self.end, *filter(None, optional)]


# For a model whose template has no tools.
PLAIN_TOOL_FORMAT = ToolFormat('{"name": "', '", "arguments": ', "}", '}\n{"name": "')


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    offer: ToolOffer | None = None
    tool_format: ToolFormat = PLAIN_TOOL_FORMAT
    reasoning: ReasoningTags | None = None  # None if this answer has none
    starts_in_reasoning: bool = False  # the prompt has opened it
    tools_ignored: bool = False  # they were only offered, and the template has none
    is_constrained: bool = False  # a grammar applies to all that follows the reasoning

    @property
    def literals(self) -> list[str]:
        return [*(self.reasoning or ()), *(self.tool_format.literals if self.offer else ())]

    def reasoning_id(self, added_tokens: Mapping[str, int]) -> int | None:
        """The added token with which the model opens its reasoning, if there is one."""
        start = self.reasoning.start if self.reasoning else ""
        return next((n for token, n in added_tokens.items() if start.startswith(token)), None)


def find_reasoning_tags(texts: Iterable[str]) -> ReasoningTags | None:
    """A model reasons if its template, or a system prompt, has the tag that ends reasoning."""
    return next((tags for text in texts for tags in _REASONING_TAGS if tags.end in text), None)
