"""Turns one sequence's tokens into text, checks its stop conditions and writes to its handle."""

from collections.abc import Callable

from foveate.workers.config.repetition import RepetitionDetectionParams
from foveate.workers.drafts.sources import count_predicted
from foveate.workers.engine.detokenizer import Detokenizer, StopStrings, TokenDecoder
from foveate.workers.engine.repetition import RepetitionDetector
from foveate.workers.engine.reply_parser import ReplyDelta, ReplyParser
from foveate.workers.engine.request_handle import RequestHandle
from foveate.workers.outputs import FinishReason, Logprob
from foveate.workers.sampling.metadata import TokenLogprob
from foveate.workers.scheduler.sequence import Sequence


class OutputProcessor:
    def __init__(
        self,
        handle: RequestHandle,
        index: int,
        sequence: Sequence,
        decoder: TokenDecoder,
        release: Callable[[Sequence], None],
        prediction: list[int] | None = None,
    ) -> None:
        """`release` is called when the sequence finishes, before its caller hears of that."""
        params = sequence.sampling.params
        self._params = params
        self.handle = handle
        self.sequence = sequence
        self.last_token_time = 0.0
        self._index = index
        self._release = release
        self._prediction = prediction
        reply = sequence.prompt.reply
        tag_ids = decoder.added_tokens_in(*reply.literals).values() if reply else ()
        self._detokenizer = Detokenizer(decoder, params.skip_special_tokens, tag_ids)
        self._stop_strings: StopStrings | None = None
        if params.stop:
            skipped = decoder.special_tokens_in(*params.stop) if params.skip_special_tokens else {}
            self._stop_strings = StopStrings(
                params.stop, params.include_stop_str_in_output, skipped
            )
        self._stop_ids = sequence.sampling.stop_ids
        self._grammar = sequence.sampling.constraint.grammar
        self._parser: ReplyParser | None = None
        if reply and (reply.offer or reply.reasoning):
            self._parser = ReplyParser(reply, self._grammar.start if self._grammar else None)
        self._repetition: RepetitionDetector | None = None
        if detection := params.repetition_detection:
            given = detection if isinstance(detection, RepetitionDetectionParams) else None
            self._repetition = RepetitionDetector(given, decoder.decode_token)

    def append(self, token_id: int, logprobs: list[TokenLogprob] | None) -> None:
        """Adds the next token. Raises `RequestError` if the sequence's grammar cannot go on."""
        sequence = self.sequence
        grammar = self._grammar
        sequence.token_ids.append(token_id)
        finish_reason: FinishReason | None = None
        stop_reason: int | str | None = None

        is_stop_token = token_id in self._stop_ids
        is_hidden = is_stop_token and not self._params.include_stop_str_in_output
        text = "" if is_hidden else self._detokenizer.push(token_id)
        if grammar and not is_stop_token:
            sequence.sampling.constraint.bitmask = grammar.advance(token_id)
        delta = self._parse(self._parser, text) if self._parser else None
        if is_stop_token:
            # With a grammar, "stop" promises that the structure is complete.
            finish_reason = "stop" if grammar is None or grammar.may_end else "length"
            stop_reason = token_id if token_id in (self._params.stop_token_ids or ()) else None
        elif grammar and grammar.must_end:
            finish_reason = "stop"
        if len(sequence.token_ids) >= sequence.max_length:
            finish_reason = finish_reason or "length"
        if (
            self._repetition
            and self._repetition.push(token_id)
            and not finish_reason
            and len(sequence.token_ids) - sequence.prompt_length >= self._params.min_tokens
        ):
            finish_reason = "repetition"
            stop_reason = "repetition_detected"

        rest = self._detokenizer.flush() if finish_reason else ""
        if self._parser and finish_reason:
            self._parser.finish(rest)
        text = delta.text if delta else text + rest
        in_calls = self._parser and self._parser.in_calls
        if self._stop_strings:
            may_stop = len(sequence.token_ids) - sequence.prompt_length > self._params.min_tokens
            text, stop_string = self._stop_strings.push(text, may_stop, token_id)
            if stop_string is not None:
                finish_reason = "length" if grammar and not grammar.is_waiting else "stop"
                stop_reason = stop_string
            elif finish_reason or in_calls:
                text += self._stop_strings.flush()
                self._stop_strings = None

        if finish_reason:
            self._release(sequence)
            if prediction := self._prediction:
                accepted = count_predicted(prediction, sequence.token_ids[sequence.prompt_length :])
                self.handle.record_prediction(self._index, accepted, len(prediction) - accepted)
        decoded = self._decode_logprobs(logprobs) if logprobs else None
        self.handle.append(self._index, token_id, text, decoded, finish_reason, stop_reason, delta)

    def set_prompt_logprobs(self, first: int, logprobs: list[list[TokenLogprob]]) -> None:
        """For the prompt's tokens from index `first` on. After a preemption they come again."""
        entries = self.handle.output.prompt_logprobs
        assert entries is not None
        end = first + len(logprobs)
        entries[first:end] = map(self._decode_logprobs, logprobs)
        if end == len(entries):
            self.sequence.needs_prompt_logprobs = False

    def _parse(self, parser: ReplyParser, text: str) -> ReplyDelta:
        grammar = self._grammar
        was_waiting = grammar and grammar.is_waiting
        delta = parser.push(text)
        if grammar and was_waiting and not grammar.is_waiting:
            self.sequence.sampling.constraint.bitmask = grammar.next_bitmask()
        return delta

    def _decode_logprobs(self, logprobs: list[TokenLogprob]) -> dict[int, Logprob]:
        return {
            id_: Logprob(logprob, rank, self._detokenizer.decoder.decode_token(id_))
            for id_, logprob, rank in logprobs
        }
