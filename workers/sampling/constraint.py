"""What an answer may not write: by a grammar, a list of tokens, or bad words."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from foveate.workers.sampling.grammar import Grammar


@dataclass(frozen=True, slots=True)
class Constraint:
    """At most one of the three is set."""

    grammar: Grammar | None = None
    allowed: bytes | None = None  # a bit for each token, the lowest first
    bad_words: Sequence[list[int]] = ()

    def for_answer(self) -> "Constraint":
        return replace(self, grammar=self.grammar.copy()) if self.grammar else self

    @property
    def mask(self) -> bytes | None:
        return self.grammar.allowed if self.grammar else self.allowed

    def banned(self, token_ids: list[int], generated: int) -> list[int]:
        """The tokens that would complete a bad word."""
        return [
            last
            for *start, last in self.bad_words
            if len(start) <= generated and token_ids[len(token_ids) - len(start) :] == start
        ]

    def allows_other_than(self, token_ids: Collection[int]) -> bool:
        mask = self.mask
        return mask is None or bool(int.from_bytes(mask, "little") & ~_bits(token_ids))


def mask_of(token_ids: Collection[int]) -> bytes:
    mask = bytearray(max(token_ids) // 8 + 1)
    for token_id in token_ids:
        mask[token_id // 8] |= 1 << token_id % 8
    return bytes(mask)


def _bits(token_ids: Collection[int]) -> int:
    return sum(1 << token_id for token_id in set(token_ids))
