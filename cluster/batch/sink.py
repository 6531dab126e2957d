"""`ResumableSink`: lets a user's own Ray Data pipeline resume as `foveate batch` does."""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import ray
import ray.data
from numpy.typing import NDArray
from ray.data.block import BlockAccessor

from foveate.cluster.batch.output.committer import ROWS_PER_PART
from foveate.cluster.batch.output.folder import OutputFolder, read_part
from foveate.cluster.batch.output.lease import exclusive
from foveate.cluster.batch.output.writer import PartWriter, sole_writer
from foveate.cluster.batch.tasks import Tasks, groups, load
from foveate.cluster.data.columns import choose_column
from foveate.cluster.storage import Location, adopt_storage_settings, storage_settings
from foveate.workers.config.checks import check_int

_PARTS_PER_TASK = 256
_DIGEST_BYTES = 16


class ResumableSink(ray.data.Datasink[None]):
    """Writes a data set as Parquet part files, and tells a later run which rows it already has.

    Inside a `with` block, pass the input through `skip_finished`, and the result to
    `write_datasink`. `id_column` must be unique, and present at both ends of the pipeline.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        id_column: str = "id",
        rows_per_part: int = ROWS_PER_PART,
    ) -> None:
        self._location = Location.parse(os.fspath(path))
        self._id_column = id_column
        self._rows_per_part = check_int("rows_per_part", rows_per_part, 1)
        self._storage = storage_settings()
        self._stack: contextlib.ExitStack | None = None
        self._writer: PartWriter | None = None  # from `skip_finished` until the write has ended
        self._first_number = 0

    def __enter__(self) -> Self:
        OutputFolder(self._location)  # refuses a folder of other files, before it is locked
        with contextlib.ExitStack() as stack:
            self._check_lease = stack.enter_context(exclusive(self._location))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        if self._stack:
            self._stack.close()
        self._stack = None
        self._writer = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stack": None, "_check_lease": None}

    def skip_finished(self, dataset: ray.data.Dataset) -> ray.data.Dataset:
        """Returns the rows whose ids the folder lacks. Call it before the costly stages."""
        if self._stack is None:
            raise ValueError("Lock the folder first: `with ResumableSink(path) as sink:`.")
        self._check_lease()
        writer = self._stack.enter_context(sole_writer(self._location))
        folder = OutputFolder(self._location)
        record = {"sink_id_column": self._id_column}
        if not folder.parts:
            folder.write_record(record)
        elif (stored := folder.record().get("sink_id_column")) != self._id_column:
            owner = f"has the id_column {stored!r}" if stored else "belongs to `foveate batch`"
            raise ValueError(f"{self._location} {owner}: choose another folder.")
        self._writer = writer
        self._first_number = max(folder.parts, default=-1) + 1
        if not folder.parts:
            return dataset
        return dataset.map_batches(
            _skip_finished,  # type: ignore[arg-type]
            fn_args=(self._id_column, [self._finished(folder.parts)]),
            batch_size=None,
            batch_format="pyarrow",
        )

    def on_write_start(self, schema: pa.Schema | None = None) -> None:
        if self._writer is None:
            raise ValueError(
                "Rows would be written twice: before each write, pass the input through "
                "sink.skip_finished, inside the sink's `with` block."
            )

    def write(self, blocks: Iterable[Any], ctx: Any) -> None:
        assert self._writer is not None
        adopt_storage_settings(self._storage)
        tables = [BlockAccessor.for_block(block).to_arrow() for block in blocks]
        if tables := [table for table in tables if len(table)]:
            table = pa.concat_tables(tables, promote_options="permissive")
            _ids(table, self._id_column)
            self._writer.write(self._first_number + ctx.task_idx, table)

    def on_write_complete(self, write_result: Any) -> None:
        self._writer = None

    def on_write_failed(self, error: Exception) -> None:
        self._writer = None

    @property
    def supports_distributed_writes(self) -> bool:
        return bool(self._location.scheme)

    @property
    def min_rows_per_write(self) -> int:
        return self._rows_per_part

    def _finished(self, parts: Sequence[int]) -> Any:
        """A reference to the sorted digests of the finished ids, which each node then shares."""
        tasks = Tasks()
        tasks.on_ray = True
        calls = ((self._location, some, self._id_column) for some in groups(parts, _PARTS_PER_TASK))
        digests = np.concatenate(list(tasks.map(_read_digests, calls, not self._location.scheme)))
        digests.sort()
        return ray.put(digests)


def _ids(table: pa.Table, name: str) -> pa.ChunkedArray:
    column = table[choose_column(table.column_names, name, "id_column", ())]
    if column.null_count:
        raise ValueError(f"Some rows have no {name}: fill it in, or choose another id_column.")
    return column


def _digests(table: pa.Table, name: str) -> NDArray[np.bytes_]:
    texts = (str(one).encode() for one in _ids(table, name).to_pylist())
    joined = b"".join(hashlib.blake2b(text, digest_size=_DIGEST_BYTES).digest() for text in texts)
    return np.frombuffer(joined, f"S{_DIGEST_BYTES}")


def _read_digests(folder: Location, numbers: Sequence[int], name: str) -> NDArray[np.bytes_]:
    return np.concatenate([_digests(read_part(folder, number, [name]), name) for number in numbers])


def _skip_finished(table: pa.Table, name: str, finished: list[Any]) -> pa.Table:
    known = load(finished[0])
    own = _digests(table, name)
    return table.filter(known[np.searchsorted(known, own).clip(max=len(known) - 1)] != own)
