"""Runs rows through the processor and the engine. A bad row gets an error, and others go on."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from foveate.cluster.data.columns import ERROR_CODE_COLUMN, IMAGE_DIGEST_COLUMN
from foveate.cluster.data.digests import images_digest
from foveate.cluster.data.fetching import (
    Fetch,
    fetch,
    has_remote_images,
    has_videos,
    image_sources,
    with_fetched_images,
)
from foveate.processors.errors import RequestError, error_code, preprocessing_failure
from foveate.processors.layout import ProcessedPrompt
from foveate.processors.media.pages import Page
from foveate.processors.media.sources import ImageLimits
from foveate.processors.prompts import Chat
from foveate.workers.config.options import EngineOptions
from foveate.workers.config.sampling_params import SamplingParams
from foveate.workers.engine.request_handle import RequestHandle
from foveate.workers.executor import EngineStopped
from foveate.workers.outputs import CompletionOutput, Logprob, RequestOutput

if TYPE_CHECKING:
    from foveate.processors.processor import PromptProcessor
    from foveate.workers.engine.llm_engine import LLMEngine

RowOutput = dict[str, Any]  # by column name

_DOWNLOAD_THREADS = 64


@dataclass(frozen=True, slots=True)
class RowRequest:
    chat: Chat
    processed: ProcessedPrompt | None = None
    error: Exception | None = None  # from an earlier stage
    sampling: SamplingParams | Mapping[str, Any] | None = None  # the row's own
    lora: str | None = None  # a name in `lora_modules`
    wants_digest: bool = False  # only for images that are files
    digest: str | None = None  # of the images, once they are fetched
    id: str | None = None  # seeds the row's sampling
    respond: Callable[[RequestOutput, "LLMEngine"], str] | None = None  # gives its `response`


class _Submitted(NamedTuple):
    handle: RequestHandle
    digest: str | None
    num_logprobs: int | None
    respond: Callable[[RequestOutput, "LLMEngine"], str] | None


def failed_request(error: Exception) -> RowRequest:
    # The copy has no traceback, which would keep the row's images in memory.
    return RowRequest(Chat(messages=()), error=copy.copy(error))


def failed_output(error: BaseException) -> RowOutput:
    return {
        "finish_reason": "error",
        "prompt_tokens": 0,
        "generated_tokens": 0,
        "detail_reduced": False,
        "error": str(error),
        ERROR_CODE_COLUMN: error_code(error),
    }


def output_columns(handle: RequestHandle, num_logprobs: int | None) -> RowOutput:
    """Waits for the request to finish."""
    output = wait_for_output(handle)
    return {
        "generated_text": None if output.error else output.outputs[0].text,
        "finish_reason": output.outputs[0].finish_reason,
        "prompt_tokens": len(output.prompt_token_ids),
        "generated_tokens": len(output.outputs[0].token_ids),
        "detail_reduced": output.detail_reduced,
        "error": output.error,
        ERROR_CODE_COLUMN: handle.exception and error_code(handle.exception),
        **({} if num_logprobs is None else _logprob_columns(output.outputs[0], num_logprobs)),
    }


def _logprob_columns(output: CompletionOutput, count: int) -> RowOutput:
    def entry(token_id: int, step: dict[int, Logprob]) -> dict[str, Any]:
        own = step[token_id]
        return {"token": own.decoded_token, "token_id": token_id, "logprob": own.logprob}

    steps = []
    for chosen, step in zip(output.token_ids, output.logprobs or (), strict=False):
        top = sorted(step, key=lambda token_id: step[token_id].rank)[:count]
        steps.append(entry(chosen, step) | {"top_logprobs": [entry(one, step) for one in top]})
    return {"cumulative_logprob": output.cumulative_logprob, "logprobs": steps}


def with_digest(output: RowOutput, digest: str | None) -> RowOutput:
    return output | {IMAGE_DIGEST_COLUMN: digest} if digest else output


def wait_for_output(handle: RequestHandle) -> RequestOutput:
    output = handle.future.result()
    if isinstance(handle.exception, EngineStopped):  # the row did not cause this
        raise handle.exception
    return output


def _fetch_images(request: RowRequest, limits: ImageLimits, fetch: Fetch) -> RowRequest:
    if request.error or request.processed:
        return request
    try:
        request = replace(request, chat=with_fetched_images(request.chat, limits, fetch))
    except RequestError as error:
        return failed_request(error)
    if not request.wants_digest:
        return request
    return replace(request, digest=images_digest(image_sources(request.chat), limits.max_bytes))


def preprocess(
    request: RowRequest, processor: "PromptProcessor", max_tokens: int | None = None
) -> RowRequest:
    if request.error or request.processed:
        return request
    try:
        return replace(request, processed=processor(request.chat, max_tokens))
    except Exception as error:
        return failed_request(preprocessing_failure(error))


class RowPreprocessor:
    """Fetches, decodes and tiles images in a process that has no weights. Thread-safe."""

    def __init__(self, options: EngineOptions, fetch: Fetch = fetch) -> None:
        from foveate.cluster.launch import make_builder_here

        self._processor = make_builder_here(options).processor
        self._fetch = partial(_fetch_images, limits=options.image_limits, fetch=fetch)
        self._downloads = ThreadPoolExecutor(_DOWNLOAD_THREADS)

    def __call__(self, requests: Sequence[RowRequest]) -> list[RowRequest]:
        fetched = self._downloads.map(self._fetch, requests)
        # The predictor knows max_tokens, and tiles a row again if its answer needs more room.
        processed = [preprocess(request, self._processor, max_tokens=1) for request in fetched]
        # A page does not take its whole document along, nor frames their video.
        return [
            replace(new, chat=old.chat) if new.processed and _uses_parts(old.chat) else new
            for old, new in zip(requests, processed, strict=True)
        ]


def _uses_parts(chat: Chat) -> bool:
    """Whether the model sees only a part of some file."""
    return has_videos(chat) or any(isinstance(source, Page) for source in image_sources(chat))


class RowPredictor:
    """Owns an engine. Thread-safe: concurrent calls keep the engine's batch full."""

    def __init__(self, options: EngineOptions, fetch: Fetch = fetch) -> None:
        from foveate.cluster.launch import start_engine

        self.engine = start_engine(options)
        weakref.finalize(self, self.engine.close)
        self._fetch = partial(_fetch_images, limits=options.image_limits, fetch=fetch)
        self._downloads = ThreadPoolExecutor(_DOWNLOAD_THREADS)

    def __call__(
        self, requests: Sequence[RowRequest], params: Sequence[SamplingParams]
    ) -> list[RowOutput]:
        started = [self._start(*pair) for pair in zip(requests, params, strict=True)]
        submitted = [item.result() if isinstance(item, Future) else item for item in started]
        return [
            failed_output(item) if isinstance(item, Exception) else self._columns(item)
            for item in submitted
        ]

    def fetch_images(self, request: RowRequest, max_tokens: int | None = None) -> RowRequest:
        """Fetches remote images, unless the request is preprocessed and fits this engine."""
        longest = self.engine.max_model_len - self.engine.processor.settings.answer_room(max_tokens)
        if (processed := request.processed) and (
            len(processed.token_ids) > longest
            or not self.engine.processor.settings.can_encode(item.rows for item in processed.items)
        ):
            request = replace(request, processed=None)
        return self._fetch(request)

    def _start(
        self, request: RowRequest, params: SamplingParams
    ) -> _Submitted | Exception | Future[_Submitted | Exception]:
        """Submits the request now, or from a download thread if it has remote images."""
        with contextlib.suppress(RequestError):  # `_submit` reports malformed messages
            if has_remote_images(request.chat):
                return self._downloads.submit(self._submit, request, params)
        return self._submit(request, params)

    def _submit(self, request: RowRequest, params: SamplingParams) -> _Submitted | Exception:
        request = self.fetch_images(request, params.max_tokens)
        if request.error:
            return request.error
        handle = self.engine.submit(request.processed or request.chat, params, lora=request.lora)
        return _Submitted(handle, request.digest, params.logprobs, request.respond)

    def _columns(self, row: _Submitted) -> RowOutput:
        columns = output_columns(row.handle, row.num_logprobs)
        if row.respond and not columns["error"]:
            columns["response"] = row.respond(row.handle.output, self.engine)
        return with_digest(columns, row.digest)
