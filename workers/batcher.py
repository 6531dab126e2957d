"""One step of continuous batching, from the scheduler's grant to the callers' streams."""

import logging
from dataclasses import dataclass

from foveate.processors.tiles import ProcessedPrompt
from foveate.workers.answer import Answer
from foveate.workers.detokenizer import TokenTexts
from foveate.workers.generation import Generation
from foveate.workers.sampling_params import SamplingParams
from foveate.workers.scheduler import Scheduler
from foveate.workers.sequence import Sequence
from foveate.workers.step import Chunk, Executor, Sampled, Step

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Request:
    """Checked and processed: ready to be scheduled."""

    generation: Generation
    prompt: ProcessedPrompt
    params: SamplingParams
    seed: int


class Batcher:
    """Has no thread of its own, and is for one thread's use."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        texts: TokenTexts,
        eos_ids: frozenset[int],
        max_model_len: int,
    ) -> None:
        self.scheduler, self.executor = scheduler, executor
        self._texts, self._eos_ids, self._max_model_len = texts, eos_ids, max_model_len
        self._answers: dict[Sequence, tuple[Answer, Generation]] = {}
        self._sequences: dict[Generation, list[Sequence]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._answers)

    def is_queued(self, generation: Generation) -> bool:
        """True while a request waits for its first step."""
        return generation in self._sequences and self._sequences[generation][0].cached is None

    def add(self, request: Request) -> None:
        sequences = [Sequence(request.prompt) for _ in range(request.params.n)]
        self._sequences[request.generation] = sequences
        for index, sequence in enumerate(sequences):
            answer = Answer(
                index,
                sequence,
                request.params,
                request.seed,
                self._texts,
                self._eos_ids,
                self._max_model_len,
            )
            self._answers[sequence] = (answer, request.generation)
            self.scheduler.add(sequence)

    def drop(self, generation: Generation) -> None:
        """Frees all that a request holds."""
        for sequence in self._sequences.pop(generation, ()):
            if self._answers.pop(sequence, None):
                self.scheduler.remove(sequence)

    def close(self) -> None:
        for generation in list(self._sequences):
            self.drop(generation)
        self.executor.close()

    def step(self) -> None:
        if granted := self.scheduler.schedule():
            self._run(granted, self.scheduler.tiles.evict())

    def _run(self, granted: list[tuple[Sequence, int]], evict: list[int]) -> None:
        """If a step fails, its halves are run apart, down to the request that is at fault."""
        granted = [grant for grant in granted if grant[0] in self._answers]
        if not granted:
            return
        step = self._describe(granted, evict)
        try:
            results = iter(self.executor.execute(step))
        except Exception as error:
            if len(granted) == 1:
                self._fail(self._answers[granted[0][0]][1], error)
                return
        else:
            for (sequence, count), chunk in zip(granted, step.chunks, strict=True):
                self.scheduler.commit(sequence, count)
                if chunk.draw is not None:
                    self._deliver(sequence, next(results))
            return
        # Out here, the failed step's traceback no longer holds its tensors.
        self._run(granted[: len(granted) // 2], evict)
        self._run(granted[len(granted) // 2 :], evict)

    def _describe(self, granted: list[tuple[Sequence, int]], evict: list[int]) -> Step:
        step = Step([], evict=evict)
        for sequence, count in granted:
            start, prompt = sequence.computed, sequence.prompt
            for use, entry in sequence.pins.items():
                if not entry.encoded:
                    step.encode[entry.slot] = prompt.tiles[prompt.tile_uses[use].tile].pixels
            draw = self._answers[sequence][0].draw() if count == sequence.pending else None
            tokens = sequence.token_ids[start : start + count]
            rows = sequence.image_rows(count)
            step.chunks.append(
                Chunk(tokens, start, sequence.blocks, rows, sequence.long_rope, draw)
            )
        return step

    def _deliver(self, sequence: Sequence, sampled: Sampled) -> None:
        answer, generation = self._answers[sequence]
        piece = answer.append(sampled)
        if piece.finish_reason is not None:
            siblings = self._sequences[generation]
            generation.output.num_cached_tokens = siblings[0].cached or 0
            del self._answers[sequence]
            self.scheduler.remove(sequence)
            if not any(sibling in self._answers for sibling in siblings):
                del self._sequences[generation]
        generation.publish(piece)

    def _fail(self, generation: Generation, error: Exception) -> None:
        logger.debug("Request %s failed", generation.output.request_id, exc_info=error)
        self.drop(generation)
        # A new exception, since the caller may keep it and the old one holds the step's tensors.
        message = f"The model failed on this request ({type(error).__name__}: {error})."
        generation.end("error", RuntimeError(message))
