"""From rows' conversations to their answers. Whatever is wrong with a row is that row's error."""

import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from foveate.cluster.data.fetching import fetch, has_remote_images, with_fetched_images
from foveate.processors.errors import RequestError
from foveate.processors.layout import ProcessedPrompt
from foveate.processors.prompts import Chat
from foveate.workers.config.options import EngineOptions
from foveate.workers.config.outputs import RequestOutput
from foveate.workers.config.sampling_params import SamplingParams
from foveate.workers.engine.request_handle import RequestHandle
from foveate.workers.step import EngineStopped

if TYPE_CHECKING:
    from foveate.processors.processor import PromptProcessor

RowOutput = dict[str, Any]  # by column

_DOWNLOADS_AT_ONCE = 64


@dataclass(frozen=True, slots=True)
class RowRequest:
    chat: Chat
    processed: ProcessedPrompt | None = None
    error: str | None = None  # from an earlier stage


def failed_request(error: object) -> RowRequest:
    return RowRequest(Chat(messages=()), error=str(error))


def failed_output(error: str) -> RowOutput:
    counts = {"prompt_tokens": 0, "generated_tokens": 0}
    return {"finish_reason": "error", **counts, "detail_reduced": False, "error": error}


def output_columns(output: RequestOutput) -> RowOutput:
    return {
        "generated_text": None if output.error else output.outputs[0].text,
        "finish_reason": output.outputs[0].finish_reason,
        "prompt_tokens": len(output.prompt_token_ids),
        "generated_tokens": len(output.outputs[0].token_ids),
        "detail_reduced": output.detail_reduced,
        "error": output.error,
    }


def wait_for_output(handle: RequestHandle) -> RequestOutput:
    output = handle.future.result()
    if isinstance(handle.exception, EngineStopped):  # no fault of the row's
        raise handle.exception
    return output


def fetched(question: RowRequest, most_bytes: int) -> RowRequest:
    if question.error or question.processed:
        return question
    try:
        return RowRequest(with_fetched_images(question.chat, partial(fetch, most_bytes=most_bytes)))
    except RequestError as error:
        return failed_request(error)


def preprocess(question: RowRequest, processor: "PromptProcessor") -> RowRequest:
    if question.error or question.processed:
        return question
    try:
        return replace(question, processed=processor(question.chat))
    except RequestError as error:
        return failed_request(error)
    except Exception as error:
        return failed_request(
            f"The prompt could not be prepared ({type(error).__name__}: {error})."
        )


class RowPreprocessor:
    """Fetches, decodes and tiles in a process that has no weights. Threads may share one."""

    def __init__(self, options: EngineOptions) -> None:
        from foveate.cluster.launch import make_builder_here

        self._processor = make_builder_here(options).prompt_processor()
        self._fetch = partial(fetched, most_bytes=options.max_image_bytes)
        self._downloads = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)

    def __call__(self, questions: Sequence[RowRequest]) -> list[RowRequest]:
        arriving = self._downloads.map(self._fetch, questions)
        return [preprocess(question, self._processor) for question in arriving]


class RowPredictor:
    """Holds an engine. Threads may share one, which keeps the engine full between their calls."""

    def __init__(self, options: EngineOptions) -> None:
        from foveate.cluster.launch import start_engine

        self.engine = start_engine(options)
        weakref.finalize(self, self.engine.close)
        self._most_bytes = options.max_image_bytes
        self._downloads = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)

    def __call__(
        self, questions: Sequence[RowRequest], params: Sequence[SamplingParams]
    ) -> list[RowOutput]:
        started = [self._start(*pair) for pair in zip(questions, params, strict=True)]
        sent = [one.result() if isinstance(one, Future) else one for one in started]
        return [
            failed_output(one) if isinstance(one, str) else output_columns(wait_for_output(one))
            for one in sent
        ]

    def fetch_images(self, question: RowRequest) -> RowRequest:
        """With its images fetched, or with tiles that suit this engine's context."""
        prompt = question.processed
        if prompt and len(prompt.token_ids) >= self.engine.max_model_len:
            question = RowRequest(question.chat)
        return fetched(question, self._most_bytes)

    def _start(
        self, question: RowRequest, params: SamplingParams
    ) -> RequestHandle | str | Future[RequestHandle | str]:
        try:
            waits = not question.error and has_remote_images(question.chat)
        except RequestError as error:
            return str(error)
        send = partial(self._send, question, params)
        return self._downloads.submit(send) if waits else send()

    def _send(self, question: RowRequest, params: SamplingParams) -> RequestHandle | str:
        question = self.fetch_images(question)
        return question.error or self.engine.submit(question.processed or question.chat, params)
