"""The Ray Data pipeline: read tasks for the unanswered rows, and then the predictor's stages."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import ray.data
from ray.data.block import BlockMetadata

from foveate.cluster import ray_compat
from foveate.cluster.batch.first_rows import POSITION
from foveate.cluster.batch.planning.plan import Plan
from foveate.cluster.batch.planning.scan import Chunk
from foveate.cluster.batch.sources.reader import Reader
from foveate.cluster.batch.tasks import TableRef, load
from foveate.cluster.data.pools import ActorPools
from foveate.cluster.data.stages import AnswerOptions, JobContext, add_stages, with_requests
from foveate.cluster.storage import adopt_storage_settings, storage_settings

_MAX_READERS = 16
_ROWS_PER_TABLE = 64  # that a read task holds the images of


@dataclass(frozen=True, slots=True)
class ReadRows:
    """Gives a chunk's unanswered rows, with their kept columns and their requests."""

    reader: TableRef
    chunk: Chunk
    mask: bytes  # a bit for each row
    position: int
    storage: dict[str, str]

    def __call__(self) -> Iterator[pa.Table]:
        adopt_storage_settings(self.storage)
        reader: Reader = load(self.reader)
        unit = self.chunk.unit
        table = load(self.chunk.table).take(
            np.flatnonzero(np.unpackbits(np.frombuffer(self.mask, np.uint8)))
        )
        positions = pa.array(np.arange(self.position, self.position + len(table)))
        kept = table.select(reader.roles.schema.names).append_column(POSITION, positions)
        requests = (reader.request(unit, row) for row in reader.rows(unit, table))
        step = _ROWS_PER_TABLE if reader.has_contents else len(table)
        for start in range(0, len(table), step):
            yield with_requests(kept.slice(start, step), list(itertools.islice(requests, step)))


def reads_of(plan: Plan, put: Callable[[Any], TableRef] = ray.put) -> Iterator[ReadRows]:
    """The first row is read alone, so that the first answer waits for no other."""
    reader = put(plan.reader)
    position = 0
    for chunk, mask in plan.pending():
        if isinstance(chunk.table, pa.Table):
            chunk = Chunk(chunk.unit, put(chunk.table), chunk.first, chunk.size)
        first = np.zeros_like(mask)
        first[mask.argmax()] = not position
        for own in (first, mask & ~first):
            if own.any():
                yield ReadRows(
                    reader, chunk, np.packbits(own).tobytes(), position, storage_settings()
                )
                position += int(np.count_nonzero(own))


def answer_blocks(
    plan: Plan, pools: ActorPools, answers: AnswerOptions, job: JobContext
) -> Iterator[tuple[list[TableRef], int]]:
    """References to the answered blocks, in no fixed order, with their numbers of rows."""
    reads = list(reads_of(plan))
    has_contents = plan.reader.has_contents
    readers = min(_MAX_READERS, pools.max_replicas) if has_contents else 1
    options = ray_compat.task_options(has_contents)
    with _context(pools.batches_in_flight, readers):
        dataset = ray.data.read_datasource(
            _Reads(reads),
            override_num_blocks=len(reads),
            compute=ray.data.TaskPoolStrategy(size=readers),
            **options,
        )
    dataset = ray_compat.split_blocks(dataset, pools.batch_size, options)
    yield from ray_compat.iter_block_refs(add_stages(dataset, pools, answers, None, job))


class _Reads(ray.data.Datasource):
    def __init__(self, reads: list[ReadRows]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._reads = reads

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ray.data.ReadTask(read.__call__, unknown) for read in self._reads]


@contextlib.contextmanager
def _context(max_blocks: int, max_tasks: int) -> Iterator[None]:
    """A data set copies the context in which it is made."""
    context = ray.data.DataContext.get_current().copy()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.raise_original_map_exception = True
    ray_compat.bound_driver_memory(context, max_blocks, max_tasks)
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    with ray.data.DataContext.current(context):
        yield
