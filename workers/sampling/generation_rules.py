"""The generation config's keys that no sampling parameter has. They mean what transformers says.

Each rule is a function of a sequence's tokens, so it needs no state across a preemption.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from foveate.models.loading.config import Config

_MAX_LOG_BOOST = 60  # keeps a boosted logit finite in float32

# By the length of a prefix, then by the prefix: the bias of each token that may follow it.
_SequenceBiases = Mapping[int, Mapping[tuple[int, ...], Mapping[int, float]]]


@dataclass(frozen=True, slots=True)
class GenerationRules:
    """Methods take `token_ids`, the prompt and the output so far, and the prompt's length."""

    suppress_tokens: frozenset[int] = frozenset()
    begin_suppress_tokens: frozenset[int] = frozenset()
    bad_tokens: frozenset[int] = frozenset()  # the `bad_words_ids` of one token
    sequence_biases: _SequenceBiases = field(default_factory=dict)  # with the longer bad words
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    encoder_repetition_penalty: float = 1.0
    min_length: int = 0
    decay_start: int = 0
    decay_factor: float = 1.0
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | None = None
    # Only for an encoder-decoder model, whose decoder sees this token in place of the prompt.
    decoder_start_token_id: int | None = None

    @classmethod
    def read(cls, generation: Config, is_encoder_decoder: bool = False) -> Self:
        bad_words = [
            _token_ids(generation, "bad_words_ids", ids)
            for ids in generation.optional("bad_words_ids", list) or ()
        ]
        starts = generation.ids("decoder_start_token_id") or generation.ids("bos_token_id")
        has_min_new_tokens = generation.optional("min_new_tokens", int) is not None
        decay_start, decay_factor = _length_decay(generation)
        encoder_penalty = generation.get("encoder_repetition_penalty", 1.0)
        if not encoder_penalty > 0:
            raise generation.error("encoder_repetition_penalty", "must be above 0")
        return cls(
            suppress_tokens=_token_set(generation, "suppress_tokens"),
            begin_suppress_tokens=_token_set(generation, "begin_suppress_tokens"),
            bad_tokens=frozenset(ids[0] for ids in bad_words if len(ids) == 1),
            sequence_biases=_sequence_biases(generation, bad_words),
            no_repeat_ngram_size=max(generation.get("no_repeat_ngram_size", 0), 0),
            encoder_no_repeat_ngram_size=max(generation.get("encoder_no_repeat_ngram_size", 0), 0),
            encoder_repetition_penalty=encoder_penalty,
            min_length=0 if has_min_new_tokens else generation.get("min_length", 0),
            decay_start=decay_start,
            decay_factor=decay_factor,
            forced_bos_token_id=min(_token_set(generation, "forced_bos_token_id"), default=None),
            forced_eos_token_id=min(_token_set(generation, "forced_eos_token_id"), default=None),
            decoder_start_token_id=min(starts, default=0) if is_encoder_decoder else None,
        )

    @property
    def needs_last_token(self) -> bool:
        has_prefixes = any(length > 0 for length in self.sequence_biases)
        return has_prefixes or bool(self.no_repeat_ngram_size or self.encoder_no_repeat_ngram_size)

    def forced(
        self, token_ids: list[int], prompt_length: int, max_tokens: int | None
    ) -> int | None:
        generated = len(token_ids) - prompt_length
        if self.forced_eos_token_id is not None and generated + 1 == max_tokens:
            return self.forced_eos_token_id
        is_second = len(self._decoder_ids(token_ids, prompt_length)) == 1
        return self.forced_bos_token_id if is_second else None

    def banned(self, token_ids: list[int], prompt_length: int, eos_ids: frozenset[int]) -> set[int]:
        decoder_ids = self._decoder_ids(token_ids, prompt_length)
        banned = {*self.suppress_tokens, *(self.bad_tokens - eos_ids)}
        generated = len(token_ids) - prompt_length
        starts_forced = self.forced_bos_token_id is not None and len(decoder_ids) - generated == 1
        if generated == (1 if starts_forced else 0):
            banned |= self.begin_suppress_tokens
        if len(decoder_ids) < self.min_length:
            banned |= eos_ids
        if size := self.no_repeat_ngram_size:
            banned |= _ngram_endings(decoder_ids, decoder_ids, size)
        if size := self.encoder_no_repeat_ngram_size:
            banned |= _ngram_endings(token_ids[:prompt_length], decoder_ids, size)
        return banned

    def biases(self, token_ids: list[int], prompt_length: int) -> Counter[int]:
        decoder_ids = self._decoder_ids(token_ids, prompt_length)
        total: Counter[int] = Counter()
        for length, by_prefix in self.sequence_biases.items():
            if length <= len(decoder_ids):
                total.update(by_prefix.get(tuple(decoder_ids[len(decoder_ids) - length :]), {}))
        return total

    def eos_boost(self, generated: int) -> float:
        """A stop token's logit grows by this multiple of its absolute value."""
        exponent = max(generated - self.decay_start, 0) * math.log(self.decay_factor)
        return math.expm1(min(exponent, _MAX_LOG_BOOST))

    def _decoder_ids(self, token_ids: list[int], prompt_length: int) -> list[int]:
        if self.decoder_start_token_id is None:
            return token_ids
        return [self.decoder_start_token_id, *token_ids[prompt_length:]]


def _ngram_endings(source: list[int], token_ids: list[int], size: int) -> set[int]:
    """The tokens that would make `token_ids` end in an n-gram of `source`."""
    if len(token_ids) < size - 1:
        return set()
    tokens = np.array(source, np.int64)
    ends = np.arange(size - 1, len(tokens))
    for back in range(1, size):
        ends = ends[tokens[ends - back] == token_ids[-back]]
        if not len(ends):
            break
    return set(tokens[ends].tolist())


def _token_ids(generation: Config, key: str, value: object) -> tuple[int, ...]:
    if not (value and isinstance(value, list) and all(type(n) is int and n >= 0 for n in value)):
        raise generation.error(key, f"has {value!r:.80} where a list of token ids belongs")
    return tuple(value)


def _token_set(generation: Config, key: str) -> frozenset[int]:
    """Negative ids match no token, as in transformers."""
    return frozenset(token_id for token_id in generation.ids(key) if token_id >= 0)


def _pair(generation: Config, key: str, value: object, form: str) -> tuple[Any, float]:
    if not (isinstance(value, list) and len(value) == 2 and isinstance(value[1], int | float)):
        raise generation.error(key, f"has {value!r:.80} where {form} belongs")
    return value[0], value[1]


def _sequence_biases(generation: Config, bad_words: Sequence[tuple[int, ...]]) -> _SequenceBiases:
    biases = {}
    for entry in generation.optional("sequence_bias", list) or ():
        ids, bias = _pair(generation, "sequence_bias", entry, "[[token ids], bias]")
        biases[_token_ids(generation, "sequence_bias", ids)] = bias
    biases |= {ids: -math.inf for ids in bad_words if len(ids) > 1}
    table: dict[int, dict[tuple[int, ...], dict[int, float]]] = {}
    for (*prefix, last), bias in biases.items():
        table.setdefault(len(prefix), {}).setdefault(tuple(prefix), {})[last] = bias
    return table


def _length_decay(generation: Config) -> tuple[int, float]:
    key = "exponential_decay_length_penalty"
    start, factor = _pair(generation, key, generation.get(key, [0, 1.0]), "[start, factor]")
    if type(start) is not int or not factor > 0:
        raise generation.error(key, "must be a whole number and a factor above 0")
    return start, factor
