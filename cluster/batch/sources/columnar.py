"""Parquet and Arrow files. Columns of bytes are read only for the rows that are answered."""

import contextlib
import itertools
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from foveate.cluster.batch.sources.base import (
    BATCH,
    PLACE,
    ROWS_PER_CHUNK,
    ColumnHints,
    DamagedFile,
    Format,
    MapUnits,
    Unit,
    as_damage,
    file_of,
)
from foveate.cluster.batch.sources.references import resolved
from foveate.cluster.storage import Location
from foveate.processors.media.sources import EncodedImage

_IMAGES_PER_READ = 16
_BUFFER_BYTES = 2**20  # without one, a row group's whole column is read at once
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_INT32 = re.compile(r"-?\d{1,9}")
_FAULTS = (OSError, pa.ArrowException)


class Columnar(Format):
    place_name = "row"

    def __init__(self, units: Sequence[Unit], hints: ColumnHints, map_units: MapUnits[Any]) -> None:
        read = list(dict.fromkeys(map_units(self._schema_or_error, units)))
        if not (schemas := [schema for schema in read if isinstance(schema, pa.Schema)]):
            raise ValueError(read[0])
        try:
            stored = pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise ValueError(
                f"The files disagree on a column ({error}): give files of one schema."
            ) from None
        # The bytes stay out of the output, but a file's name is worth having there.
        self._paths = {
            f"{field.name}_path": field.name
            for field in stored
            if _is_named_file(field.type) and f"{field.name}_path" not in stored.names
        }
        stored = [f.with_type(pa.string()) if f.type == pa.string_view() else f for f in stored]
        self.schema = pa.schema([*stored, *((name, pa.string()) for name in self._paths)])

    def add_partition_columns(self, units: Sequence[Unit]) -> None:
        """A folder such as `label=cat` gives its rows a column, typed as pyarrow types it."""
        types: dict[str, pa.DataType] = {}
        for unit in units:
            for name, value in _partitions(unit).items():
                if value is not None and not _INT32.fullmatch(value):
                    types[name] = pa.string()
                types.setdefault(name, pa.int32())
        new = [(name, kind) for name, kind in types.items() if name not in self.schema.names]
        self.schema = pa.schema([*self.schema, *new])

    def tables(self, unit: Unit, names: Sequence[str]) -> Iterator[pa.Table]:
        file = file_of(unit)
        first = 0
        with as_damage(file, _FAULTS):
            own = self._schema(file).names
            paths = {n: self._paths[n] for n in names if self._paths.get(n) in own}
            fixed = {n: v for n, v in _partitions(unit).items() if n in names and n not in own}
            for batch in self._batches(file, [n for n in names if n in own], [*paths.values()]):
                columns = {name: batch[name] for name in names if name in own}
                columns |= {name: batch[whole].field("path") for name, whole in paths.items()}
                columns |= {n: pa.array([v] * len(batch), pa.string()) for n, v in fixed.items()}
                columns |= {BATCH: batch[BATCH]} if BATCH in batch.schema.names else {}
                places = pa.array(range(first, first := first + len(batch)), pa.int64())
                yield pa.table(columns | {PLACE: places})

    def has_contents(self, image_columns: Sequence[str]) -> bool:
        return any(holds_bytes(self.schema.field(name).type) for name in image_columns)

    def images(
        self, unit: Unit, table: pa.Table, columns: Sequence[str]
    ) -> Iterator[list[Any] | str]:
        """Damage costs only the rest of its row group."""
        file = file_of(unit)
        end = 0
        fault = None
        with contextlib.ExitStack() as stack:
            for number, place in enumerate(table[PLACE].to_pylist()):
                try:
                    with as_damage(file, _FAULTS):
                        if place >= end:
                            fault = None
                            stack.close()
                            start, end, batches = self._group(stack, file, table[number:], columns)
                            cells = (b.slice(n, 1) for b in batches for n in range(len(b)))
                            rows = enumerate(cells, start)
                        if not fault:
                            row = next((row for n, row in rows if n == place), None)
                            if row is None:
                                raise OSError("it has lost rows since the job began")
                except DamagedFile as error:
                    fault = str(error)
                yield fault or _images_in(row, file, place)

    def _schema_or_error(self, unit: Unit) -> pa.Schema | str:
        try:
            with as_damage(file_of(unit), _FAULTS):
                return self._schema(file_of(unit)).remove_metadata()
        except DamagedFile as error:
            return str(error)

    @abstractmethod
    def _schema(self, file: Location) -> pa.Schema: ...

    @abstractmethod
    def _batches(
        self, file: Location, columns: list[str], named_files: list[str]
    ) -> Iterator[pa.RecordBatch]:
        """Of the columns in `named_files`, only the field `path` is needed."""

    @abstractmethod
    def _group(
        self, stack: contextlib.ExitStack, file: Location, rows: pa.Table, columns: Sequence[str]
    ) -> tuple[int, int, Iterator[pa.RecordBatch]]:
        """The start, end and batches of the smallest readable part with the first of the rows."""


class Parquet(Columnar):
    def _schema(self, file: Location) -> pa.Schema:
        with _open_parquet(file) as parquet:
            return parquet.schema_arrow

    def _batches(
        self, file: Location, columns: list[str], named_files: list[str]
    ) -> Iterator[pa.RecordBatch]:
        with _open_parquet(file) as parquet:
            columns = columns + [f"{name}.path" for name in named_files]
            yield from parquet.iter_batches(ROWS_PER_CHUNK, columns=columns)

    def _group(
        self, stack: contextlib.ExitStack, file: Location, rows: pa.Table, columns: Sequence[str]
    ) -> tuple[int, int, Iterator[pa.RecordBatch]]:
        parquet = stack.enter_context(_open_parquet(file))
        place = rows[PLACE][0].as_py()
        end = 0
        for group in range(parquet.num_row_groups):
            start = end
            end += parquet.metadata.row_group(group).num_rows
            if place < end:
                return start, end, parquet.iter_batches(_IMAGES_PER_READ, [group], columns, False)
        return place, place + 1, iter(())


class Arrow(Columnar):
    """The IPC streams of `datasets`' `save_to_disk`, and IPC files."""

    def _schema(self, file: Location) -> pa.Schema:
        with _open_arrow(file) as (_, reader):
            return reader.schema

    def _batches(
        self, file: Location, columns: list[str], named_files: list[str]
    ) -> Iterator[pa.RecordBatch]:
        """Joins the stored batches, which `datasets` keeps small."""
        held: list[pa.RecordBatch] = []
        first = 0
        with _open_arrow(file) as (stream, reader):
            offset = stream.tell()
            for batch in reader:
                own = {name: batch[name] for name in columns}
                for name in named_files:
                    own[name] = pa.StructArray.from_arrays([batch[name].field("path")], ["path"])
                # Copied, since a column would keep the whole batch, with its images, in memory.
                own = {name: pa.concat_arrays([column]) for name, column in own.items()}
                own[BATCH] = pa.repeat(pa.scalar([offset, first]), len(batch))
                held.append(pa.record_batch(own))
                offset = stream.tell()
                first += len(batch)
                if sum(map(len, held)) >= ROWS_PER_CHUNK:
                    yield from pa.Table.from_batches(held).combine_chunks().to_batches()
                    held = []
        yield from pa.Table.from_batches(held).combine_chunks().to_batches() if held else ()

    def _group(
        self, stack: contextlib.ExitStack, file: Location, rows: pa.Table, columns: Sequence[str]
    ) -> tuple[int, int, Iterator[pa.RecordBatch]]:
        offset, first = rows[BATCH][0].as_py()
        stream, reader = stack.enter_context(_open_arrow(file))
        if "dictionary<" in str(reader.schema):  # the dictionaries come before the first batch
            next(reader, None)
        stream.seek(offset)
        batches = [*itertools.islice(reader, 1)]
        own = [name for name in columns if name in reader.schema.names]
        return first, first + sum(map(len, batches)), (batch.select(own) for batch in batches)


def holds_bytes(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return holds_bytes(kind.storage_type)
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or any(
        map(holds_bytes, inner)
    )


def _images_in(row: pa.RecordBatch, file: Location, place: int) -> list[Any]:
    images: list[Any] = []
    for cell in row.to_pylist()[0].values():
        for image in cell if isinstance(cell, list) else [cell]:
            if isinstance(image, dict):
                image = image.get("bytes") or image.get("path")
            if isinstance(image, bytes):
                images.append(EncodedImage(image, f"the image in {file}, row {place}"))
            elif image:
                images.append(resolved(str(image), file.parent))
    return images


def _partitions(unit: Unit) -> dict[str, str | None]:
    folders = file_of(unit).path.removeprefix(unit.root.path).split("/")[:-1]
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder[1:])
    return {name: None if value == _HIVE_NULL else value for name, value in pairs}


@contextlib.contextmanager
def _open_parquet(file: Location) -> Iterator[pq.ParquetFile]:
    with file.open(buffered=False) as stream:
        yield pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)


@contextlib.contextmanager
def _open_arrow(file: Location) -> Iterator[tuple[Any, Any]]:
    with file.open() if file.scheme else pa.memory_map(file.path) as stream:
        # An IPC file is a stream between a magic number and a footer.
        stream.seek(8 if stream.read(6) == b"ARROW1" else 0)
        yield stream, pa.ipc.open_stream(stream)


def _is_named_file(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and kind.get_field_index("path") >= 0 and holds_bytes(kind)
