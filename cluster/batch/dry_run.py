"""What a job would cost, and which rows would fail, from the images' headers alone."""

import contextlib
import copy
import itertools
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

from foveate.cluster.batch.rows import Row, question_of, with_images
from foveate.cluster.batch.scratch import explaining_full_disk
from foveate.cluster.batch.spec import JobSpec
from foveate.cluster.batch.survey import Survey
from foveate.cluster.data.fetching import has_remote_images, with_fetched_images
from foveate.cluster.data.row_settings import JobSampling, with_params
from foveate.models.errors import ModelError
from foveate.models.files import resolve_files
from foveate.processors.errors import ErrorCode, RequestError, error_code
from foveate.processors.layout import PromptSize
from foveate.processors.processor import PromptProcessor
from foveate.workers.config.options import EngineOptions
from foveate.workers.startup import make_builder

logger = logging.getLogger(__name__)

_HEADER_BYTES = 2**17
_ROWS_AT_ONCE = 32
_ROWS_NAMED = 20


@dataclass(slots=True)
class Refusals:
    count: int = 0
    first: list[tuple[str, str]] = field(default_factory=list)  # ids and reasons

    def add(self, row_id: str, reason: str) -> None:
        self.count += 1
        self.first += [(row_id, reason)] * (self.count <= _ROWS_NAMED)


@dataclass(slots=True)
class Estimate:
    max_model_len: int
    rows: int = 0
    finished: int = 0
    skipped_files: int = 0
    prompt_tokens: int = 0  # of the rows that fit
    longest: int = 0
    reduced: int = 0
    too_long: Refusals = field(default_factory=Refusals)
    unreadable: Refusals = field(default_factory=Refusals)

    @property
    def fitting(self) -> int:
        return self.rows - self.too_long.count - self.unreadable.count

    def add(self, row_id: str, size: PromptSize | Exception) -> None:
        self.rows += 1
        if isinstance(size, Exception):
            is_too_long = error_code(size) is ErrorCode.PROMPT_TOO_LONG
            (self.too_long if is_too_long else self.unreadable).add(row_id, str(size))
        elif (tokens := len(size.token_ids)) >= self.max_model_len:
            self.too_long.add(row_id, f"{tokens:,} tokens")
        else:
            self.prompt_tokens += tokens
            self.longest = max(self.longest, tokens)
            self.reduced += size.detail_reduced


def estimate(spec: JobSpec, on_progress: Callable[[int], object]) -> Estimate:
    with explaining_full_disk(), ThreadPoolExecutor(_ROWS_AT_ONCE) as threads:
        survey = Survey(spec)
        survey.read_output()
        processor = _processor(survey.model.options)
        result = Estimate(processor.settings.max_model_len)
        rows = _rows(survey)
        measure = partial(_measure, processor, spec.system_prompt, survey.model.sampling)
        while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            for row, size in zip(some, threads.map(measure, some), strict=True):
                result.add(row.id, size)
            on_progress(len(some))
    result.finished = survey.input_rows - result.rows
    result.skipped_files = survey.source.skipped_files
    return result


def _processor(options: EngineOptions) -> PromptProcessor:
    """With the context and the largest image that this machine would have."""
    builder = make_builder(options, resolve_files)
    processor = builder.processor
    try:
        plan = builder.plan_here()
    except ModelError as error:  # the job itself may be meant for a cluster
        if not options.max_model_len:
            logger.warning(
                "Counting with the model's whole context, since on this machine %s", error
            )
        return processor
    processor.settings = replace(
        processor.settings, max_model_len=plan.max_model_len, max_item_rows=plan.max_item_rows
    )
    return processor


def _rows(survey: Survey) -> Iterator[Row]:
    for container, sheets in itertools.groupby(survey.unanswered(), lambda sheet: sheet.container):
        yield from with_images((row for sheet in sheets for row in sheet.rows), container)


def _measure(
    processor: PromptProcessor, system_prompt: str | None, sampling: JobSampling, row: Row
) -> PromptSize | Exception:
    question, params = with_params(question_of(row, system_prompt), sampling)
    if question.error:
        return question.error

    def from_first(count: int) -> PromptSize:
        chat = with_fetched_images(question.chat, count)
        size = processor.measure(chat, max_tokens=params.max_tokens)
        # Only a model that encodes each image as one item has this limit.
        processor.settings.check_item_rows([image.tokens for image in size.images])
        return size

    try:
        if has_remote_images(question.chat):
            with contextlib.suppress(RequestError):  # some formats keep their header at the end
                return from_first(_HEADER_BYTES)
        return from_first(processor.settings.image_limits.max_bytes)
    except RequestError as error:
        return copy.copy(error)  # without the traceback, which holds the images
