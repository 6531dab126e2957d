"""Tokens to text as they come: never half a character, and never the start of a stop string."""

from collections.abc import Sequence

from foveate.processors.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_LONGEST_CHARACTER = 4  # bytes, and so tokens
_RUNS_KEPT = 2**15


class TokenTexts:
    """The text of tokens in the middle of a sentence, shared by an engine's answers."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.special_ids = tokenizer.special_ids
        self._tokenizer = tokenizer
        # SentencePiece drops the space at the start of a text, so nothing is decoded at the start.
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(tokenizer.decode(self._anchor))
        self._single: dict[int, str] = {}
        self._runs: dict[tuple[int, ...], str] = {}  # the tokens of one character, mostly

    def of(self, token_ids: Sequence[int]) -> str:
        text = self._runs.get(run := tuple(token_ids))
        if text is None:
            if len(self._runs) >= _RUNS_KEPT:
                self._runs.clear()
            text = self._runs[run] = self._decode(run)
        return text

    def _decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode([*self._anchor, *token_ids])[self._anchor_length :]

    def spellings(self, word: str) -> list[list[int]]:
        """A word's tokens, at the start of a text and after a space."""
        texts = dict.fromkeys((word, f" {word.lstrip()}"))
        return [ids for text in texts if (ids := self._tokenizer.encode(text, False))]

    def of_one(self, token_id: int) -> str:
        text = self._single.get(token_id)
        if text is None:
            text = self._single[token_id] = self._decode((token_id,))
        return text


class Detokenizer:
    """Its cost for a token does not depend on the answer's length."""

    def __init__(self, texts: TokenTexts, skip_special_tokens: bool) -> None:
        self._texts = texts
        self._skipped = texts.special_ids if skip_special_tokens else frozenset()
        self._open: list[int] = []  # tokens since the last complete character
        self._given = 0  # characters of theirs that were already returned

    def push(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        if self._open:
            text = self._texts.of([*self._open, token_id])
        elif _REPLACEMENT not in (text := self._texts.of_one(token_id)):
            return text
        self._open.append(token_id)
        complete = text.rstrip(_REPLACEMENT)
        if len(text) - len(complete) > _LONGEST_CHARACTER:
            return self._pass_invalid_bytes(text)
        new = complete[self._given :]
        if complete == text:
            self._open, self._given = [], 0
        else:
            self._given = max(self._given, len(complete))
        return new

    def flush(self) -> str:
        """At the end: bytes that never became a character show as U+FFFD."""
        text = self._texts.of(self._open)[self._given :] if self._open else ""
        self._open, self._given = [], 0
        return text

    def _pass_invalid_bytes(self, text: str) -> str:
        """Only the last few tokens can still become a character, so the others are let go."""
        self._open = self._open[1 - _LONGEST_CHARACTER :]
        kept = self._texts.of(self._open)
        undecided = min(len(kept) - len(kept.rstrip(_REPLACEMENT)), _LONGEST_CHARACTER - 1)
        new = text[self._given : len(text) - undecided]
        self._given = len(kept) - undecided
        return new


class StopStrings:
    """Holds back text for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self._stops, self._keep_stop = stops, keep_stop
        self._longest = max(map(len, stops), default=0)
        self._held = ""

    def push(self, text: str, may_stop: bool) -> tuple[str, str | None]:
        """The text that is now safe to show, and the stop string if one has just ended."""
        if not self._stops:
            return text, None
        seen, text = len(self._held), self._held + text
        found = [
            (start + len(stop), start, stop)
            for stop in (self._stops if may_stop else ())
            if (start := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
        ]
        if found:
            end, start, stop = min(found)
            self._held = ""
            return text[: end if self._keep_stop else start], stop
        safe = max(0, len(text) - self._longest + 1)
        while safe < len(text) and not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
