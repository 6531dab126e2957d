"""Incremental detokenization. It emits no partial character and no part of a stop string."""

import bisect
import functools
import re
from collections.abc import Collection, Mapping, Sequence

from foveate.processors.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_LONGEST_CHARACTER = 4  # bytes, and so tokens
_CACHE_SIZE = 2**15
_STOP_CACHE_SIZE = 64
_STAND_INS = re.compile("[\ud800-\udfff]+")


class TokenDecoder:
    """Decodes tokens as in the middle of a text, with caches that all sequences share."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.skipped_ids = tokenizer.skipped_ids
        self._tokenizer = tokenizer
        # SentencePiece drops the space at the start of a text, so a prefix is decoded first.
        self._prefix = tokenizer.encode("a", add_special_tokens=False)
        self._prefix_length = len(tokenizer.decode(self._prefix))
        self.decode = functools.lru_cache(_CACHE_SIZE)(self._decode)  # mostly single characters
        self.decode_token = functools.cache(self._decode)
        self.added_tokens_in = functools.lru_cache(_STOP_CACHE_SIZE)(self._added_tokens_in)
        self.special_tokens_in = functools.lru_cache(_STOP_CACHE_SIZE)(self._special_tokens_in)

    def _decode(self, *token_ids: int) -> str:
        return self._tokenizer.decode([*self._prefix, *token_ids])[self._prefix_length :]

    def _added_tokens_in(self, *texts: str) -> dict[str, int]:
        """The ids of the tokenizer's added tokens that occur in any of the texts."""
        joined = "\n".join(texts)
        return {token: n for n, token in self._tokenizer.control_tokens.items() if token in joined}

    def _special_tokens_in(self, *texts: str) -> dict[str, int]:
        """Of those, the ones that `skip_special_tokens` omits."""
        return {
            token: n for token, n in self._added_tokens_in(*texts).items() if n in self.skipped_ids
        }

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """As a whole text, with its special tokens."""
        return self._tokenizer.decode(token_ids)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def tokenizations(self, word: str) -> list[list[int]]:
        """A word's tokens, at the start of a text and after a space."""
        texts = dict.fromkeys((word, f" {word.lstrip()}"))
        return [ids for text in texts if (ids := self._tokenizer.encode(text, False))]


class Detokenizer:
    """The cost per token does not depend on the length of the output."""

    def __init__(
        self, decoder: TokenDecoder, skip_special_tokens: bool, kept_ids: Collection[int] = ()
    ) -> None:
        self.decoder = decoder
        self._skipped = decoder.skipped_ids if skip_special_tokens else frozenset()
        if kept_ids:
            self._skipped = self._skipped.difference(kept_ids)
        self._pending: list[int] = []  # tokens since the last complete character
        self._emitted = 0  # characters of those tokens that were already returned

    def push(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        if self._pending:
            text = self.decoder.decode(*self._pending, token_id)
        elif _REPLACEMENT not in (text := self.decoder.decode_token(token_id)):
            return text
        self._pending.append(token_id)
        complete = text.rstrip(_REPLACEMENT)
        if len(text) - len(complete) > _LONGEST_CHARACTER:
            return self._emit_invalid_bytes(text)
        new = complete[self._emitted :]
        if complete == text:
            self._pending = []
            self._emitted = 0
        else:
            self._emitted = max(self._emitted, len(complete))
        return new

    def flush(self) -> str:
        """Called after the last token. Bytes that never became a character show as U+FFFD."""
        return self.decoder.decode(*self._pending)[self._emitted :] if self._pending else ""

    def _emit_invalid_bytes(self, text: str) -> str:
        """Only the last few tokens can still become a character, so the others are emitted."""
        self._pending = self._pending[1 - _LONGEST_CHARACTER :]
        kept = self.decoder.decode(*self._pending)
        undecided = min(len(kept) - len(kept.rstrip(_REPLACEMENT)), _LONGEST_CHARACTER - 1)
        new = text[self._emitted : len(text) - undecided]
        self._emitted = len(kept) - undecided
        return new


class StopStrings:
    """Holds back text for as long as it could be the start of a stop string."""

    def __init__(
        self, stops: Sequence[str], keep_stop: bool, skipped: Mapping[str, int] | None = None
    ) -> None:
        """`skipped` has the ids of the tokens that `stops` contain and the detokenizer omits.

        Each is searched for as a stand-in, so that no stop string matches only a part of it.
        """
        self._stops = {stop: stop for stop in stops}  # by the text to search for
        self._stand_ins: dict[int | None, str] = {}
        if skipped:
            self._stand_ins = {token_id: _stand_in(token_id) for token_id in skipped.values()}
            tokens = re.compile("|".join(map(re.escape, sorted(skipped, key=len, reverse=True))))
            for stop in stops:
                self._stops[tokens.sub(lambda match: _stand_in(skipped[match[0]]), stop)] = stop
        self._keep_stop = keep_stop
        self._patterns = tuple(sorted(self._stops))
        self._longest = max(map(len, self._stops))
        self._held = ""

    def push(
        self, text: str, may_stop: bool, token_id: int | None = None
    ) -> tuple[str, str | None]:
        """Returns the text that is now safe to show, and the stop string if one has just ended."""
        seen = len(self._held)
        text = self._held + self._stand_ins.get(token_id, "") + text
        for end in range(seen + 1, len(text) + 1) if may_stop else ():
            if text.endswith(self._patterns, 0, end):
                pattern = max(filter(text[:end].endswith, self._patterns), key=len)
                stop = self._stops[pattern]
                self._held = ""
                before = self._visible(text[: end - len(pattern)])
                return before + (stop if self._keep_stop else ""), stop
        safe = max(0, len(text) - self._longest + 1)
        while safe < len(text) and not self._starts_a_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return self._visible(text[:safe]), None

    def flush(self) -> str:
        """Called after the last token."""
        return self._visible(self._held)

    def _starts_a_stop(self, text: str) -> bool:
        index = bisect.bisect_left(self._patterns, text)
        return index < len(self._patterns) and self._patterns[index].startswith(text)

    def _visible(self, text: str) -> str:
        return _STAND_INS.sub("", text) if self._stand_ins else text


def _stand_in(token_id: int) -> str:
    """Two surrogates, which decoded text never contains."""
    high, low = divmod(token_id, 1024)
    return chr(0xD800 + high) + chr(0xDC00 + low)
