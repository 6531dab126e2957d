"""The protocol that every way in uses, and the threads behind it."""

import itertools
import logging
import queue
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Protocol

from foveate.processors.errors import RequestError
from foveate.processors.layout import PromptSize
from foveate.processors.processor import Processor, PromptProcessor
from foveate.processors.prompts import PromptInput
from foveate.workers.config.sampling_params import SamplingParams
from foveate.workers.engine.batching import Batching, Request
from foveate.workers.engine.input_threads import InputThreads
from foveate.workers.engine.request_handle import RequestHandle
from foveate.workers.engine.stats import Stats
from foveate.workers.sampling.constraint import Constraint, mask_of
from foveate.workers.sampling.grammar import Grammars
from foveate.workers.step import EngineStopped

logger = logging.getLogger(__name__)


class Engine(Protocol):
    """Safe to use from any thread."""

    @property
    def default_params(self) -> SamplingParams: ...

    @property
    def tokenizer(self) -> Any:
        """A transformers tokenizer that is the caller's to use."""

    @property
    def max_model_len(self) -> int: ...

    @property
    def is_native(self) -> bool:
        """False for the transformers back end."""

    def submit(
        self, prompt: PromptInput, params: SamplingParams, waited: float = 0
    ) -> RequestHandle:
        """Returns at once. Stream the result or wait for it; a bad prompt fails there, alone.

        `waited` is the time that the request spent on its way here, for the statistics.
        """

    def measure(self, prompt: PromptInput) -> PromptSize:
        """What a prompt would take, also if it is too long."""

    def token_bytes(self, token_id: int) -> bytes: ...

    def stats(self) -> Stats: ...

    def check(self) -> None:
        """Raises `EngineStopped` if it can no longer answer."""

    def abort(self, handle: RequestHandle) -> None:
        """Ends a request in any state, and frees what it holds."""

    def close(self) -> None:
        """Aborts what is left, and frees the model."""


class ThreadedEngine:
    """Either back end: threads that prepare prompts, and one that runs steps."""

    def __init__(
        self,
        processor: PromptProcessor,
        batcher: Batching,
        intake: InputThreads,
        default_params: SamplingParams,
        seed: int,
        max_logprobs: int,
    ) -> None:
        self.processor, self.batcher, self.default_params = processor, batcher, default_params
        self._intake, self._max_logprobs = intake, max_logprobs
        self._seeds, self._request_ids = random.Random(seed), itertools.count()
        self._grammars = Grammars(processor.load_tokenizer, batcher.eos_ids)
        self._open: set[RequestHandle] = set()
        self._closed: str | None = None  # why
        self._lock = threading.RLock()  # the collector may call `close` in a thread that holds it
        # Only the engine's thread touches the batcher. Others send it work; None stops it.
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._queued: deque[RequestHandle] = deque()
        self._thread = threading.Thread(target=self._loop, name="foveate-engine", daemon=True)
        self._thread.start()

    @cached_property
    def tokenizer(self) -> Any:
        return self.processor.load_tokenizer()

    @property
    def max_model_len(self) -> int:
        return self.processor.settings.max_model_len

    @property
    def is_native(self) -> bool:
        return isinstance(self.processor, Processor)

    def measure(self, prompt: PromptInput) -> PromptSize:
        return self.processor.measure(prompt)

    def token_bytes(self, token_id: int) -> bytes:
        text = self.batcher.texts.of_one(token_id)
        is_partial = "\ufffd" in text
        return (is_partial and self._grammars.token_bytes(token_id)) or text.encode()

    def stats(self) -> Stats:
        stats, running = self.batcher.recorder.snapshot(), self.batcher.running()
        with self._lock:
            waiting = len(self._open - running)
        stats.values |= self.batcher.readings()
        stats.values |= {"num_requests_running": len(running), "num_requests_waiting": waiting}
        return stats

    def check(self) -> None:
        if self._closed:
            raise EngineStopped(self._closed)

    def submit(
        self, prompt: PromptInput, params: SamplingParams, waited: float = 0
    ) -> RequestHandle:
        params = params.clone()
        with self._lock:
            self.check()
            handle = RequestHandle(str(next(self._request_ids)), params.n, waited)
            seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
            self._open.add(handle)
        handle.future.add_done_callback(lambda _: self._forget(handle))
        self._intake.add(handle, partial(self._prepare, handle, prompt, params, seed))
        return handle

    def abort(self, handle: RequestHandle) -> None:
        handle.end("abort")
        self._inbox.put(partial(self.batcher.drop, handle))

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
        for handle in unfinished:
            handle.end("error" if error else "abort", error)

    def _forget(self, handle: RequestHandle) -> None:
        self._intake.release(handle)
        self.batcher.recorder.request_ended(handle)
        with self._lock:
            self._open.discard(handle)

    def _prepare(
        self, handle: RequestHandle, given: PromptInput, params: SamplingParams, seed: int
    ) -> None:
        """Finds everything that can be wrong with a request before it is admitted."""
        began = time.monotonic()
        try:
            self._check(params)
            constraint = self._constraint(params)
            prompt = self.processor(given)
        except RequestError as error:
            # A new one, without the frames and their pixels.
            handle.end("error", RequestError(*error.args))
        except Exception as error:
            logger.debug("Request %s failed", handle.output.request_id, exc_info=error)
            message = f"The prompt could not be prepared ({type(error).__name__}: {error})."
            handle.end("error", RuntimeError(message))
        else:
            output = handle.output
            output.prompt, output.prompt_token_ids = prompt.text, prompt.token_ids
            output.num_image_tokens = len(prompt.image_positions)
            output.detail_reduced = prompt.detail_reduced
            self._intake.charge(handle, prompt.pixel_bytes)
            handle.times.rendering = time.monotonic() - began
            request = Request(handle, prompt, params, seed, constraint)
            self._inbox.put(partial(self._enqueue, request))

    def _constraint(self, params: SamplingParams) -> Constraint:
        if structure := params.structure:
            return Constraint(grammar=self._grammars.start(structure))
        if params.allowed_token_ids:
            return Constraint(allowed=mask_of(params.allowed_token_ids))
        spellings = map(self.batcher.texts.spellings, params.bad_words or ())
        return Constraint(bad_words=list(itertools.chain.from_iterable(spellings)))

    def _check(self, params: SamplingParams) -> None:
        size = self.processor.settings.vocab_size
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
            if (largest := max(getattr(params, name) or (0,))) >= size:
                raise RequestError(f"{name} has token id {largest}; ids run to {size - 1}.")
        if (params.logprobs or 0) > self._max_logprobs:
            raise RequestError(
                f"logprobs={params.logprobs} is over the limit of {self._max_logprobs}: "
                "ask for fewer, or raise max_logprobs."
            )

    def _enqueue(self, request: Request) -> None:
        if not request.handle.output.finished:
            self.batcher.add(request)
            self._queued.append(request.handle)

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
