"""Finds the token at which an answer has repeated a pattern too often."""

import re
from array import array
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from foveate.workers.config.repetition import RepetitionDetectionParams


class _Limit(NamedTuple):
    """A loop has at least this many copies of its pattern, and at least this many tokens."""

    copies: int
    tokens: int = 0

    def length(self, pattern_size: int) -> int:
        return max(self.copies * pattern_size, self.tokens)


# The preset for documents. Each limit is more than a real page holds.
_PRESET_PATTERN_SIZE = 1024
_LOCATED = _Limit(4, 64)  # two DocTags elements never have the same text in the same place
_TABLE = _Limit(128, 1024)  # equal rows, or equal cells in one row
_PROSE = _Limit(12, 1024)
_LOCATION_MARKUP = re.compile(r"<loc_\d")
_TABLE_MARKUP = re.compile(r"\||<(?:[felux]cel|[cr]hed|srow|nl)>|<t[dh][ >]|&.*\\\\")


class RepetitionDetector:
    """Looks only at the tokens where a limit could first be reached, so most tokens cost little."""

    def __init__(
        self, params: RepetitionDetectionParams | None, decode_token: Callable[[int], str]
    ) -> None:
        """Without `params`, the preset for documents applies."""
        self._decode_token = decode_token
        self._is_preset = params is None
        self._lowest = _Limit(params.min_count) if params else _LOCATED
        self._min_size = max(params.min_pattern_size, 1) if params else 1
        self._max_size = params.max_pattern_size if params else _PRESET_PATTERN_SIZE
        # The fewest tokens in which a new pattern can reach a limit, after its first copy.
        sizes = range(self._min_size, min(self._min_size + _LOCATED.tokens, self._max_size + 1))
        self._longest_wait = min(self._lowest.length(size) - size for size in sizes)
        self._token_ids = array("i")
        self._next_check = 0

    def push(self, token_id: int) -> bool:
        """Returns True if the answer now ends in a loop."""
        self._token_ids.append(token_id)
        count = len(self._token_ids)
        if count < self._next_check:
            return False
        missing = self._tokens_to_a_loop()
        self._next_check = count + missing
        return missing <= 0

    def _tokens_to_a_loop(self) -> int:
        """A lower bound on the further tokens that would complete a loop."""
        newest_first = np.array(self._token_ids)[::-1]
        earlier = newest_first[self._min_size : self._max_size + 1]
        missing = self._longest_wait
        for size in (np.flatnonzero(earlier == newest_first[0]) + self._min_size).tolist():
            needed = self._lowest.length(size)
            if needed - len(newest_first) >= missing:
                break  # larger patterns need still more
            differs = newest_first[size:] != newest_first[:-size]
            first = int(differs.argmax())
            length = size + (first if differs[first] else len(differs))
            if self._is_preset and needed - length < missing:
                needed = self._preset_limit(size).length(size)
            missing = min(missing, needed - length)
        return missing

    def _preset_limit(self, size: int) -> _Limit:
        # Twice, because the pattern may begin in the middle of a tag.
        text = "".join(map(self._decode_token, self._token_ids[-size:])) * 2
        if _LOCATION_MARKUP.search(text):
            return _LOCATED
        is_table = _TABLE_MARKUP.search(text) or not any(map(str.isalpha, text))
        return _TABLE if is_table else _PROSE
