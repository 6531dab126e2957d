"""Runs the spool's rows through Ray Data, until each has come back once."""

import contextlib
import itertools
import logging
import math
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.data.block import BlockMetadata
from ray.exceptions import RayError

from foveate.cluster.batch.clerk import Clerk, ParcelKey
from foveate.cluster.batch.spool import Spool
from foveate.cluster.batch.stages import Orders, Predict, Preprocess, Stretch, parcel_in
from foveate.cluster.data.inference import RowOutput
from foveate.cluster.data.pools import ActorPools, ScalingConfig
from foveate.cluster.ray_compat import iter_blocks
from foveate.cluster.ray_utils import error_message, pinned_to
from foveate.models.errors import ModelError

logger = logging.getLogger(__name__)

Answered = tuple[ParcelKey, pa.Table, list[RowOutput]]  # with its kept columns

# Ray Data keeps statistics on every block until its run ends, so a long job takes several runs.
_PARCELS_A_RUN = 50_000
_SHEETS_A_READ = 32  # of paths. A file that holds its images has one reader.
_MOST_READERS = 16


class Pipeline:
    def __init__(self, spool: Spool, orders: Orders, scale: ScalingConfig) -> None:
        self.pools = ActorPools(orders.options, scale, sum(spool.sizes))
        self._spool, self._scale = spool, scale
        self._orders = replace(orders, options=self.pools.options)
        self._clerk: Any = None

    def answers(self) -> Generator[Answered]:
        """Each parcel once, in no fixed order."""
        home = pinned_to(ray.get_runtime_context().get_node_id())
        clerk = ray.remote(Clerk).options(num_cpus=0, **home)
        self._clerk = clerk.remote(self._spool.path, self.pools.batches_in_flight)
        try:
            for sheets in self._runs():
                yield from self._until_done(sheets)
        finally:
            ray.kill(self._clerk)

    def _runs(self) -> Iterator[list[int]]:
        counts = (math.ceil(size / self.pools.batch_size) for size in self._spool.sizes)
        totals = enumerate(itertools.accumulate(counts))
        for _, run in itertools.groupby(totals, lambda pair: pair[1] // _PARCELS_A_RUN):
            yield [sheet for sheet, _ in run]

    def _until_done(self, sheets: list[int]) -> Iterator[Answered]:
        """Ray Data retries lost actors and nodes. This goes on after what it gives up on."""
        done: set[ParcelKey] = set()
        while stretches := self._stretches(sheets, done):
            before, cause = len(done), "Ray Data returned no rows."
            try:
                ray.get(self._clerk.reset.remote())
                self._spool.unlink()
                with contextlib.closing(self._blocks(stretches)) as blocks:
                    for parcel in map(parcel_in, blocks):
                        self._clerk.receive.remote(parcel.key)
                        if parcel.key not in done:
                            done.add(parcel.key)
                            sheet, first = parcel.key
                            kept = self._spool.kept(sheet).slice(first, len(parcel.ids))
                            yield parcel.key, kept, parcel.items
            except RayError as error:
                cause = error_message(error)
                if len(done) > before:
                    logger.warning("The pipeline failed, and starts again. %s", cause)
            if len(done) == before:
                raise ModelError(f"The job cannot go on. {cause}")

    def _stretches(self, sheets: list[int], done: set[ParcelKey]) -> list[Stretch]:
        spool, stretches = self._spool, []
        for (container, _), group in itertools.groupby(sheets, self._reader_of):
            sizes = {sheet: spool.sizes[sheet] for sheet in group}
            own = frozenset(key for key in done if key[0] in sizes)
            stretches.append(Stretch(container, [*sizes.items()], self.pools.batch_size, own))
        return [stretch for stretch in stretches if any(stretch.parcels())]

    def _reader_of(self, sheet: int) -> tuple[Any, int]:
        container = self._spool.containers[sheet]
        return container, 0 if container else sheet // _SHEETS_A_READ

    def _blocks(self, stretches: list[Stretch]) -> Generator[pa.Table]:
        scale, arguments = self._scale, (self._clerk, self._orders)
        holds_images = any(stretch.container for stretch in stretches)
        readers = min(_MOST_READERS, scale.replicas.max_size) if holds_images else 1
        with _context():
            dataset = ray.data.read_datasource(
                _Parcels(stretches, *arguments),
                override_num_blocks=len(stretches),
                compute=ray.data.TaskPoolStrategy(size=readers),
                num_cpus=0,
            )
        by_block: dict[str, Any] = {"batch_size": 1, "batch_format": "pyarrow"}
        if scale.preprocessors.max_size:
            pool = self.pools.for_preprocessors()
            dataset = dataset.map_batches(
                Preprocess, fn_constructor_args=arguments, **by_block, **pool
            )
        dataset = dataset.map_batches(
            Predict,
            fn_constructor_args=(*arguments, scale.replicas.max_size),
            **by_block,
            **self.pools.for_replicas(),
        )
        yield from filter(len, iter_blocks(dataset))


class _Parcels(ray.data.Datasource):
    def __init__(self, stretches: list[Stretch], clerk: Any, orders: Orders) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._reads = [partial(stretch.read, clerk, orders) for stretch in stretches]

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ray.data.ReadTask(read, unknown) for read in self._reads]


@contextlib.contextmanager
def _context() -> Iterator[None]:
    """A data set copies the context in which it is made."""
    context = ray.data.DataContext.get_current().copy()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = 1  # every parcel leaves its stage at once
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    with ray.data.DataContext.current(context):
        yield
