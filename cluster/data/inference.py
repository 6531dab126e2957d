"""Runs rows through the processor and the engine. A bad row gets an error, and others go on."""

import contextlib
import copy
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from foveate.cluster.data.columns import ERROR_CODE_COLUMN, IMAGE_DIGEST_COLUMN
from foveate.cluster.data.digests import images_digest
from foveate.cluster.data.fetching import has_remote_images, with_fetched_images
from foveate.processors.errors import RequestError, error_code, preprocessing_failure
from foveate.processors.layout import ProcessedPrompt
from foveate.processors.prompts import Chat, ImageInput, parse_messages
from foveate.workers.config.options import EngineOptions
from foveate.workers.config.sampling_params import SamplingParams
from foveate.workers.engine.request_handle import RequestHandle
from foveate.workers.executor import EngineStopped
from foveate.workers.outputs import RequestOutput

if TYPE_CHECKING:
    from foveate.processors.processor import PromptProcessor

RowOutput = dict[str, Any]  # by column name

_DOWNLOAD_THREADS = 64


@dataclass(frozen=True, slots=True)
class RowRequest:
    chat: Chat
    processed: ProcessedPrompt | None = None
    error: Exception | None = None  # from an earlier stage
    sampling: SamplingParams | Mapping[str, Any] | None = None  # the row's own
    wants_digest: bool = False  # only for images that are files
    digest: str | None = None  # of the images, once they are fetched


class _Submitted(NamedTuple):
    handle: RequestHandle
    digest: str | None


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


def output_columns(handle: RequestHandle) -> RowOutput:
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
    }


def with_digest(output: RowOutput, digest: str | None) -> RowOutput:
    return output | {IMAGE_DIGEST_COLUMN: digest} if digest else output


def wait_for_output(handle: RequestHandle) -> RequestOutput:
    output = handle.future.result()
    if isinstance(handle.exception, EngineStopped):  # the row did not cause this
        raise handle.exception
    return output


def _fetch_images(request: RowRequest, max_bytes: int) -> RowRequest:
    if request.error or request.processed:
        return request
    try:
        request = replace(request, chat=with_fetched_images(request.chat, max_bytes))
    except RequestError as error:
        return failed_request(error)
    if not request.wants_digest:
        return request
    parts = (part for message in parse_messages(request.chat) for part in message.parts)
    sources: list[Any] = [part.source for part in parts if isinstance(part, ImageInput)]
    return replace(request, digest=images_digest(sources, max_bytes))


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

    def __init__(self, options: EngineOptions) -> None:
        from foveate.cluster.launch import make_builder_here

        self._processor = make_builder_here(options).processor
        self._max_image_bytes = options.max_image_bytes
        self._downloads = ThreadPoolExecutor(_DOWNLOAD_THREADS)

    def __call__(self, requests: Sequence[RowRequest]) -> list[RowRequest]:
        fetched = self._downloads.map(lambda r: _fetch_images(r, self._max_image_bytes), requests)
        # The predictor knows max_tokens, and tiles a row again if its answer needs more room.
        return [preprocess(request, self._processor, max_tokens=1) for request in fetched]


class RowPredictor:
    """Owns an engine. Thread-safe: concurrent calls keep the engine's batch full."""

    def __init__(self, options: EngineOptions) -> None:
        from foveate.cluster.launch import start_engine

        self.engine = start_engine(options)
        weakref.finalize(self, self.engine.close)
        self._max_image_bytes = options.max_image_bytes
        self._downloads = ThreadPoolExecutor(_DOWNLOAD_THREADS)

    def __call__(
        self, requests: Sequence[RowRequest], params: Sequence[SamplingParams]
    ) -> list[RowOutput]:
        started = [self._start(*pair) for pair in zip(requests, params, strict=True)]
        submitted = [item.result() if isinstance(item, Future) else item for item in started]
        return [
            failed_output(item)
            if isinstance(item, Exception)
            else with_digest(output_columns(item.handle), item.digest)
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
        return _fetch_images(request, self._max_image_bytes)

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
        handle = self.engine.submit(request.processed or request.chat, params)
        return _Submitted(handle, request.digest)
