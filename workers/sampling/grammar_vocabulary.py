"""A tokenizer's tokens as llguidance sees them.

llguidance takes every added token like `<think>` as special, and matches no text against it. A
pattern that spells such a tag needs a second vocabulary, in which the tag is text.
"""

import re
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

_TAG = re.compile(r"<[^<>]+>|\[/?\w+]")


class GrammarVocabulary:
    """Builds llguidance's tokenizers on first use, since each takes a second. Thread-safe."""

    def __init__(
        self, load_tokenizer: Callable[[], Any], eos_ids: list[int], skipped_ids: frozenset[int]
    ) -> None:
        """`skipped_ids` are the control tokens, which an answer's text omits."""
        self._load_tokenizer = load_tokenizer
        self._eos_ids = eos_ids
        self._control_ids = skipped_ids.union(eos_ids)
        self._lock = threading.Lock()

    def tokenizer(self, pattern: str = "") -> Any:
        """The one that can match `pattern`. None if llguidance cannot read the checkpoint's."""
        tags = {tag.encode(errors="replace") for tag in _TAG.findall(pattern.replace("\\", ""))}
        with self._lock:
            if self._default and tags and not tags.isdisjoint(self._special_tokens):
                return self._with_tags_as_text
            return self._default

    @cached_property
    def _default(self) -> Any:
        from llguidance.hf import from_tokenizer

        try:
            return from_tokenizer(self._load_tokenizer(), eos_token=self._eos_ids)
        except ValueError:
            return None

    @cached_property
    def _special_tokens(self) -> dict[bytes, int]:
        special_ids = filter(self._default.is_special_token, range(self._default.vocab_size))
        return {self._default.decode_bytes([n]): n for n in special_ids}

    @cached_property
    def _with_tags_as_text(self) -> Any:
        from llguidance import LLTokenizer, TokenizerWrapper

        # The byte 0xFF is llguidance's mark of a special token, so its own token has no text.
        special_ids = {
            n for text, n in self._special_tokens.items() if n in self._control_ids or not text
        }
        tokens = _TagsAsText(self._default, special_ids)
        return LLTokenizer(TokenizerWrapper(tokens), eos_token=self._eos_ids)


class _TagsAsText:
    """What `TokenizerWrapper` takes. Only `special_ids` stay special."""

    bos_token_id = None

    def __init__(self, tokenizer: Any, special_ids: set[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = tokenizer.eos_token
        self.tokens = [tokenizer.decode_bytes([n]) for n in range(tokenizer.vocab_size)]
        self.special_token_ids = sorted(special_ids)
        # A control token would vanish from the answer, so its text is spelled with other tokens.
        self._spellings = {
            n: tokenizer.greedy_tokenize(self.tokens[n].decode()) for n in special_ids
        }

    def __call__(self, text: bytes) -> list[int]:
        token_ids = self._tokenizer.tokenize_bytes(text)
        return [part for n in token_ids for part in self._spellings.get(n, [n])]
