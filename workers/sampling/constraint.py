"""Restricts the next token by a grammar, `allowed_token_ids`, `bad_words` or checkpoint rules."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from foveate.workers.sampling.generation_rules import GenerationRules
from foveate.workers.sampling.grammar import Grammar


@dataclass(slots=True)
class Constraint:
    """A grammar or a bitmask excludes bad words and rules, which could leave it no token."""

    grammar: Grammar | None = None
    bitmask: bytes | None = None  # of the tokens allowed next, lowest id first; None allows all
    bad_words: Sequence[list[int]] = ()
    rules: GenerationRules | None = None

    @property
    def needs_last_token(self) -> bool:
        """Whether the next token's mask depends on the previous token, which the host must have."""
        return bool(self.grammar or self.bad_words or (self.rules and self.rules.needs_last_token))

    def for_sequence(self) -> Self:
        """Each of a request's `n` sequences has its own position in the grammar."""
        return replace(self, grammar=self.grammar.copy()) if self.grammar else self

    def banned(self, token_ids: list[int], num_generated: int) -> list[int]:
        """The tokens that would complete a bad word."""
        return [
            last
            for *start, last in self.bad_words
            if len(start) <= num_generated and token_ids[len(token_ids) - len(start) :] == start
        ]


def allows_other_than(bitmask: bytes | None, token_ids: Collection[int]) -> bool:
    if bitmask is None:
        return True
    excluded = sum(1 << token_id for token_id in set(token_ids))
    return bool(int.from_bytes(bitmask, "little") & ~excluded)


def bitmask_of(token_ids: Sequence[int]) -> bytes:
    return np.packbits(np.bincount(token_ids) > 0, bitorder="little").tobytes()
