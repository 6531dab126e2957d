"""Guesses a sequence's next tokens: whatever follows its last tokens in some source.

Tokens are held as strings, one character each, so that `str.find` searches them with no index.
Every guess is compared with the tokens that then come, whether or not a step verified it. So a
useless source is found out at no cost, and a good one is noticed while nothing is drafted.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

from foveate.workers.config.speculative import SpeculativeConfig

_LONGEST_MATCH = 8
# How often a guess is right after a match of 0, 1, 2... tokens, until the sequence shows otherwise.
_PRIOR_HIT_RATES = (0.0, 0.3, 0.55, 0.7, 0.8, 0.85, 0.9, 0.9, 0.95)
_PRIOR_TRIALS = 2  # the weight of those rates
_REMEMBERED_TRIALS = 30
_CORRECTION_RATE = 0.15
_HIGHEST_RATE = 0.99
_START = "\U0010ffff"  # before the answer and the prediction, so that their starts match
_RECENT = 64


class Draft(NamedTuple):
    token_ids: list[int]
    chances: list[float]  # that each token is accepted, with all those before it


class _Source:
    def __init__(self, text: str, shortest: int = 1, longest: int = _LONGEST_MATCH) -> None:
        self.text = text
        self.guess = ""
        self._shortest = shortest
        self._longest = longest
        self._cursor = 0  # where the guess begins
        self._matched = 0  # tokens before the cursor that equal the sequence's last ones
        self._hit_rates = list(_PRIOR_HIT_RATES)
        self._trials = [_PRIOR_TRIALS] * len(_PRIOR_HIT_RATES)
        # By the token before the guess: how much more often it was right than those rates say.
        # After "<loc_", say, no length of match predicts the number.
        self._corrections: dict[str, float] = {}

    @property
    def confidence(self) -> float:
        return self._hit_rate(0) if self.guess else 0.0

    def update(self, new: str, recent: str, length: int) -> None:
        """Learns from the `new` tokens, and guesses `length` more. `recent` ends with the new."""
        hits = self._learn(new)
        self._cursor += hits
        self._matched += hits
        if hits < len(new) or self._matched < self._longest or self._cursor == len(self.text):
            self._search(recent)
        has_match = self._matched >= self._shortest
        self.guess = self.text[self._cursor : self._cursor + length] if has_match else ""

    def draft(self) -> Draft:
        chances = []
        chance = 1.0
        for offset in range(len(self.guess)):
            chance *= self._hit_rate(offset)
            chances.append(chance)
        return Draft(list(map(ord, self.guess)), chances)

    def _hit_rate(self, offset: int) -> float:
        """The chance that this token of the guess is right, if those before it are."""
        rate = self._hit_rates[min(self._matched + offset, _LONGEST_MATCH)]
        correction = self._corrections.get(self.text[self._cursor + offset - 1], 0.0)
        return min(max(rate + correction, 0.0), _HIGHEST_RATE)

    def _learn(self, new: str) -> int:
        """Returns how many tokens were guessed."""
        hits = 0
        for guessed, token in zip(self.guess, new, strict=False):
            level = min(self._matched + hits, _LONGEST_MATCH)
            error = (guessed == token) - self._hit_rates[level]
            before = self.text[self._cursor + hits - 1]
            correction = self._corrections.get(before, 0.0)
            self._corrections[before] = correction + _CORRECTION_RATE * (error - correction)
            self._trials[level] = min(self._trials[level] + 1, _REMEMBERED_TRIALS)
            self._hit_rates[level] += error / self._trials[level]
            if guessed != token:
                break
            hits += 1
        return hits

    def _search(self, recent: str) -> None:
        """Finds the longest match. Of several it takes the next: answers follow sources."""
        cursor = self._cursor
        end = len(self.text) - 1  # a match must be followed by a token
        self._matched = 0
        for size in range(self._shortest, min(self._longest, len(recent)) + 1):
            suffix = recent[-size:]
            found = self.text.find(suffix, max(cursor - size, 0), end)
            if found < 0:
                found = self.text.rfind(suffix, 0, min(cursor, end))
            if found < 0:
                break
            self._matched = size
            self._cursor = found + size


class Drafter:
    """The drafts of one sequence."""

    def __init__(
        self,
        config: SpeculativeConfig,
        prompt: Sequence[int],
        prediction: Sequence[int],
        text_layer: Sequence[int],
    ) -> None:
        self._length = config.max_draft_tokens
        self._seen = len(prompt)
        self._recent = _START
        self._sources: list[_Source] = []  # in order of preference
        if prediction:
            self._sources.append(_Source(_START + _as_text(prediction)))
        if text_layer:
            self._sources.append(_Source(_as_text(text_layer)))
        # The answer so far also supplies the markup that a text layer lacks.
        self._own: _Source | None = None
        if config.ngram or text_layer:
            text = _as_text(prompt) if config.ngram else ""
            self._own = _Source(text, config.min_ngram, config.max_ngram)
            self._sources.append(self._own)

    def copy(self) -> Self:
        """For another sequence of the same request. The sources' strings stay shared."""
        return copy.deepcopy(self)

    def update(self, token_ids: list[int]) -> float:
        """Takes the prompt and the answer so far. Returns the chance of guessing the next token."""
        if new := _as_text(token_ids[self._seen :]):
            self._seen = len(token_ids)
            self._recent = (self._recent + new)[-_RECENT:]
            if self._own:
                self._own.text += new
            for source in self._sources:
                source.update(new, self._recent, self._length)
        return max(source.confidence for source in self._sources)

    def draft(self) -> Draft:
        """The most promising source's guess. Of equal ones, the preferred source's."""
        return max(self._sources, key=lambda source: source.confidence).draft()


def _as_text(token_ids: Sequence[int]) -> str:
    return "".join(map(chr, token_ids))
