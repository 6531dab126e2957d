"""The step loop: schedule, launch, collect. It serves both backends, on a CPU and on a GPU."""

import itertools
import logging
import time
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter

from foveate.processors.errors import ModelExecutionError, RequestError
from foveate.workers.engine.detokenizer import TokenDecoder
from foveate.workers.engine.input_processor import EngineCoreRequest
from foveate.workers.engine.output_processor import OutputProcessor
from foveate.workers.engine.prompt_logprobs import deliver_prompt_logprobs, prompt_targets
from foveate.workers.engine.rank_state import RankState
from foveate.workers.engine.request_handle import RequestHandle
from foveate.workers.engine.stats import StatsRecorder
from foveate.workers.executor import EngineStopped, Executor, OutOfMemory, RanksLost, Step
from foveate.workers.sampling.metadata import NO_TOKEN, SamplerOutput, SamplingState
from foveate.workers.scheduler.interface import SchedulerInterface, SchedulerOutput
from foveate.workers.scheduler.sequence import Sequence

logger = logging.getLogger(__name__)

_NO_FINITE_SCORE = "no token has a finite score; in float16, try dtype='float32'"
# Ranks may crash by chance or because of a request. A sequence that was in this many crashed steps,
# with no new token in between, runs alone. If that step crashes too, its request fails.
_CRASHES_TO_ISOLATE = 2
_needs_last_token = attrgetter("sampling.needs_last_token")


@dataclass(frozen=True, slots=True)
class _InFlight:
    """A step that has been launched and not yet collected."""

    scheduled: SchedulerOutput
    outputs: dict[int, OutputProcessor]  # by row of the logits; the first, where there are drafts


class EngineCore:
    """Only the engine's thread may call it, except where a method says otherwise.

    With `async_scheduling`, a step is launched before the previous one is collected, so that the
    host works while the GPU computes. The new step has placeholders for the tokens that the host
    has not seen, and the device fills them in. A sequence that turns out to have stopped wastes one
    token, in a block that nothing else has written yet, since the device runs steps in order. If
    sampling needs those tokens, as a grammar does, only the model is launched ahead. The sampler
    follows once they have arrived, so masks are computed while the model runs.

    A draft token is accepted if it is the token that the row before it sampled. Each row is sampled
    just as a step of its own would be, so drafts change no answer.
    """

    def __init__(
        self,
        scheduler: SchedulerInterface,
        executor: Executor,
        token_decoder: TokenDecoder,
        eos_ids: frozenset[int],
        max_model_len: int,
        async_scheduling: bool = False,
    ) -> None:
        self.scheduler = scheduler
        self.executor = executor
        self.token_decoder = token_decoder
        self.eos_ids = eos_ids
        self.async_scheduling = async_scheduling
        self.recorder = StatsRecorder()
        self._max_model_len = max_model_len
        self._sequences: dict[RequestHandle, list[Sequence]] = {}
        self._outputs: dict[Sequence, OutputProcessor] = {}  # of the unfinished sequences
        self._crashes: Counter[Sequence] = Counter()
        self._rank_state = RankState()
        self._in_flight: _InFlight | None = None
        self._with_placeholder: list[Sequence] = []

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or self._in_flight is not None

    def add_request(self, request: EngineCoreRequest) -> None:
        for index in range(request.params.n):
            sampling = SamplingState(
                request.params, request.seed, index, request.constraint, self.eos_ids
            )
            sequence = Sequence(request.prompt, sampling, self._max_model_len)
            sequence.adapter = request.adapter
            if not index and request.params.prompt_logprobs is not None:
                sequence.needs_prompt_logprobs = sequence.prompt_length > 1
            sequence.drafter = request.drafter.copy() if request.drafter else None
            self._sequences.setdefault(request.handle, []).append(sequence)
            self._outputs[sequence] = OutputProcessor(
                request.handle,
                index,
                sequence,
                self.token_decoder,
                self._release,
                request.prediction,
            )
            self.scheduler.add(sequence)

    def remove_request(self, handle: RequestHandle) -> None:
        """Frees everything that a request holds."""
        for sequence in self._sequences.pop(handle, ()):
            self._crashes.pop(sequence, None)
            self._outputs.pop(sequence, None)
            self.scheduler.remove(sequence)
            self._rank_state.forget([sequence])

    def step(self) -> None:
        """One iteration of `LLMEngine`'s loop."""
        try:
            scheduled = self.scheduler.schedule()
            if scheduled is None:
                self._collect()
                return
            if self._needs_isolation(scheduled):
                self.scheduler.split(scheduled)
                return
            error = self._attempt(self._launch, scheduled)
            self._collect()  # the previous step, if async scheduling left it in flight
            if error is None and scheduled.step.sampling is None:
                error = self._attempt(self._sample, scheduled)
            if error is not None:
                self._rank_state.forget(scheduled.num_tokens)
                self._recover(scheduled, error)
                return
            in_flight = self._commit(scheduled)
            if self._can_overlap(scheduled):
                self._add_placeholders(in_flight)  # the next call collects this step
            else:
                self._collect()
        except RanksLost:
            self._clear_in_flight()
            self._rank_state.forget_all()
            self.scheduler.reset()

    def _launch(self, scheduled: SchedulerOutput) -> None:
        step = scheduled.step
        if isinstance(step, Step):
            self._rank_state.add_block_tables(step, scheduled.num_tokens)
            step.prompt_targets = prompt_targets(scheduled)
        if self._in_flight and any(map(_needs_last_token, scheduled.sampled)):
            step.sampling = None
        else:
            step.sampling = self._rank_state.sampling(scheduled, self.scheduler.running)
        self.executor.launch(step)

    def _sample(self, scheduled: SchedulerOutput) -> None:
        self.executor.sample(self._rank_state.sampling(scheduled, self.scheduler.running))

    def _attempt(
        self, start: Callable[[SchedulerOutput], None], scheduled: SchedulerOutput
    ) -> Exception | None:
        """Starts a part of a step. Returns its error, if that left the executor's caches intact."""
        try:
            start(scheduled)
        except EngineStopped:
            raise
        except RanksLost as error:
            cause = error.__cause__
            # No request is blamed while a smaller step is left to try.
            shrank = isinstance(cause, OutOfMemory) and self.scheduler.shrink(
                scheduled, cause, permanent=True
            )
            self._record_crash([] if shrank else list(scheduled.num_tokens), error)
            raise
        except Exception as error:
            # The frames hold the step's tensors, and the next attempt needs that memory.
            for raised in filter(None, (error, error.__cause__)):
                traceback.clear_frames(raised.__traceback__)
            return error
        return None

    def _commit(self, scheduled: SchedulerOutput) -> _InFlight:
        """Advances scheduler state past a launched step, before its tokens arrive."""
        self.scheduler.commit(scheduled)
        self.recorder.record_step(scheduled.total_tokens)
        running = self.scheduler.running  # the previous step's tokens may have stopped some
        outputs = {row: self._outputs[s] for row, s in enumerate(scheduled.sampled) if s in running}
        if scheduled.drafts:
            sampled = scheduled.sampled
            outputs = {
                row: output
                for row, output in outputs.items()
                if not row or sampled[row - 1] is not sampled[row]
            }
        self._in_flight = _InFlight(scheduled, outputs)
        return self._in_flight

    def _can_overlap(self, scheduled: SchedulerOutput) -> bool:
        return (
            self.async_scheduling
            and not self._crashes  # steps then run one at a time, to find the request at fault
            and not (scheduled.drafts or self.scheduler.expects_drafts(scheduled))
        )

    def _add_placeholders(self, in_flight: _InFlight) -> None:
        for row, output in in_flight.outputs.items():
            sequence = output.sequence
            if len(sequence.token_ids) + 1 < sequence.max_length:
                sequence.token_ids.append(-1 - row)  # `fill_placeholders` decodes this
                self._with_placeholder.append(sequence)

    def _collect(self) -> None:
        """Waits for the step in flight, if there is one, and delivers its tokens."""
        if (in_flight := self._in_flight) is None:
            return
        self._clear_in_flight()
        try:
            output = self.executor.collect()
        except RanksLost as error:
            self._record_crash(list(in_flight.scheduled.num_tokens), error)
            raise
        self.recorder.stats.values["encoder_seconds"] += output.encoder_seconds
        if output.prompt_logprobs:
            deliver_prompt_logprobs(in_flight.scheduled, output.prompt_logprobs, self._outputs)
        if drafts := in_flight.scheduled.drafts:
            self._deliver_with_drafts(in_flight.outputs, output.samples, drafts)
        else:
            self._deliver(in_flight.outputs, output.samples)

    def _deliver_with_drafts(
        self,
        outputs: dict[int, OutputProcessor],
        samples: SamplerOutput,
        drafts: Mapping[Sequence, list[int]],
    ) -> None:
        """Delivers a token to every sequence, then one more for each draft token that it equals."""
        self.recorder.record_drafts(drafts.values())
        for offset in itertools.count():
            self._deliver(outputs, samples)
            outputs = {
                row + 1: output
                for row, output in outputs.items()
                if output.sequence in self.scheduler.running
                and drafts.get(output.sequence, [])[offset : offset + 1] == [samples.token_ids[row]]
            }
            if not outputs:
                break
            self.recorder.stats.values["spec_decode_num_accepted_tokens"] += len(outputs)
            for output in outputs.values():
                self.scheduler.accept_draft(output.sequence)

    def _deliver(self, outputs: dict[int, OutputProcessor], samples: SamplerOutput) -> None:
        """Passes each token to its output processor. On a GPU this is much of a step's time."""
        token_ids = samples.token_ids
        if NO_TOKEN in token_ids:
            for row in [row for row in outputs if token_ids[row] == NO_TOKEN]:
                sequence = outputs.pop(row).sequence
                if sequence in self.scheduler.running:  # a requeued one will be recomputed
                    self._fail(sequence, FloatingPointError(_NO_FINITE_SCORE))
        # Recorded first, since a caller that wakes up may read the statistics at once.
        self.recorder.record_tokens(outputs.values(), time.monotonic())
        if self._crashes:
            for output in outputs.values():
                self._crashes.pop(output.sequence, None)
        for row, output in outputs.items():
            try:
                output.append(token_ids[row], samples.logprobs.get(row))
            except Exception as error:  # the grammar or the parser of one request
                self._abort(output.handle, error)

    def _release(self, sequence: Sequence) -> None:
        """Frees a finished sequence."""
        self.scheduler.remove(sequence)
        self._rank_state.forget([sequence])
        if output := self._outputs.pop(sequence, None):  # None if its request was just removed
            siblings = self._sequences[output.handle]
            # The other sequences hit the blocks that the first one computed.
            output.handle.output.num_cached_tokens = siblings[0].num_cached
            if self._outputs.keys().isdisjoint(siblings):
                del self._sequences[output.handle]

    def _clear_in_flight(self) -> None:
        self._in_flight = None
        for sequence in self._with_placeholder:
            del sequence.token_ids[-1]
        self._with_placeholder.clear()

    def _recover(self, scheduled: SchedulerOutput, error: Exception) -> None:
        """Shrinks a step that was too large. Bisects any other, down to the request at fault."""
        if isinstance(error, OutOfMemory) and self.scheduler.shrink(
            scheduled, error, permanent=False
        ):
            return
        if len(scheduled.num_tokens) > 1 or scheduled.drafts:  # the retries have no drafts
            self.scheduler.split(scheduled)
            return
        for sequence in scheduled.num_tokens:
            if sequence in self.scheduler.running:
                self._fail(sequence, error)

    def _needs_isolation(self, scheduled: SchedulerOutput) -> bool:
        suspects = (seq for seq, count in self._crashes.items() if count >= _CRASHES_TO_ISOLATE)
        can_split = len(scheduled.num_tokens) > 1 or bool(scheduled.drafts)
        return can_split and any(s in scheduled.num_tokens for s in suspects)

    def _record_crash(self, sequences: list[Sequence], error: RanksLost) -> None:
        logger.warning("%s The ranks will be rebuilt, and unfinished requests resume.", error)
        for sequence in sequences:
            if self._crashes[sequence] >= _CRASHES_TO_ISOLATE:
                self._fail(sequence, error)
            elif sequence in self._outputs:
                self._crashes[sequence] += 1

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        """Fails the request of a sequence that made a step fail."""
        out_of_memory = isinstance(error, OutOfMemory) or isinstance(error.__cause__, OutOfMemory)
        self.scheduler.fail(sequence, out_of_memory)
        self._abort(self._outputs[sequence].handle, error)

    def _abort(self, handle: RequestHandle, error: Exception) -> None:
        logger.debug("Request %s failed", handle.output.request_id, exc_info=error)
        self.remove_request(handle)
        message = f"The model failed on this request ({type(error).__name__}: {error})."
        handle.abort(error if isinstance(error, RequestError) else ModelExecutionError(message))

    def running_requests(self) -> set[RequestHandle]:
        """May be called from any thread."""
        outputs = map(self._outputs.get, list(self.scheduler.running))
        return {output.handle for output in outputs if output}

    def is_queued(self, handle: RequestHandle) -> bool:
        """True while a request waits for its first step."""
        return handle in self._sequences and not self._sequences[handle][0].admitted_at

    def close(self) -> None:
        self._clear_in_flight()
        for handle in list(self._sequences):
            self.remove_request(handle)
        self.executor.close()
