"""The protocol that every way in uses, and the threads behind it."""

import itertools
import logging
import queue
import random
import threading
from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Protocol

from foveate.processors.errors import RequestError
from foveate.processors.processor import PromptProcessor
from foveate.processors.prompts import PromptInput
from foveate.workers.batching import Batching, Request
from foveate.workers.generation import Generation
from foveate.workers.intake import Intake
from foveate.workers.sampling_params import SamplingParams
from foveate.workers.step import EngineStopped

logger = logging.getLogger(__name__)


class Engine(Protocol):
    """Safe to use from any thread."""

    @property
    def default_params(self) -> SamplingParams: ...

    @property
    def tokenizer(self) -> Any:
        """A transformers tokenizer that is the caller's to use."""

    def submit(self, prompt: PromptInput, params: SamplingParams) -> Generation:
        """Returns at once. Stream the result or wait for it; a bad prompt fails there, alone."""

    def abort(self, generation: Generation) -> None:
        """Ends a request in any state, and frees what it holds."""

    def close(self) -> None:
        """Aborts what is left, and frees the model."""


class ThreadedEngine:
    """Either back end: threads that prepare prompts, and one that runs steps."""

    def __init__(
        self,
        processor: PromptProcessor,
        batcher: Batching,
        intake: Intake,
        default_params: SamplingParams,
        seed: int,
        max_logprobs: int,
    ) -> None:
        self.processor, self.batcher, self.default_params = processor, batcher, default_params
        self._intake, self._max_logprobs = intake, max_logprobs
        self._seeds, self._request_ids = random.Random(seed), itertools.count()
        self._open: set[Generation] = set()
        self._closed: str | None = None  # why
        self._lock = threading.RLock()  # the collector may call `close` in a thread that holds it
        # Only the engine's thread touches the batcher. Others send it work; None stops it.
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._queued: deque[Generation] = deque()
        self._thread = threading.Thread(target=self._loop, name="foveate-engine", daemon=True)
        self._thread.start()

    @cached_property
    def tokenizer(self) -> Any:
        return self.processor.load_tokenizer()

    def submit(self, prompt: PromptInput, params: SamplingParams) -> Generation:
        params = params.clone()
        with self._lock:
            if self._closed:
                raise EngineStopped(self._closed)
            generation = Generation(str(next(self._request_ids)), params.n)
            seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
            self._open.add(generation)
        generation.future.add_done_callback(lambda _: self._forget(generation))
        self._intake.add(generation, partial(self._prepare, generation, prompt, params, seed))
        return generation

    def abort(self, generation: Generation) -> None:
        generation.end("abort")
        self._inbox.put(partial(self.batcher.drop, generation))

    def close(self) -> None:
        self._shut_down(None)
        self._inbox.put(None)
        self.batcher.executor.interrupt()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _shut_down(self, error: Exception | None) -> None:
        with self._lock:
            self._closed = self._closed or str(error or "This engine is closed: make a new one.")
            unfinished = list(self._open)
        self._intake.close()
        for generation in unfinished:
            generation.end("error" if error else "abort", error)

    def _forget(self, generation: Generation) -> None:
        self._intake.release(generation)
        with self._lock:
            self._open.discard(generation)

    def _prepare(
        self, generation: Generation, given: PromptInput, params: SamplingParams, seed: int
    ) -> None:
        """Finds everything that can be wrong with a request before it is admitted."""
        try:
            self._check(params)
            prompt = self.processor(given)
        except RequestError as error:
            # A new one, without the frames and their pixels.
            generation.end("error", RequestError(*error.args))
        except Exception as error:
            logger.debug("Request %s failed", generation.output.request_id, exc_info=error)
            message = f"The prompt could not be prepared ({type(error).__name__}: {error})."
            generation.end("error", RuntimeError(message))
        else:
            output = generation.output
            output.prompt, output.prompt_token_ids = prompt.text, prompt.token_ids
            output.num_image_tokens = len(prompt.image_positions)
            output.detail_reduced = prompt.detail_reduced
            self._intake.charge(generation, prompt.pixel_bytes)
            self._inbox.put(partial(self._enqueue, Request(generation, prompt, params, seed)))

    def _check(self, params: SamplingParams) -> None:
        size = self.processor.settings.vocab_size
        for name in ("stop_token_ids", "logit_bias"):
            if (largest := max(getattr(params, name) or (0,))) >= size:
                raise RequestError(f"{name} has token id {largest}; ids run to {size - 1}.")
        if (params.logprobs or 0) > self._max_logprobs:
            raise RequestError(
                f"logprobs={params.logprobs} is over the limit of {self._max_logprobs}: "
                "ask for fewer, or raise max_logprobs."
            )

    def _enqueue(self, request: Request) -> None:
        if not request.generation.output.finished:
            self.batcher.add(request)
            self._queued.append(request.generation)

    def _loop(self) -> None:
        try:
            while self._read_inbox():
                self.batcher.step()
                while self._queued and not self.batcher.is_queued(self._queued[0]):
                    self._intake.release(self._queued.popleft())
        except EngineStopped as error:
            self._shut_down(EngineStopped(f"The engine stopped. {error}"))
        except Exception as error:  # a fault of our own: no caller may be left waiting
            logger.exception("The engine stopped")
            self._shut_down(EngineStopped(f"The engine stopped ({type(error).__name__}: {error})."))
        finally:
            self.batcher.close()

    def _read_inbox(self) -> bool:
        """Waits for as long as there is nothing to compute. False means stop."""
        while not (self.batcher.busy and self._inbox.empty()):
            work = self._inbox.get()
            if work is None:
                return False
            work()
            del work  # or an idle engine would keep the last request's pixels
        return True
