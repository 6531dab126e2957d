"""The preprocess and predict stages that `LLMImagePredictor` and the batch job share."""

import hashlib
import logging
import os
import pickle
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from foveate.cluster import ray_compat
from foveate.cluster.data.answer_columns import AnswerColumns
from foveate.cluster.data.choices import Chooser
from foveate.cluster.data.columns import (
    INTERNAL_COLUMNS,
    REQUEST_COLUMN,
    append_columns,
    as_table,
    check_no_clash,
)
from foveate.cluster.data.crash_isolation import CrashIsolation
from foveate.cluster.data.inference import (
    RowOutput,
    RowPredictor,
    RowPreprocessor,
    RowRequest,
    failed_output,
    failed_request,
)
from foveate.cluster.data.outages import OutageWatch
from foveate.cluster.data.ramp_up import RampUp
from foveate.cluster.data.row_settings import GivenParams, JobSampling, with_params
from foveate.cluster.storage import adopt_storage_settings
from foveate.processors.errors import RequestError
from foveate.workers.config.checks import check_float
from foveate.workers.config.options import EngineOptions
from foveate.workers.config.sampling_params import SamplingParams
from foveate.workers.executor import EngineStopped

if TYPE_CHECKING:
    from ray.data import Dataset

    from foveate.cluster.data.pools import ActorPools
    from foveate.cluster.node.env_vars import ForwardedEnv

logger = logging.getLogger(__name__)

Parser = Callable[[pa.Table], list[RowRequest]]

_NAMESPACE = "foveate-jobs"


@dataclass(frozen=True, slots=True, kw_only=True)
class AnswerOptions:
    """What the model is to produce for each row."""

    sampling_params: GivenParams | JobSampling = None
    choices: Sequence[str] | None = None
    json_schema: Mapping[str, Any] | None = None
    outage_timeout: float = 0
    has_engine_seed: bool = False  # the user chose it
    has_responses: bool = False  # each request formats its own `response`

    def __post_init__(self) -> None:
        check_float("outage_timeout", self.outage_timeout, 0)
        if isinstance(self.sampling_params, JobSampling):
            return
        if not isinstance(self.json_schema, Mapping | None):
            raise TypeError("json_schema must be a dict, such as Model.model_json_schema().")
        params = JobSampling.resolve(SamplingParams(), self.sampling_params).params
        forms = {
            "json_schema": self.json_schema,
            "choices": self.choices,
            "structured_outputs or response_format": params.structure,
        }
        if len(given := [name for name, value in forms.items() if value is not None]) > 1:
            raise ValueError(f"{given[0]} and {given[1]} both shape the answer: give only one.")
        if (choices := self.choices) is not None:
            is_text = not isinstance(choices, str) and all(isinstance(c, str) for c in choices)
            if not (is_text and all(choices)) or len(set(choices)) < max(2, len(choices)):
                raise ValueError("choices takes two or more different labels, such as yes and no.")
        self.sampling(SamplingParams())

    def sampling(self, defaults: SamplingParams) -> JobSampling:
        given = self.sampling_params
        if isinstance(given, JobSampling):
            return given
        if self.choices:
            return JobSampling.resolve(defaults, SamplingParams(temperature=0))
        form: Any = {"structured_outputs": {"json": self.json_schema}}
        if self.json_schema is not None and isinstance(given, SamplingParams):
            given = replace(given, **form)
        elif self.json_schema is not None:
            given = {**(given or {}), **form}  # type: ignore[dict-item]
        return JobSampling.resolve(defaults, given)

    def warn_about_sampling(self) -> None:
        if self.choices and self.sampling_params:
            logger.warning("choices scores every label, so sampling parameters have no effect.")

    @property
    def columns(self) -> AnswerColumns:
        has_logprobs = self.sampling(SamplingParams()).params.logprobs is not None
        return AnswerColumns(self.json_schema, self.choices, has_logprobs, self.has_responses)


@dataclass(frozen=True, slots=True, kw_only=True)
class JobContext:
    """What a stage needs only in `foveate batch`."""

    id: str
    on_gpus: bool
    hub: "ForwardedEnv"
    storage: dict[str, str] = field(repr=False)

    def enter(self) -> None:
        self.hub.apply()
        adopt_storage_settings(self.storage)

    def report_ready(self) -> None:
        ray_compat.kv_put(_NAMESPACE, self.id.encode(), "ready")

    def is_ready(self) -> bool:
        """Whether a replica has loaded the model."""
        return bool(ray_compat.kv_get(_NAMESPACE, self.id.encode()))


def with_requests(table: pa.Table, requests: Sequence[RowRequest]) -> pa.Table:
    pickled = pa.array([*map(pickle.dumps, requests)], pa.large_binary())
    return table.append_column(REQUEST_COLUMN, pickled)


def take_requests(table: pa.Table, parser: Parser | None) -> tuple[pa.Table, list[RowRequest]]:
    """Without a parser, the requests are those that an earlier stage has appended."""
    if parser:
        return table, parser(table)
    requests = [pickle.loads(cell.as_buffer()) for cell in table[REQUEST_COLUMN]]
    return table.drop_columns(REQUEST_COLUMN), requests


class Preprocess:
    """Fetches, decodes and tiles each row's images, and appends a column of requests."""

    def __init__(
        self,
        options: EngineOptions,
        answers: AnswerOptions,
        parser: Parser | None,
        job: JobContext | None,
    ) -> None:
        if job:
            job.enter()
        watch = OutageWatch(answers.outage_timeout, job.id if job else None)
        self._preprocessor = RowPreprocessor(options, watch.fetch)
        self._parser = parser
        self._isolation = CrashIsolation()

    def __call__(self, table: pa.Table) -> pa.Table:
        if REQUEST_COLUMN in table.column_names and self._parser:
            # The next stage would unpickle the user's data.
            raise ValueError(f"The column name {REQUEST_COLUMN} is reserved: rename that column.")
        table, requests = take_requests(table, self._parser)
        requests = self._isolation.run(requests, self._preprocessor, failed_request)
        return with_requests(table, requests)


class Predict:
    """Owns an engine, and appends its answers to each batch."""

    def __init__(
        self,
        options: EngineOptions,
        answers: AnswerOptions,
        parser: Parser | None,
        job: JobContext | None = None,
    ) -> None:
        if job:
            job.enter()
        if not answers.has_engine_seed:  # or replicas, and restarts, would repeat the same draws
            options = replace(options, seed=secrets.randbits(63))
        self._isolation = CrashIsolation()
        with self._isolation.starting():
            watch = OutageWatch(answers.outage_timeout, job.id if job else None)
            self._predictor = RowPredictor(options, watch.fetch)
        self._parser = parser
        self._job = job
        self._ramp_up = RampUp(is_on=job is not None and not job.on_gpus)
        self._columns = answers.columns
        self._sampling = answers.sampling(self._predictor.engine.default_params)
        self._has_json_schema = answers.json_schema is not None
        self._chooser = Chooser(self._predictor, answers.choices) if answers.choices else None
        if job:
            job.report_ready()

    def __call__(self, batch: Any) -> pa.Table:
        table, requests = take_requests(as_table(batch), self._parser)
        check_no_clash(table.column_names, self._columns.schema.names)
        try:
            with self._ramp_up.admitted(len(requests)):
                outputs = self._isolation.run(requests, self._answer, failed_output)
        except EngineStopped as error:
            if not self._job:
                raise
            # Ray restarts a process that exits, but takes an exception for the end of the job.
            logger.error("%s The replica restarts.", error)
            os._exit(1)
        answers = self._columns.table(outputs)
        if not self._job:
            answers = answers.drop_columns(INTERNAL_COLUMNS)
        return append_columns(table, answers)

    def _answer(self, requests: Sequence[RowRequest]) -> list[RowOutput]:
        if self._chooser:
            return self._chooser(requests)
        rows = [self._with_params(request) for request in requests]
        return self._predictor([request for request, _ in rows], [params for _, params in rows])

    def _with_params(self, request: RowRequest) -> tuple[RowRequest, SamplingParams]:
        request, params = with_params(request, self._sampling)
        if self._has_json_schema and params.structure != self._sampling.params.structure:
            message = "The row's sampling_params and json_schema both shape the answer: give one."
            return failed_request(RequestError(message)), params
        if request.id is None or not params.temperature or params.seed is not None:
            return request, params
        # A sampled answer must not depend on which replica gives it, or in which run.
        seed = int.from_bytes(hashlib.sha256(request.id.encode()).digest()[:7])
        return request, replace(params, seed=seed)


def add_stages(
    dataset: "Dataset",
    pools: "ActorPools",
    answers: AnswerOptions,
    parser: Parser | None,
    job: JobContext | None = None,
) -> "Dataset":
    """Without a parser, the data set must have the column that `with_requests` appends."""
    # A job's first block is small on purpose. Ray Data requires a batch size with GPUs.
    size = None if job and not pools.gpus_per_replica else pools.batch_size
    batching: dict[str, Any] = {"batch_size": size, "batch_format": "pyarrow"}
    if pools.has_preprocessors:
        dataset = dataset.map_batches(
            Preprocess,
            fn_constructor_args=(pools.options, answers, parser, job),
            **batching,
            **pools.for_preprocessors(),
        )
        parser = None
    return dataset.map_batches(
        Predict,
        fn_constructor_args=(pools.options, answers, parser, job),
        **batching,
        **pools.for_replicas(),
    )
