"""One answer in the making: what to ask of the sampler, and what each token means for the text."""

import hashlib
from dataclasses import replace
from typing import Any

from foveate.workers.config.outputs import CompletionOutput, Logprob
from foveate.workers.config.sampling_params import SamplingParams
from foveate.workers.engine.detokenizer import Detokenizer, StopStrings, TokenTexts
from foveate.workers.sampling.constraint import Constraint
from foveate.workers.scheduler.sequence import Sequence
from foveate.workers.step import SampledToken, SamplingMetadata

_NOT_SENT: dict[str, Any] = dict.fromkeys(
    ("stop", "structured_outputs", "response_format", "allowed_token_ids", "bad_words")
)
_GREEDY = SamplingMetadata(SamplingParams(temperature=0), 0, 0, is_greedy=True)


class OutputProcessor:
    def __init__(
        self,
        index: int,
        sequence: Sequence,
        params: SamplingParams,
        seed: int,
        constraint: Constraint,
        texts: TokenTexts,
        eos_ids: frozenset[int],
        max_model_len: int,
    ) -> None:
        self.index, self._sequence, self._params, self._texts = index, sequence, params, texts
        # Hashed, so that neighbouring seeds and answers share no stream of random numbers.
        self._seed = int.from_bytes(hashlib.sha256(f"{seed}:{index}".encode()).digest()[:7])
        self._stop_ids = frozenset(params.stop_token_ids or ())
        self._end_ids = self._stop_ids if params.ignore_eos else self._stop_ids | eos_ids
        room = max_model_len - len(sequence.token_ids)
        self.max_tokens = min(params.max_tokens or room, room)
        self._penalised = bool(
            params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        )
        self._detokenizer = Detokenizer(texts, params.skip_special_tokens)
        self._stops = StopStrings(params.stop or (), params.include_stop_str_in_output)
        self._cumulative_logprob = 0.0
        self._constraint = constraint.for_answer()
        self.last_token_time = 0.0
        # Each step sends the parameters to the ranks, which have no use for the bulky ones.
        self._sent = replace(params, **_NOT_SENT)
        # Whether the next draw can be described while the last token is still on the device.
        self.draws_unseen = constraint.grammar is None and not constraint.bad_words
        self.full_length = len(sequence.token_ids) + self.max_tokens
        is_scored = params.logprobs is not None
        self._is_plain = not (is_scored or params.stop or constraint.grammar)
        is_swayed = params.temperature or self._penalised or params.logit_bias or params.min_tokens
        self._is_greedy = self.draws_unseen and not (is_swayed or is_scored or constraint.allowed)

    def draw(self) -> SamplingMetadata:
        if self._is_greedy:
            return _GREEDY
        sequence, constraint = self._sequence, self._constraint
        token_ids, generated = sequence.token_ids, sequence.generated
        banned = constraint.banned(token_ids, generated) if constraint.bad_words else []
        if generated < self._params.min_tokens and constraint.allows_other_than(self._end_ids):
            banned += sorted(self._end_ids)
        history = sequence.tokens(0, sequence.length) if self._penalised else ()
        return SamplingMetadata(self._sent, self._seed, generated, history, banned, constraint.mask)

    def append_plain(self, token_id: int) -> str | None:
        """Takes a token that adds only its text, and returns that. None: it needs `append`."""
        token_ids = self._sequence.token_ids
        may_end = token_id in self._end_ids or len(token_ids) + 1 >= self.full_length
        if may_end or not self._is_plain:
            return None
        token_ids.append(token_id)
        return self._detokenizer.push(token_id)

    def append(self, sampled: SampledToken) -> CompletionOutput:
        """Takes the next token, and returns what it adds to the output.

        A grammar that cannot go on raises `RequestError`.
        """
        token_id, params = sampled.token_id, self._params
        self._sequence.token_ids.append(token_id)
        generated = self._sequence.generated
        piece = CompletionOutput(index=self.index, token_ids=[token_id])
        if sampled.logprobs is not None:
            self._cumulative_logprob += sampled.logprobs[0][1]
            piece.cumulative_logprob = self._cumulative_logprob
            text_of = self._texts.of_one
            piece.logprobs = [{n: Logprob(p, rank, text_of(n)) for n, p, rank in sampled.logprobs}]

        ends = token_id in self._end_ids
        grammar = self._constraint.grammar
        if grammar and not ends:
            grammar.advance(token_id)
        complete = grammar is not None and grammar.must_end
        last = ends or complete or generated >= self.max_tokens
        shown = not ends or params.include_stop_str_in_output
        text = self._detokenizer.push(token_id) if shown else ""
        if last:
            text += self._detokenizer.flush()
        piece.text, stop = self._stops.push(text, may_stop=generated > params.min_tokens)
        if stop is not None:
            piece.finish_reason, piece.stop_reason = "stop", stop
        elif last:
            piece.text += self._stops.flush()
            piece.finish_reason = "stop" if ends or complete else "length"
            piece.stop_reason = token_id if token_id in self._stop_ids else None
        if grammar and (stop is not None or (ends and not grammar.may_end)):
            piece.finish_reason = "length"  # "stop" promises the whole form
        return piece
