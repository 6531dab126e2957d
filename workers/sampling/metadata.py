"""The sampler's inputs and outputs, as plain data that can be sent to other ranks."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from foveate.workers.config.sampling_params import SamplingParams
from foveate.workers.sampling.constraint import Constraint, bitmask_of

NO_TOKEN = -1  # sampled for a row that has no finite logit
_GREEDY_BELOW = 1e-5  # checkpoints write temperatures such as 1e-6 to mean greedy


class Penalties(NamedTuple):
    token_ids: list[int]  # the prompt and the output; the last may be a placeholder
    num_generated: int
    repetition: float
    frequency: float
    presence: float
    prompt_repetition: float = 1.0  # a further repetition penalty, for the prompt's tokens


class Boost(NamedTuple):
    token_ids: frozenset[int]
    factor: float  # each logit grows by this multiple of its absolute value


class RandomSampling(NamedTuple):
    seed: int  # of this one token
    temperature: float
    min_p: float
    top_k: int
    top_p: float


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """A step's sampling settings, by row of the logits. Each dict has only the rows that use it.

    With the logits they determine the tokens, so a step that is run again gives the same ones.
    """

    logit_bias: dict[int, Mapping[int, float]] = field(default_factory=dict)
    penalties: dict[int, Penalties] = field(default_factory=dict)
    boosts: dict[int, Boost] = field(default_factory=dict)
    banned: dict[int, list[int]] = field(default_factory=dict)
    allowed: dict[int, bytes] = field(default_factory=dict)  # token bitmasks
    random: dict[int, RandomSampling] = field(default_factory=dict)  # other rows are greedy
    num_logprobs: dict[int, int] = field(default_factory=dict)


class TokenLogprob(NamedTuple):
    token_id: int
    logprob: float
    rank: int


@dataclass(frozen=True, slots=True)
class SamplerOutput:
    token_ids: list[int] = field(default_factory=list)
    logprobs: dict[int, list[TokenLogprob]] = field(default_factory=dict)  # sampled token first


class SamplingState:
    """Turns one sequence's `SamplingParams` into its row of each step's `SamplingMetadata`."""

    def __init__(
        self,
        params: SamplingParams,
        seed: int,
        index: int,
        constraint: Constraint,
        eos_ids: frozenset[int],
    ) -> None:
        self.params = params
        self.constraint = constraint.for_sequence()
        self._eos_ids = frozenset() if params.ignore_eos else eos_ids
        self.stop_ids = self._eos_ids.union(params.stop_token_ids or ())
        self.needs_last_token = constraint.needs_last_token
        # Hashed, so that nearby seeds and a request's `n` outputs share no random numbers.
        self._seed = int.from_bytes(hashlib.sha256(f"{seed}:{index}".encode()).digest()[:7])
        rules = constraint.rules
        self._prompt_repetition = 1 / rules.encoder_repetition_penalty if rules else 1.0
        has_penalties = (
            params.repetition_penalty != 1
            or params.frequency_penalty
            or params.presence_penalty
            or self._prompt_repetition != 1
        )
        is_greedy = params.temperature < _GREEDY_BELOW or params.top_k == 1
        # Chosen once, since `add_row` runs for each token. Unbound, to avoid a reference cycle.
        uses = {
            SamplingState._add_logit_bias: params.logit_bias,
            SamplingState._add_penalties: has_penalties,
            SamplingState._add_bad_words: constraint.bad_words,
            SamplingState._add_min_tokens: params.min_tokens,
            SamplingState._add_bitmask: constraint.bitmask or constraint.grammar,
            SamplingState._add_rules: rules,
            SamplingState._add_random: not is_greedy,
            SamplingState._add_logprobs: params.logprobs is not None,
        }
        self.settings = [add for add, is_used in uses.items() if is_used]

    def add_row(
        self, metadata: SamplingMetadata, row: int, token_ids: list[int], prompt_length: int
    ) -> None:
        """`token_ids` has the prompt and the output so far. The last may be a placeholder."""
        for add in self.settings:
            add(self, metadata, row, token_ids, len(token_ids) - prompt_length)

    def add_draft_rows(
        self,
        metadata: SamplingMetadata,
        first_row: int,
        token_ids: list[int],
        prompt_length: int,
        draft: list[int],
    ) -> int:
        """Adds the row that follows each draft token, just as if that token had been sampled.

        Returns the number of rows, which end before a stop token or one that the grammar refuses.
        """
        draft = list(takewhile(lambda token_id: token_id not in self.stop_ids, draft))
        if not self.settings:
            return len(draft)
        constraint = self.constraint
        current = constraint.bitmask
        grammar = constraint.grammar
        bitmasks = grammar.look_ahead(draft) if grammar else [current] * len(draft)
        extended = token_ids.copy()
        for offset, bitmask in enumerate(bitmasks):
            extended.append(draft[offset])
            constraint.bitmask = bitmask
            self.add_row(metadata, first_row + offset, extended, prompt_length)
        constraint.bitmask = current
        return len(bitmasks)

    def _add_logit_bias(
        self, metadata: SamplingMetadata, row: int, token_ids: list[int], generated: int
    ) -> None:
        metadata.logit_bias[row] = self.params.logit_bias or {}

    def _add_penalties(
        self, metadata: SamplingMetadata, row: int, token_ids: list[int], generated: int
    ) -> None:
        params = self.params
        metadata.penalties[row] = Penalties(
            token_ids.copy(),
            generated,
            params.repetition_penalty,
            params.frequency_penalty,
            params.presence_penalty,
            self._prompt_repetition,
        )

    def _add_bad_words(
        self, metadata: SamplingMetadata, row: int, token_ids: list[int], generated: int
    ) -> None:
        metadata.banned[row] = self.constraint.banned(token_ids, generated)

    def _add_min_tokens(
        self, metadata: SamplingMetadata, row: int, token_ids: list[int], generated: int
    ) -> None:
        if generated < self.params.min_tokens and self.constraint.allows_other_than(self.stop_ids):
            metadata.banned.setdefault(row, []).extend(self.stop_ids)

    def _add_bitmask(
        self, metadata: SamplingMetadata, row: int, token_ids: list[int], generated: int
    ) -> None:
        if self.constraint.bitmask:
            metadata.allowed[row] = self.constraint.bitmask

    def _add_random(
        self, metadata: SamplingMetadata, row: int, token_ids: list[int], generated: int
    ) -> None:
        params = self.params
        metadata.random[row] = RandomSampling(
            self._seed + generated, params.temperature, params.min_p, params.top_k, params.top_p
        )

    def _add_logprobs(
        self, metadata: SamplingMetadata, row: int, token_ids: list[int], generated: int
    ) -> None:
        metadata.num_logprobs[row] = self.params.logprobs or 0

    def _add_rules(
        self, metadata: SamplingMetadata, row: int, token_ids: list[int], generated: int
    ) -> None:
        rules = self.constraint.rules
        assert rules is not None
        prompt_length = len(token_ids) - generated
        forced = rules.forced(token_ids, prompt_length, self.params.max_tokens)
        if forced is not None:
            metadata.banned.pop(row, None)
            metadata.allowed[row] = bitmask_of([forced])
            return
        if banned := rules.banned(token_ids, prompt_length, self._eos_ids):
            metadata.banned.setdefault(row, []).extend(banned)
        if biases := rules.biases(token_ids, prompt_length):
            biases.update(self.params.logit_bias or {})  # a Counter adds
            metadata.logit_bias[row] = biases
        if factor := rules.eos_boost(generated):
            metadata.boosts[row] = Boost(self._eos_ids, factor)
