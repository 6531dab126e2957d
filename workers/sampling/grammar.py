"""Structured output through llguidance: which tokens may come next in an answer."""

import copy
import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from foveate.processors.errors import RequestError
from foveate.workers.config.structured_outputs import StructuredOutputsParams
from foveate.workers.sampling.grammar_check import is_tractable

# Unbounded, a model that is unsure writes blank lines to the end of its context.
_WHITESPACE = r"[ \t]?|\n[ \t]{0,20}"
_LONGEST_REASON = 300
_SECONDS_A_TOKEN = 0.02  # an ordinary schema takes well under a millisecond


@dataclass(slots=True)
class _Allowance:
    """A request's grammars run in the engine's thread, so they may not hold up the others."""

    seconds: float = 2.0


class Grammar:
    """One answer's place in a grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher, self._allowance = matcher, _Allowance()
        self.allowed = self._next_mask()  # a bit for each token, the lowest first

    def copy(self) -> Self:
        """For another answer to the same request."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    @property
    def may_end(self) -> bool:
        return bool(self._matcher.is_accepting())

    @property
    def must_end(self) -> bool:
        return bool(self._matcher.is_stopped())

    def advance(self, token_id: int) -> None:
        began = time.thread_time()
        self._matcher.consume_token(token_id)
        self.allowed = self._next_mask()
        self._allowance.seconds += _SECONDS_A_TOKEN - (time.thread_time() - began)
        if self._allowance.seconds < 0:
            raise _cannot_follow("it takes too long at each token")

    def _next_mask(self) -> bytes:
        mask: bytes = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise _cannot_follow(
                " ".join(self._matcher.get_error().partition("<state>")[0].split())
            )
        return mask


def _cannot_follow(reason: str) -> RequestError:
    return RequestError(
        f"The structured output cannot be followed ({reason[:_LONGEST_REASON]}): correct or "
        "simplify the schema, pattern or grammar."
    )


class Grammars:
    """An engine's compiler. Safe to call from many threads."""

    def __init__(self, load_tokenizer: Callable[[], Any], eos_ids: frozenset[int]) -> None:
        self._load_tokenizer, self._eos_ids = load_tokenizer, sorted(eos_ids)
        self._loaded: Any = None
        self._lock = threading.Lock()

    def start(self, wanted: StructuredOutputsParams) -> Grammar:
        from llguidance import LLMatcher

        vocabulary = self._vocabulary()
        if vocabulary is None:
            raise RequestError(
                "Structured output needs a tokenizer.json and a stop token, and this checkpoint "
                "lacks one of them: ask for plain text."
            )
        try:
            source = _source(wanted)
        except ValueError as error:
            raise RequestError(f"The structured output is malformed ({error}).") from None
        if not is_tractable(source):
            raise _cannot_follow("it is too deep or too large to compile")
        return Grammar(LLMatcher(vocabulary, source, log_level=0))

    def token_bytes(self, token_id: int) -> bytes | None:
        """Also for a token that is part of a character. None where the vocabulary does not say."""
        vocabulary = self._vocabulary()
        if vocabulary is None or token_id >= vocabulary.vocab_size:
            return None
        return bytes(vocabulary.decode_bytes([token_id]))

    def _vocabulary(self) -> Any:
        """Made on first use, since it takes a second."""
        with self._lock:
            if self._loaded is None:
                from llguidance.hf import from_tokenizer

                try:
                    self._loaded = from_tokenizer(self._load_tokenizer(), eos_token=self._eos_ids)
                except ValueError:
                    self._loaded = False
            return self._loaded or None


def _source(wanted: StructuredOutputsParams) -> str:
    from llguidance import LLMatcher, grammar_from

    if wanted.regex is not None:
        return LLMatcher.grammar_from_regex(wanted.regex)
    if wanted.choice is not None:
        choices = " | ".join(map(json.dumps, wanted.choice))
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {choices}")
    if wanted.grammar is not None:
        return grammar_from("gbnf" if "::=" in wanted.grammar else "lark", wanted.grammar)
    schema = {"type": "object"} if wanted.json_object else json.loads(wanted.json)
    if wanted.disable_additional_properties:
        _close_objects(schema)
    schema.pop("x-guidance", None)  # llguidance's own settings, which could lift the bound
    if wanted.disable_any_whitespace:
        return LLMatcher.grammar_from_json_schema(schema, {"whitespace_flexible": False})
    pattern = wanted.whitespace_pattern or _WHITESPACE
    return LLMatcher.grammar_from_json_schema(schema, {"whitespace_pattern": pattern})


def _close_objects(schema: Any) -> None:
    if isinstance(schema, dict):
        for name, child in schema.items():
            if name in ("properties", "patternProperties", "$defs", "definitions"):
                _close_objects(list(child.values()) if isinstance(child, dict) else None)
            elif name not in ("const", "enum", "default", "examples"):
                _close_objects(child)
        if "properties" in schema:
            schema.setdefault("additionalProperties", False)
    elif isinstance(schema, list):
        for child in schema:
            _close_objects(child)
