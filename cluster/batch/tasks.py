"""Runs the job's reads, joins and writes as Ray tasks, or in threads until Ray is connected."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import pyarrow as pa
import ray
from ray.exceptions import RayTaskError

from foveate.cluster.ray_utils import pinned_to
from foveate.cluster.storage import adopt_storage_settings, storage_settings
from foveate.workers.memory.machine import usable_cores

Result = TypeVar("Result")
TableRef = Any  # a table, or a reference to one in Ray's object store

_THREADS = 4
_MAX_TASKS = 256  # at once
_RETRIES = 20  # after a lost worker or node


def load(table: TableRef) -> pa.Table:
    return ray.get(table) if isinstance(table, ray.ObjectRef) else table


def groups(items: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def shuffled(results: Iterable[Sequence[tuple[Any, TableRef]]], partition: int) -> list[TableRef]:
    """One partition's tables, from calls of `Tasks.map_tables` that each gave all partitions."""
    return [table for _, table in (own[partition] for own in results)]


@contextlib.contextmanager
def unwrapping_errors() -> Iterator[None]:
    """A task's message about the input or the output is raised without Ray's traceback."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, ValueError | OSError):
            raise error.cause from None
        raise


class Tasks:
    """`is_local` says that a task reads or writes files which only this node may have."""

    def __init__(self) -> None:
        self.on_ray = False
        self._threads = ThreadPoolExecutor(_THREADS, "foveate-task")

    def submit(
        self, function: Callable[..., Result], *arguments: Any, is_local: bool = False
    ) -> "Future[Result]":
        if not self.on_ray:
            return self._threads.submit(function, *arguments)
        task = _call.options(**_options(is_local))
        future: Future[Result] = task.remote(storage_settings(), function, arguments).future()
        return future

    def map(
        self,
        function: Callable[..., Result],
        calls: Iterable[tuple[Any, ...]],
        is_local: bool = False,
    ) -> Iterator[Result]:
        started = (self.submit(function, *call, is_local=is_local) for call in calls)
        with unwrapping_errors():
            yield from (future.result() for future in self._ahead(started, is_local))

    def map_tables(
        self,
        function: Callable[..., Iterator[tuple[Result, pa.Table | None]]],
        calls: Iterable[tuple[Any, ...]],
        is_local: bool = False,
    ) -> Iterator[list[tuple[Result, TableRef]]]:
        """For a function that yields small values with tables. The tables stay where they are."""
        if not self.on_ray:
            yield from self.map(lambda *call: list(function(*call)), calls)
            return
        task: Any = _call_generator.options(**_options(is_local))
        started = (task.remote(storage_settings(), function, call) for call in calls)
        with unwrapping_errors():
            for generator in self._ahead(started, is_local):
                refs = list(generator)
                values = ray.get(refs[::2])  # with the error, which comes in place of a value
                yield list(zip(values, refs[1::2], strict=True))

    def _ahead(self, started: Iterator[Result], is_local: bool) -> Iterator[Result]:
        """Runs a task for each core. Ray does not limit these tasks, as they reserve no CPU."""
        count = _THREADS
        if self.on_ray:
            cores = usable_cores() if is_local else ray.cluster_resources().get("CPU", 0)
            count = min(max(2, int(cores)), _MAX_TASKS)
        running: deque[Result] = deque()
        for item in started:
            running.append(item)
            if len(running) == count:
                yield running.popleft()
        yield from running


def _options(is_local: bool) -> dict[str, Any]:
    """They reserve no CPU, since the replicas may hold them all and a head node may have none."""
    node = ray.get_runtime_context().get_node_id()
    placement = pinned_to(node) if is_local else {"scheduling_strategy": "SPREAD"}
    return {"num_cpus": 0, "max_retries": _RETRIES, **placement}


@ray.remote
def _call(storage: dict[str, str], function: Any, arguments: tuple[Any, ...]) -> Any:
    adopt_storage_settings(storage)
    return function(*arguments)


@ray.remote
def _call_generator(
    storage: dict[str, str], function: Any, arguments: tuple[Any, ...]
) -> Iterator[Any]:
    adopt_storage_settings(storage)
    for value, table in function(*arguments):
        yield value
        yield table
