"""The job's Ray Data stages. A block is one row, which holds a parcel of the job's rows.

So no stage splits or merges the blocks, and each parcel is answered and committed by itself.
"""

import hashlib
import itertools
import logging
import os
import pickle
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import pyarrow as pa
import ray

from foveate.cluster.batch.choices import Chooser
from foveate.cluster.batch.clerk import ParcelKey
from foveate.cluster.batch.formats.base import Container
from foveate.cluster.batch.quarantine import Quarantine
from foveate.cluster.batch.rows import Row, question_of, with_images
from foveate.cluster.batch.spool import unpacked
from foveate.cluster.data.inference import (
    RowOutput,
    RowPredictor,
    RowPreprocessor,
    RowRequest,
    failed_output,
    failed_request,
)
from foveate.cluster.data.row_settings import JobSampling, with_params
from foveate.cluster.node.env_vars import ForwardedEnv
from foveate.cluster.storage import adopt_storage_settings
from foveate.models.errors import ModelError
from foveate.processors.errors import RequestError
from foveate.workers.config.options import EngineOptions
from foveate.workers.config.sampling_params import SamplingParams
from foveate.workers.executor import EngineStopped

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

_STARTS_A_REPLICA = 4  # that may be killed in a row


@dataclass(frozen=True, slots=True, kw_only=True)
class Orders:
    """What every stage is told."""

    options: EngineOptions
    sampling: JobSampling
    has_json_schema: bool
    system_prompt: str | None
    choices: Sequence[str] | None
    hub: ForwardedEnv
    storage: dict[str, str] = field(repr=False)


@dataclass(frozen=True, slots=True)
class Parcel(Generic[Item]):
    key: ParcelKey
    ids: list[str]
    items: list[Item]  # questions on the way in, answers on the way out

    def as_block(self) -> pa.Table:
        return pa.table({"parcel": pa.array([pickle.dumps(self)], pa.large_binary())})


def parcel_in(block: pa.Table) -> Parcel[Any]:
    parcel: Parcel[Any] = pickle.loads(block["parcel"][0].as_buffer())
    return parcel


@dataclass(frozen=True, slots=True)
class Stretch:
    """The parcels that one read task makes. Its sheets share their container."""

    container: Container | None
    sheets: list[tuple[int, int]]  # each one's number and size
    parcel_size: int
    done: Collection[ParcelKey]

    def parcels(self) -> Iterator[tuple[ParcelKey, int]]:
        """Each with its number of rows."""
        for sheet, size in self.sheets:
            for first in range(0, size, self.parcel_size):
                if (sheet, first) not in self.done:
                    yield (sheet, first), min(self.parcel_size, size - first)

    def read(self, clerk: Any, orders: Orders) -> Iterator[pa.Table]:
        adopt_storage_settings(orders.storage)
        rows = with_images(self._rows(clerk), self.container)
        for key, count in self.parcels():
            ray.get(clerk.issue.remote(key))
            own = list(itertools.islice(rows, count))
            questions = [question_of(row, orders.system_prompt) for row in own]
            yield Parcel(key, [row.id for row in own], questions).as_block()

    def _rows(self, clerk: Any) -> Iterator[Row]:
        for sheet, parcels in itertools.groupby(self.parcels(), lambda parcel: parcel[0][0]):
            rows = unpacked(ray.get(clerk.packed_rows.remote(sheet)))
            for (_, first), count in parcels:
                yield from rows[first : first + count]


class Preprocess:
    def __init__(self, clerk: Any, orders: Orders) -> None:
        _settle_in(orders)
        self._preparer, self._quarantine = RowPreprocessor(orders.options), Quarantine(clerk)

    def __call__(self, block: pa.Table) -> pa.Table:
        parcel: Parcel[RowRequest] = parcel_in(block)
        questions = self._quarantine.run(
            ("preprocess", parcel.key),
            len(parcel.ids),
            lambda some: self._preparer(parcel.items[some]),
            failed_request,
        )
        return replace(parcel, items=questions).as_block()


class Predict:
    def __init__(self, clerk: Any, orders: Orders, replicas: int) -> None:
        _settle_in(orders)
        if ray.get(clerk.begin.remote("start")) >= _STARTS_A_REPLICA * replicas:
            raise ModelError(
                "The model's process is killed each time that it starts, most likely for lack of "
                "memory: use fewer replicas or larger machines."
            )
        self._answerer = RowPredictor(orders.options)
        clerk.end.remote("start")
        self._orders = orders
        self._quarantine = Quarantine(clerk)
        self._chooser = Chooser(self._answerer, orders.choices) if orders.choices else None

    def __call__(self, block: pa.Table) -> pa.Table:
        parcel: Parcel[RowRequest] = parcel_in(block)
        try:
            answers = self._quarantine.run(
                ("predict", parcel.key),
                len(parcel.ids),
                lambda some: self._answer(parcel.ids[some], parcel.items[some]),
                failed_output,
            )
        except EngineStopped as error:
            # Ray restarts a process that ends, but takes an exception for the end of the job.
            logger.error("%s The replica restarts.", error)
            os._exit(1)
        return Parcel(parcel.key, parcel.ids, answers).as_block()

    def _answer(self, ids: list[str], questions: list[RowRequest]) -> list[RowOutput]:
        if self._chooser:
            return self._chooser(questions)
        rows = [self._with_params(*row) for row in zip(ids, questions, strict=True)]
        return self._answerer([request for request, _ in rows], [params for _, params in rows])

    def _with_params(self, row_id: str, request: RowRequest) -> tuple[RowRequest, SamplingParams]:
        sampling = self._orders.sampling
        request, params = with_params(request, sampling)
        if self._orders.has_json_schema and params.structure != sampling.params.structure:
            message = "The row's sampling_params and --json-schema both shape the answer: give one."
            return failed_request(RequestError(message)), params
        if not params.temperature or params.seed is not None:
            return request, params
        # A sampled answer must not depend on which replica gives it, or in which run.
        seed = int.from_bytes(hashlib.sha256(row_id.encode()).digest()[:7])
        return request, replace(params, seed=seed)


def _settle_in(orders: Orders) -> None:
    orders.hub.apply()
    adopt_storage_settings(orders.storage)
