"""What both back ends do between steps: keep each request's answers, and survive a lost rank."""

import itertools
import logging
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from foveate.processors.errors import RequestError
from foveate.processors.layout import ProcessedPrompt
from foveate.workers.config.sampling_params import SamplingParams
from foveate.workers.engine.detokenizer import TokenTexts
from foveate.workers.engine.output_processor import OutputProcessor
from foveate.workers.engine.request_handle import RequestHandle
from foveate.workers.engine.stats import Recorder
from foveate.workers.sampling.constraint import Constraint
from foveate.workers.scheduler.sequence import Sequence
from foveate.workers.step import Executor, RanksLost, SampledToken

logger = logging.getLogger(__name__)

# Ranks may be lost by chance, or because of a request. One that was there each time, with no new
# token in between, runs alone; and if that ends the same way, it is the cause.
_LOSSES_TO_SUSPECT = 2


@dataclass(frozen=True, slots=True)
class Request:
    """Checked and processed: ready to be scheduled."""

    handle: RequestHandle
    prompt: ProcessedPrompt
    params: SamplingParams
    seed: int
    constraint: Constraint = field(default_factory=Constraint)


class Batching(ABC):
    """Has no thread of its own, and is for one thread's use."""

    def __init__(
        self, executor: Executor, texts: TokenTexts, eos_ids: frozenset[int], max_model_len: int
    ) -> None:
        self.executor, self.recorder = executor, Recorder()
        self._values, self._histograms = self.recorder.stats.values, self.recorder.stats.histograms
        self.texts, self.eos_ids, self._max_model_len = texts, eos_ids, max_model_len
        self._answers: dict[Sequence, tuple[OutputProcessor, RequestHandle]] = {}
        self._sequences: dict[RequestHandle, list[Sequence]] = {}
        self._losses: Counter[Sequence] = Counter()

    @abstractmethod
    def step(self) -> None: ...

    @abstractmethod
    def _enqueue(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def _release(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def _running(self) -> list[Sequence]: ...

    @property
    def busy(self) -> bool:
        return bool(self._answers)

    def readings(self) -> dict[str, float]:
        """The values of `Stats` that the books give. For any thread."""
        return {}

    def running(self) -> set[RequestHandle]:
        """The requests that are being computed. For any thread."""
        entries = (self._answers.get(sequence) for sequence in self._running())
        return {entry[1] for entry in entries if entry}

    def is_queued(self, handle: RequestHandle) -> bool:
        """True while a request waits for its first step."""
        return handle in self._sequences and self._sequences[handle][0].cached is None

    def add(self, request: Request) -> None:
        sequences = [Sequence(request.prompt) for _ in range(request.params.n)]
        self._sequences[request.handle] = sequences
        for index, sequence in enumerate(sequences):
            answer = OutputProcessor(
                index,
                sequence,
                request.params,
                request.seed,
                request.constraint,
                self.texts,
                self.eos_ids,
                self._max_model_len,
            )
            self._answers[sequence] = (answer, request.handle)
            self._enqueue(sequence)

    def drop(self, handle: RequestHandle) -> None:
        """Frees all that a request holds."""
        for sequence in self._sequences.pop(handle, ()):
            self._losses.pop(sequence, None)
            if self._answers.pop(sequence, None):
                self._release(sequence)

    def close(self) -> None:
        for handle in list(self._sequences):
            self.drop(handle)
        self.executor.close()

    def _deliver(self, results: Iterable[tuple[Sequence, SampledToken]]) -> None:
        """A step's tokens. On a GPU this loop is a large part of a step, so it makes few calls."""
        now, earlier = time.monotonic(), []
        for sequence, sampled in results:
            if (entry := self._answers.get(sequence)) is None:  # a sibling has just failed
                continue
            answer, handle = entry
            if answer.last_token_time:
                earlier.append(answer.last_token_time)
            else:
                self._note_first_token(sequence, handle, now)
            answer.last_token_time = now
            if self._losses:
                self._losses.pop(sequence, None)
            if (text := answer.append_plain(token_id := sampled.token_id)) is not None:
                handle.extend(answer.index, token_id, text)
            else:
                self._note_later_tokens(earlier, now)  # a caller that wakes may read the figures
                self._append(sequence, sampled)
        self._note_later_tokens(earlier, now)

    def _append(self, sequence: Sequence, sampled: SampledToken) -> None:
        answer, handle = self._answers[sequence]
        try:
            piece = answer.append(sampled)
        except RequestError as error:
            self.drop(handle)
            handle.end("error", RequestError(*error.args))
            return
        if piece.finish_reason is not None:
            siblings = self._sequences[handle]
            handle.output.num_cached_tokens = siblings[0].cached or 0
            del self._answers[sequence]
            self._release(sequence)
            if not any(sibling in self._answers for sibling in siblings):
                del self._sequences[handle]
        handle.publish(piece)

    def _note_step(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            times = self._answers[sequence][1].times
            times.first_step = times.first_step or time.monotonic()

    def _note_later_tokens(self, earlier: list[float], now: float) -> None:
        """Empties `earlier`: for each token, the time of the one before it."""
        self._values["generation_tokens"] += len(earlier)
        for then, same in itertools.groupby(earlier):
            self._histograms["inter_token_latency_seconds"].add(now - then, len(list(same)))
        earlier.clear()

    def _note_first_token(self, sequence: Sequence, handle: RequestHandle, now: float) -> None:
        self._values["generation_tokens"] += 1
        if not (times := handle.times).first_token:
            times.first_token = now
            self._histograms["time_to_first_token_seconds"].add(now - times.arrived)
            self._values["prompt_tokens"] += sequence.prompt_length
            self._values["prompt_tokens_cached"] += sequence.cached or 0

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        handle = self._answers[sequence][1]
        logger.debug("Request %s failed", handle.output.request_id, exc_info=error)
        self.drop(handle)
        # A new exception, since the caller may keep it and the old one holds the step's tensors.
        message = f"The model failed on this request ({type(error).__name__}: {error})."
        handle.end("error", RuntimeError(message))

    def _is_suspect(self, sequence: Sequence) -> bool:
        return self._losses[sequence] >= _LOSSES_TO_SUSPECT

    def _note_loss(self, present: Iterable[Sequence], error: RanksLost) -> None:
        logger.warning("%s The ranks will be rebuilt, and unfinished requests resume.", error)
        for sequence in present:
            if self._is_suspect(sequence):
                self._fail(sequence, error)
            elif sequence in self._answers:
                self._losses[sequence] += 1
