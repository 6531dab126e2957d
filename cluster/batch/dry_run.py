"""What a job would cost, and which rows would fail, from the images' headers alone."""

import contextlib
import copy
import itertools
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

from foveate.cluster.batch.planning.plan import Plan
from foveate.cluster.batch.spec import JobModel, JobSpec
from foveate.cluster.batch.tasks import Tasks, load
from foveate.cluster.data.fetching import has_remote_images, has_videos, with_fetched_images
from foveate.cluster.data.inference import RowRequest
from foveate.cluster.data.row_settings import JobSampling, with_params
from foveate.cluster.embedded import shared_ray
from foveate.models.errors import ModelError
from foveate.processors.errors import ErrorCode, RequestError, error_code
from foveate.processors.layout import PromptSize
from foveate.processors.processor import PromptProcessor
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
        if self.count <= _ROWS_NAMED:
            self.first.append((row_id, reason))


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
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(_ROWS_AT_ONCE) as threads:
        tasks = Tasks()

        def connect() -> None:
            stack.enter_context(shared_ray.use("local"))
            tasks.on_ray = True

        plan = Plan(spec, tasks, connect, may_defer=True)
        plan.compute(spec.overwrite, spec.retry_errors)
        processor = _processor(plan.model)
        result = Estimate(processor.settings.max_model_len)
        rows = _requests(plan)
        measure = partial(_measure, processor, plan.model.sampling)
        while some := dict(itertools.islice(rows, _ROWS_AT_ONCE)):
            for row_id, size in zip(some, threads.map(measure, some.values()), strict=True):
                result.add(row_id, size)
            on_progress(len(some))
    result.finished = plan.scan.rows - result.rows
    result.skipped_files = plan.source.skipped_files
    return result


def _processor(model: JobModel) -> PromptProcessor:
    """With the context and the largest image that this machine would have."""
    builder = make_builder(model.options, model.resolve)
    processor = builder.processor
    try:
        plan = builder.plan_here()
    except ModelError as error:  # the job itself may be meant for a cluster
        if not model.options.max_model_len:
            logger.warning(
                "Counting with the model's whole context, since on this machine %s", error
            )
        return processor
    processor.settings = replace(
        processor.settings, max_model_len=plan.max_model_len, max_item_rows=plan.max_item_rows
    )
    return processor


def _requests(plan: Plan) -> Iterator[tuple[str, RowRequest]]:
    for chunk, mask in plan.pending():
        for row in plan.reader.rows(chunk.unit, load(chunk.table)[: chunk.size].filter(mask)):
            yield row.id, plan.reader.request(chunk.unit, row)


def _measure(
    processor: PromptProcessor, sampling: JobSampling, request: RowRequest
) -> PromptSize | Exception:
    request, params = with_params(request, sampling)
    if request.error:
        return request.error

    limits = processor.settings.image_limits

    def from_first(count: int) -> PromptSize:
        chat = with_fetched_images(request.chat, replace(limits, max_bytes=count))
        size = processor.measure(chat, max_tokens=params.max_tokens)
        # Only a model that encodes each image as one item has this limit.
        processor.settings.check_item_rows([image.tokens for image in size.images])
        return size

    try:
        if has_remote_images(request.chat) and not has_videos(request.chat):
            with contextlib.suppress(RequestError):  # some formats keep their header at the end
                return from_first(_HEADER_BYTES)
        return from_first(limits.max_bytes)
    except RequestError as error:
        return copy.copy(error)  # without the traceback, which holds the images
