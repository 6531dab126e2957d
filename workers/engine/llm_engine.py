"""The engine behind `LLM`, the Ray Data predictor and the server."""

import contextlib
import itertools
import logging
import queue
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from foveate.processors.errors import preprocessing_failure
from foveate.processors.processor import Processor, check_token_ids
from foveate.processors.prompts import PromptInput
from foveate.workers.config.lora import LoRARequest
from foveate.workers.config.sampling_params import SamplingParams
from foveate.workers.engine.core import EngineCore
from foveate.workers.engine.gc_pauses import FullCollectionPostponer
from foveate.workers.engine.gil import QuickGilSwitch
from foveate.workers.engine.input_processor import EngineCoreRequest, InputProcessor
from foveate.workers.engine.input_threads import InputThreads
from foveate.workers.engine.request_handle import RequestHandle
from foveate.workers.engine.stats import Stats
from foveate.workers.executor import EngineStopped

logger = logging.getLogger(__name__)


class LLMEngine:
    """Input threads preprocess requests, and one engine thread runs `EngineCore`. Thread-safe."""

    def __init__(
        self,
        core: EngineCore,
        input_processor: InputProcessor,
        input_threads: InputThreads,
        default_params: SamplingParams,
        seed: int,
    ) -> None:
        self.core = core
        self.processor = input_processor.processor
        self.max_model_len = self.processor.settings.max_model_len
        self.is_native = isinstance(self.processor, Processor)  # not transformers' processor
        self.default_params = default_params
        self.on_close = contextlib.ExitStack()  # closed after the model is freed
        self._input_processor = input_processor
        self._input_threads = input_threads
        self._seeds = random.Random(seed)
        self._request_ids = itertools.count()
        self._unfinished: set[RequestHandle] = set()
        self._stop_message: str | None = None
        self._lock = threading.RLock()  # garbage collection may call `close` while it is held
        # Only the engine thread touches the core. Others send it calls, and None stops it.
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._queued: deque[RequestHandle] = deque()  # in the core, waiting for a first step
        self._thread = threading.Thread(target=self._run, name="foveate-engine", daemon=True)
        self._thread.start()

    @cached_property
    def tokenizer(self) -> Any:
        """A separate transformers tokenizer, which the caller may use freely."""
        return self.processor.load_tokenizer()

    def submit(
        self,
        prompt: PromptInput,
        params: SamplingParams,
        waited: float = 0,
        group_size: int = 1,
        lora: LoRARequest | str | None = None,
    ) -> RequestHandle:
        """Returns at once. A bad prompt fails its own handle and nothing else.

        `waited` is the time that the request spent on its way here, for the statistics.
        `group_size` is the number of prompts that came in the same HTTP request. They share
        `params`, which the caller may not change: checking a copy for each could take seconds.
        `lora` is an adapter, or a name in `lora_modules`.
        """
        params = params.clone() if group_size == 1 else params
        with self._lock:
            self.check()
            handle = RequestHandle(str(next(self._request_ids)), params.n, waited)
            seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
            self._unfinished.add(handle)
        handle.future.add_done_callback(lambda _: self._on_finished(handle))
        preprocess = partial(self._preprocess, handle, prompt, params, seed, lora)
        self._input_threads.add(handle.future, preprocess, group_size)
        return handle

    def abort(self, handle: RequestHandle) -> None:
        """Ends a request in any state, and frees what it holds."""
        handle.abort()
        self._inbox.put(partial(self.core.remove_request, handle))

    def detokenize(self, token_ids: list[int]) -> str:
        if token_ids:
            check_token_ids(token_ids, self.processor.settings.vocab_size)
        return self.core.token_decoder.detokenize(token_ids)

    def token_bytes(self, token_ids: set[int]) -> dict[int, bytes]:
        """A token that is part of a character decodes to U+FFFD, so its bytes are looked up."""
        texts = {id_: self.core.token_decoder.decode_token(id_) for id_ in token_ids}
        raw_bytes = self._input_processor.grammars.token_bytes
        return {
            id_: ("\ufffd" in text and raw_bytes(id_)) or text.encode()
            for id_, text in texts.items()
        }

    def stats(self) -> Stats:
        stats = self.core.recorder.snapshot()
        running = self.core.running_requests()
        with self._lock:
            waiting = len(self._unfinished - running)
        stats.values.update(
            self.core.scheduler.stats(),
            num_requests_running=len(running),
            num_requests_waiting=waiting,
            num_requests_preprocessing=self._input_threads.num_active,
        )
        return stats

    def check(self) -> None:
        """Raises `EngineStopped` if the engine can no longer answer."""
        if self._stop_message:
            raise EngineStopped(self._stop_message)

    def close(self) -> None:
        """Aborts unfinished requests, and frees the model."""
        self._stop()
        self._inbox.put(None)
        self.core.executor.interrupt()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _preprocess(
        self,
        handle: RequestHandle,
        prompt: PromptInput,
        params: SamplingParams,
        seed: int,
        lora: LoRARequest | str | None,
    ) -> None:
        """Runs in an input thread."""
        began = time.monotonic()
        try:
            request = self._input_processor(handle, prompt, params, seed, lora)
        except Exception as error:
            logger.debug("Request %s failed", handle.output.request_id, exc_info=error)
            handle.abort(preprocessing_failure(error))
        else:
            self._input_threads.record_bytes(handle.future, request.prompt.pixel_bytes)
            handle.times.preprocessing_seconds = time.monotonic() - began
            self._inbox.put(partial(self._add_to_core, request))

    def _add_to_core(self, request: EngineCoreRequest) -> None:
        if not request.handle.output.finished:
            self.core.add_request(request)
            self._queued.append(request.handle)

    def _run(self) -> None:
        """The engine thread."""
        settings = (FullCollectionPostponer(), QuickGilSwitch())
        try:
            while True:
                # These affect the whole program, so they apply only while a GPU has work.
                is_gpu_busy = self.core.async_scheduling and self.core.has_work
                for setting in settings:
                    (setting.apply if is_gpu_busy else setting.restore)()
                if self.core.has_work and self._inbox.empty():
                    self.core.step()
                    while self._queued and not self.core.is_queued(self._queued[0]):
                        self._input_threads.release(self._queued.popleft().future)
                elif call := self._inbox.get():  # blocks while there is nothing to compute
                    call()
                    del call  # or an idle engine would keep the last request's pixels
                else:
                    break
        except EngineStopped as error:
            self._stop(EngineStopped(f"The engine stopped. {error}"))
        except Exception as error:  # a bug of ours, after which no caller may be left waiting
            logger.exception("The engine stopped")
            self._stop(EngineStopped(f"The engine stopped ({type(error).__name__}: {error})."))
        finally:
            with self.on_close:
                for setting in settings:
                    setting.restore()
                self.core.close()

    def _on_finished(self, handle: RequestHandle) -> None:
        self.core.recorder.record_finished(handle)
        with self._lock:
            self._unfinished.discard(handle)

    def _stop(self, error: EngineStopped | None = None) -> None:
        """Refuses new requests, and ends the unfinished ones."""
        with self._lock:
            message = str(error or "This engine is closed: make a new one.")
            self._stop_message = self._stop_message or message
            unfinished = list(self._unfinished)
        self._input_threads.close()
        for handle in unfinished:
            handle.abort(error)
