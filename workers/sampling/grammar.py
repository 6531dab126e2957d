"""Structured output through llguidance: the tokens that a grammar allows next."""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from foveate.processors import cost
from foveate.processors.errors import RequestError
from foveate.processors.reply_format import ReplyFormat
from foveate.workers.config.structured_outputs import StructuredOutputsParams
from foveate.workers.sampling.grammar_check import convert_gbnf, is_tractable
from foveate.workers.sampling.grammar_vocabulary import GrammarVocabulary
from foveate.workers.sampling.schemas import forbid_additional_properties
from foveate.workers.sampling.tool_grammar import ToolGrammar

# Without a bound on whitespace, a model can write blank lines until its context is full.
_WHITESPACE = r"[ \t]?|\n[ \t]{0,20}"
_MAX_REASON_LENGTH = 300
_SECONDS_PER_TOKEN = 0.02  # an ordinary schema takes well under a millisecond
_COMPILE_SECONDS_PER_CHARACTER = 4e-5


@dataclass(slots=True)
class _TimeBudget:
    """CPU time left to a request's grammars. They run in the engine's thread, and block it."""

    seconds: float = 2.0


@dataclass(slots=True)
class Grammar:
    """One sequence's position in a grammar.

    It may wait, while the model reasons or has not begun a tool call. `start` ends that.
    """

    _matcher: Any
    _vocabulary: Any = None
    is_waiting: bool = False
    _waiting_bitmask: bytes | None = None  # excludes the stop tokens, if the grammar must follow
    _reasoning_id: int | None = None  # allowed as the first token, after which the grammar waits
    _budget: _TimeBudget = field(default_factory=_TimeBudget)

    def copy(self) -> Self:
        """For another sequence of the same request. The time budget stays shared."""
        return replace(self, _matcher=self._matcher.deep_copy())

    @property
    def may_end(self) -> bool:
        if self.is_waiting:
            return self._waiting_bitmask is None
        return bool(self._matcher.is_accepting())

    @property
    def must_end(self) -> bool:
        return not self.is_waiting and bool(self._matcher.is_stopped())

    def start(self, text: str) -> bool:
        """`text` is the end of the last token. Returns False if the grammar cannot begin so."""
        if not self.is_waiting:
            return True
        self.is_waiting = False
        token_ids = self._vocabulary.greedy_tokenize(text) if text else []
        if self._matcher.validate_tokens(token_ids) < len(token_ids):
            return False
        return bool(self._matcher.consume_tokens(token_ids))

    def advance(self, token_id: int) -> bytes | None:
        """Consumes a token, and returns the next bitmask."""
        self.is_waiting |= token_id == self._reasoning_id
        self._reasoning_id = None
        if self.is_waiting:
            return self._waiting_bitmask
        began = time.thread_time()
        self._matcher.consume_token(token_id)
        bitmask = self.next_bitmask()
        self._budget.seconds += _SECONDS_PER_TOKEN - (time.thread_time() - began)
        if self._budget.seconds < 0:
            raise _cannot_follow("it takes too long at each token")
        return bitmask

    def look_ahead(self, token_ids: list[int]) -> list[bytes]:
        """The bitmask after each token, for as long as the grammar goes on. It does not advance.

        Drafts must not fail a request, so their time has a limit of its own.
        """
        if self.is_waiting or self._reasoning_id is not None:  # a draft might end the wait
            return []
        deadline = time.thread_time() + _SECONDS_PER_TOKEN
        matcher = self._matcher.deep_copy()
        bitmasks = []
        for token_id in token_ids:
            if time.thread_time() > deadline or not matcher.consume_token(token_id):
                break
            bitmask = matcher.compute_bitmask()
            if matcher.is_stopped():  # also after an error
                break
            bitmasks.append(bitmask)
        return bitmasks

    def next_bitmask(self) -> bytes | None:
        mask: bytes = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise _cannot_follow(
                " ".join(self._matcher.get_error().partition("<state>")[0].split())
            )
        if self._reasoning_id is not None:
            allowed = int.from_bytes(mask, "little") | 1 << self._reasoning_id
            return allowed.to_bytes(len(mask), "little")
        return self._waiting_bitmask if self.is_waiting else mask


def _cannot_follow(reason: str) -> RequestError:
    return RequestError(
        f"The structured output cannot be followed ({reason[:_MAX_REASON_LENGTH]}): correct or "
        "simplify the schema, pattern or grammar."
    )


class GrammarCompiler:
    """Compiles requests' grammars for one tokenizer. Thread-safe."""

    def __init__(
        self,
        load_tokenizer: Callable[[], Any],
        eos_ids: frozenset[int],
        skipped_ids: frozenset[int],
    ) -> None:
        self._eos_ids = sorted(eos_ids)
        self._vocabulary = GrammarVocabulary(load_tokenizer, self._eos_ids, skipped_ids)

    def compile(self, params: StructuredOutputsParams) -> Grammar:
        source = _checked_source(params)
        return Grammar(_matcher(self._vocabulary_for(params), source))

    def compile_reply(
        self,
        reply: ReplyFormat,
        params: StructuredOutputsParams | None,
        added_tokens: Mapping[str, int],
    ) -> Grammar:
        """The grammar of a chat's calls, its structured answer, or either of them.

        `added_tokens` has those that occur in `reply.literals`.
        """
        vocabulary = self._vocabulary_for(params)
        source = _checked_source(params) if params else None
        if offer := reply.offer:
            special = {t: n for t, n in added_tokens.items() if vocabulary.is_special_token(n)}
            writer = ToolGrammar(reply.tool_format, special, self._eos_ids)
            answer = None if offer.required else source
            try:
                source = writer.source(offer, not reply.is_constrained, answer)
            except (ValueError, RecursionError) as error:
                raise RequestError(f"A tool's parameters cannot be followed: {error}.") from None
        matcher = _matcher(vocabulary, source)
        if not reply.is_constrained:
            return Grammar(matcher, vocabulary, is_waiting=True)
        allowed = ((1 << vocabulary.vocab_size) - 1) & ~sum(1 << n for n in self._eos_ids)
        no_stop = allowed.to_bytes(-(-vocabulary.vocab_size // 8), "little")
        reasoning_id = None if reply.starts_in_reasoning else reply.reasoning_id(added_tokens)
        return Grammar(matcher, vocabulary, reply.starts_in_reasoning, no_stop, reasoning_id)

    def _vocabulary_for(self, params: StructuredOutputsParams | None) -> Any:
        vocabulary = self._vocabulary.tokenizer(_text_pattern(params) if params else "")
        if vocabulary is None:
            raise RequestError(
                "Structured output needs a tokenizer.json and a stop token, and this checkpoint "
                "lacks one of them: ask for plain text."
            )
        return vocabulary

    def token_bytes(self, token_id: int) -> bytes | None:
        """A token's bytes, also if they are part of a character. None if they are unknown."""
        vocabulary = self._vocabulary.tokenizer()
        if vocabulary is None or token_id >= vocabulary.vocab_size:
            return None
        return bytes(vocabulary.decode_bytes([token_id]))


def _matcher(vocabulary: Any, source: str | None) -> Any:
    from llguidance import LLMatcher

    cost.charge(len(source or "") * _COMPILE_SECONDS_PER_CHARACTER)
    if source is None or not is_tractable(source):
        raise _cannot_follow("it is too deep or too large to compile")
    cost.check_aborted()
    return LLMatcher(vocabulary, source, log_level=0)


def _text_pattern(params: StructuredOutputsParams) -> str:
    """Empty for a Lark grammar, which has a syntax of its own for special tokens."""
    if params.grammar is not None:
        return params.grammar if _is_gbnf(params.grammar) else ""
    return params.regex or params.json or "\n".join(params.choice or ())


def _is_gbnf(grammar: str) -> bool:
    return "::=" in grammar


def _checked_source(params: StructuredOutputsParams) -> str:
    try:
        source = _grammar_source(params)
    except ValueError as error:
        raise RequestError(f"The structured output is malformed ({error}).") from None
    if source is None:
        raise _cannot_follow("it is too deep or too large to compile")
    return source


def _grammar_source(params: StructuredOutputsParams) -> str | None:
    """None if the grammar takes too long to convert."""
    from llguidance import LLMatcher, grammar_from

    if params.regex is not None:
        return LLMatcher.grammar_from_regex(params.regex)
    if params.choice is not None:
        choices = " | ".join(map(json.dumps, params.choice))
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {choices}")
    if params.grammar is not None:
        if not _is_gbnf(params.grammar):
            return grammar_from("lark", params.grammar)
        cost.charge(len(params.grammar) * _COMPILE_SECONDS_PER_CHARACTER)
        return convert_gbnf(params.grammar)
    schema = {"type": "object"} if params.json_object else json.loads(params.json)
    if params.disable_additional_properties:
        forbid_additional_properties(schema)
    # llguidance's settings in the schema could lift the whitespace bound.
    schema.pop("x-guidance", None)
    if params.disable_any_whitespace or params.whitespace_pattern == "":
        return LLMatcher.grammar_from_json_schema(schema, {"whitespace_flexible": False})
    return LLMatcher.grammar_from_json_schema(
        schema, {"whitespace_pattern": params.whitespace_pattern or _WHITESPACE}
    )
