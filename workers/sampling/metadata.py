"""The sampler's inputs and outputs, as plain data that can be sent to other ranks."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from foveate.workers.config.sampling_params import SamplingParams
from foveate.workers.sampling.constraint import Constraint

NO_TOKEN = -1  # sampled for a row that has no finite logit


class Penalties(NamedTuple):
    token_ids: list[int]  # the prompt and the output; the last may be a placeholder
    num_generated: int
    repetition: float
    frequency: float
    presence: float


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
        self.stop_ids = frozenset() if params.ignore_eos else eos_ids
        if params.stop_token_ids:
            self.stop_ids = self.stop_ids.union(params.stop_token_ids)
        # Grammar and bad-word masks need the previous token on the host.
        self.needs_last_token = bool(constraint.grammar or constraint.bad_words)
        # Hashed, so that nearby seeds and a request's `n` outputs share no random numbers.
        self._seed = int.from_bytes(hashlib.sha256(f"{seed}:{index}".encode()).digest()[:7])
        self._has_penalties = bool(
            params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        )

    def add_row(
        self,
        metadata: SamplingMetadata,
        row: int,
        token_ids: list[int],
        prompt_length: int,
    ) -> None:
        """`token_ids` has the prompt and the output so far. The last may be a placeholder."""
        params = self.params
        constraint = self.constraint
        generated = len(token_ids) - prompt_length
        if params.logit_bias:
            metadata.logit_bias[row] = params.logit_bias
        if self._has_penalties:
            metadata.penalties[row] = Penalties(
                token_ids.copy(),
                generated,
                params.repetition_penalty,
                params.frequency_penalty,
                params.presence_penalty,
            )
        if constraint.bad_words:
            metadata.banned[row] = constraint.banned(token_ids, generated)
        if generated < params.min_tokens and constraint.allows_other_than(self.stop_ids):
            metadata.banned.setdefault(row, []).extend(self.stop_ids)
        if constraint.bitmask:
            metadata.allowed[row] = constraint.bitmask
        if params.temperature:
            metadata.random[row] = RandomSampling(
                self._seed + generated, params.temperature, params.min_p, params.top_k, params.top_p
            )
        if params.logprobs is not None:
            metadata.num_logprobs[row] = params.logprobs
