"""The sampler's inputs and outputs, as plain data that can be sent to other ranks.

The sampler keeps each sequence's settings and history under the sequence's index. So a step's
metadata has only what changed, and its size does not depend on the length of the answers.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import NamedTuple, TypeVar

from foveate.workers.config.sampling_params import SamplingParams
from foveate.workers.sampling.constraint import Constraint, allows_other_than, bitmask_of

NO_TOKEN = -1  # sampled for a row that has no finite logit
_GREEDY_BELOW = 1e-5  # checkpoints write temperatures such as 1e-6 to mean greedy
_T = TypeVar("_T")


class Penalties(NamedTuple):
    repetition: float
    prompt_repetition: float  # replaces `repetition` for the prompt's tokens
    frequency: float
    presence: float


class RandomSampling(NamedTuple):
    seed: int  # of the first token; each later one adds 1
    temperature: float
    min_p: float
    top_k: int
    top_p: float


class Boost(NamedTuple):
    token_ids: frozenset[int]
    factor: float  # each logit grows by this multiple of its absolute value


@dataclass(frozen=True, slots=True)
class SequenceSettings:
    """What stays the same for all of a sequence's tokens."""

    random: RandomSampling | None = None  # None is greedy
    penalties: Penalties | None = None
    prompt: Sequence[int] = ()  # only with penalties
    logit_bias: Mapping[int, float] | None = None
    allowed: bytes | None = None  # a token bitmask
    num_logprobs: int | None = None


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """Each dict has only the sequences or rows that use it. A row that is in none is greedy."""

    # By sequence index.
    added: dict[int, SequenceSettings] = field(default_factory=dict)  # replaces all that was kept
    new_tokens: dict[int, list[int]] = field(default_factory=dict)  # of the output, for penalties
    # By row of the logits.
    seq_indices: dict[int, int] = field(default_factory=dict)
    num_generated: dict[int, int] = field(default_factory=dict)  # for random rows
    drafts: dict[int, list[int]] = field(default_factory=dict)  # penalised in this row only
    logit_bias: dict[int, Mapping[int, float]] = field(default_factory=dict)
    boosts: dict[int, Boost] = field(default_factory=dict)
    banned: dict[int, list[int]] = field(default_factory=dict)
    allowed: dict[int, bytes] = field(default_factory=dict)  # token bitmasks

    def by_row(self, kept: Mapping[int, _T]) -> dict[int, _T]:
        """What is kept by sequence index, for the rows that have it."""
        if not kept:
            return {}
        return {row: kept[n] for row, n in self.seq_indices.items() if n in kept}


class TokenLogprob(NamedTuple):
    token_id: int
    logprob: float
    rank: int


@dataclass(frozen=True, slots=True)
class SamplerOutput:
    token_ids: list[int] = field(default_factory=list)
    logprobs: dict[int, list[TokenLogprob]] = field(default_factory=dict)  # sampled token first


def worst_case(rows: int, max_logprobs: int, history: int = 2) -> SamplingMetadata:
    """Every row uses every setting, and has seen `history` distinct tokens."""
    settings = SequenceSettings(
        random=RandomSampling(seed=0, temperature=1.0, min_p=0.01, top_k=50, top_p=0.9),
        penalties=Penalties(repetition=1.1, prompt_repetition=1.1, frequency=0.1, presence=0.1),
        prompt=range(history),
        logit_bias={0: 1.0},
        allowed=b"\xff",
        num_logprobs=max_logprobs,
    )
    every = range(rows)
    return SamplingMetadata(
        added=dict.fromkeys(every, settings),
        new_tokens={row: [1] for row in every},
        seq_indices={row: row for row in every},
        num_generated=dict.fromkeys(every, 2),
        drafts={row: [2] for row in every},
        boosts=dict.fromkeys(every, Boost(frozenset([2]), 0.5)),
        banned={row: [3] for row in every},
    )


class SamplingState:
    """Turns one sequence's `SamplingParams` into its rows of each step's `SamplingMetadata`."""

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
        self._settings = SequenceSettings(
            random=_random_sampling(params, seed, index),
            penalties=_penalties(params, constraint),
            logit_bias=params.logit_bias or None,
            allowed=None if constraint.grammar else constraint.bitmask,
            num_logprobs=params.logprobs,
        )
        self._has_limits = bool(
            constraint.grammar or constraint.bad_words or constraint.rules or params.min_tokens
        )
        self.is_plain = not self._has_limits and self._settings == SequenceSettings()
        self.needs_last_token = constraint.needs_last_token or bool(self._settings.penalties)
        self._num_sent: int | None = None  # tokens that the sampler has; None before the settings
        self._draft_bitmasks: list[bytes] = []

    def forget_sent(self) -> None:
        """The next row sends the settings and the whole history again."""
        self._num_sent = None

    def check_draft(self, draft: list[int]) -> int:
        """How many draft tokens come before a stop token, or one that the grammar refuses."""
        draft = list(takewhile(lambda token_id: token_id not in self.stop_ids, draft))
        if not self.constraint.grammar:
            return len(draft)
        self._draft_bitmasks = self.constraint.grammar.look_ahead(draft)
        return len(self._draft_bitmasks)

    def write_row(
        self,
        metadata: SamplingMetadata,
        row: int,
        seq_index: int,
        token_ids: list[int],
        prompt_length: int,
    ) -> None:
        """`token_ids` has the prompt and the output so far.

        The last may be a placeholder, unless `needs_last_token`.
        """
        settings = self._settings
        metadata.seq_indices[row] = seq_index
        if self._num_sent is None:
            prompt = token_ids[:prompt_length] if settings.penalties else ()
            metadata.added[seq_index] = replace(settings, prompt=prompt)
            self._num_sent = prompt_length
        if settings.penalties:
            metadata.new_tokens[seq_index] = token_ids[self._num_sent :]
            self._num_sent = len(token_ids)
        if settings.random:
            metadata.num_generated[row] = len(token_ids) - prompt_length
        if self._has_limits:
            self._write_limits(metadata, row, token_ids, prompt_length, self.constraint.bitmask)

    def write_draft_row(
        self,
        metadata: SamplingMetadata,
        row: int,
        token_ids: list[int],
        prompt_length: int,
        draft: list[int],
    ) -> None:
        """The row after a start of the checked draft, just as if those tokens had been sampled."""
        metadata.seq_indices[row] = metadata.seq_indices[row - 1]
        if self._settings.penalties:
            metadata.drafts[row] = draft
        if self._settings.random:
            metadata.num_generated[row] = len(token_ids) + len(draft) - prompt_length
        if self._has_limits:
            bitmask = self.constraint.bitmask
            if self.constraint.grammar:
                bitmask = self._draft_bitmasks[len(draft) - 1]
            token_ids += draft  # not a copy, whose cost grows with the answer
            self._write_limits(metadata, row, token_ids, prompt_length, bitmask)
            del token_ids[-len(draft) :]

    def _write_limits(
        self,
        metadata: SamplingMetadata,
        row: int,
        token_ids: list[int],
        prompt_length: int,
        bitmask: bytes | None,
    ) -> None:
        """The settings that change from token to token."""
        constraint = self.constraint
        generated = len(token_ids) - prompt_length
        if constraint.grammar and bitmask:
            metadata.allowed[row] = bitmask
        banned = constraint.banned(token_ids, generated)
        if generated < self.params.min_tokens and allows_other_than(bitmask, self.stop_ids):
            banned += self.stop_ids
        if rules := constraint.rules:
            forced = rules.forced(token_ids, prompt_length, self.params.max_tokens)
            if forced is not None:
                metadata.allowed[row] = bitmask_of([forced])
                return
            banned += rules.banned(token_ids, prompt_length, self._eos_ids)
            if biases := rules.biases(token_ids, prompt_length):
                metadata.logit_bias[row] = biases
            if factor := rules.eos_boost(generated):
                metadata.boosts[row] = Boost(self._eos_ids, factor)
        if banned:
            metadata.banned[row] = banned


def _random_sampling(params: SamplingParams, seed: int, index: int) -> RandomSampling | None:
    if params.temperature < _GREEDY_BELOW or params.top_k == 1:
        return None
    # Hashed, so that nearby seeds and a request's `n` outputs share no random numbers.
    hashed = int.from_bytes(hashlib.sha256(f"{seed}:{index}".encode()).digest()[:7])
    return RandomSampling(hashed, params.temperature, params.min_p, params.top_k, params.top_p)


def _penalties(params: SamplingParams, constraint: Constraint) -> Penalties | None:
    in_prompt = 1 / constraint.rules.encoder_repetition_penalty if constraint.rules else 1.0
    penalties = Penalties(
        params.repetition_penalty,
        params.repetition_penalty * in_prompt,
        params.frequency_penalty,
        params.presence_penalty,
    )
    return None if penalties == (1, 1, 0, 0) else penalties
