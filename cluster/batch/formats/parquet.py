"""Parquet files with image bytes, paths or URLs. Bytes are read only where they are answered."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from foveate.cluster.batch.formats.base import (
    HELD,
    PLACE,
    ROWS_A_SHEET,
    Container,
    DamagedFile,
    Format,
    Reading,
    unreadable,
)
from foveate.cluster.batch.references import resolved
from foveate.cluster.storage import Location
from foveate.processors.media.sources import EncodedImage

_FOOTERS_AT_ONCE = 16
_IMAGES_A_READ = 16
_BUFFER_BYTES = 2**20  # without one, a row group's whole column is read at once
_FAULTS = (OSError, pa.ArrowException)


class Parquet(Format):
    unit = "row"

    def __init__(self, files: Sequence[Location], reading: Reading) -> None:
        super().__init__(files, reading)
        with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as threads:
            read = list(threads.map(_schema, files))
        if not (schemas := [schema for schema in read if isinstance(schema, pa.Schema)]):
            raise ValueError(unreadable(files[0], read[0]))
        try:
            stored = pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise ValueError(
                f"The Parquet files disagree on a column ({error}): give files of one schema."
            ) from None
        # The bytes stay out of the output, but a file's name is worth having there.
        self._paths = {
            f"{field.name}_path": field.name
            for field in stored
            if _is_named_file(field.type) and f"{field.name}_path" not in stored.names
        }
        self.schema = pa.schema([*stored, *((name, pa.string()) for name in self._paths)])

    def tables(self, file: Location, names: Sequence[str]) -> Iterator[pa.Table]:
        try:
            with _opened(file) as parquet:
                own, first = parquet.schema_arrow.names, 0
                paths = {n: self._paths[n] for n in names if self._paths.get(n) in own}
                columns = [n for n in names if n in own] + [f"{n}.path" for n in paths.values()]
                for batch in parquet.iter_batches(ROWS_A_SHEET, columns=columns):
                    table = {name: batch[name] for name in names if name in own}
                    table |= {name: batch[whole].field("path") for name, whole in paths.items()}
                    places = pa.array(range(first, first := first + len(batch)), pa.int64())
                    yield pa.table(table | {PLACE: places, HELD: places})
        except _FAULTS as error:
            raise DamagedFile(unreadable(file, error)) from None

    def container(self, file: Location, image_columns: Sequence[str]) -> Container | None:
        if not any(holds_bytes(self.schema.field(name).type) for name in image_columns):
            return None
        return _Images(file, tuple(image_columns))


def holds_bytes(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return holds_bytes(kind.storage_type)
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or any(
        map(holds_bytes, inner)
    )


@dataclass(frozen=True, slots=True)
class _Images:
    file: Location
    columns: tuple[str, ...]

    def images(self, places: Iterator[int]) -> Iterator[list[object] | str]:
        with contextlib.ExitStack() as stack:
            parquet, end, fault = None, 0, None
            for place in places:
                try:
                    parquet = parquet or stack.enter_context(_opened(self.file))
                    if place >= end:
                        group, start, end = _group_of(parquet, place)
                        rows, fault = enumerate(self._rows(parquet, group), start), None
                    row = fault or next(row for number, row in rows if number == place)
                except (*_FAULTS, StopIteration) as error:
                    row = fault = unreadable(self.file, error)
                yield row if isinstance(row, str) else self._images(row, place)

    def _rows(self, parquet: pq.ParquetFile, group: int) -> Iterator[pa.RecordBatch]:
        batches = parquet.iter_batches(_IMAGES_A_READ, [group], self.columns, use_threads=False)
        return (batch.slice(row, 1) for batch in batches for row in range(len(batch)))

    def _images(self, row: pa.RecordBatch, place: int) -> list[object]:
        images: list[object] = []
        for cell in row.to_pylist()[0].values():
            for image in cell if isinstance(cell, list) else [cell]:
                if isinstance(image, dict):
                    image = image.get("bytes") or image.get("path")
                if isinstance(image, bytes):
                    images.append(EncodedImage(image, f"the image in {self.file}, row {place}"))
                elif image:
                    images.append(resolved(str(image), self.file))
        return images


def _group_of(parquet: pq.ParquetFile, place: int) -> tuple[int, int, int]:
    """A row's group, and the rows at which that starts and ends."""
    end = 0
    for group in range(parquet.num_row_groups):
        start, end = end, end + parquet.metadata.row_group(group).num_rows
        if place < end:
            return group, start, end
    raise OSError("it has lost rows since the job began")


@contextlib.contextmanager
def _opened(file: Location) -> Iterator[pq.ParquetFile]:
    with file.open(buffered=False) as stream:
        yield pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)


def _schema(file: Location) -> Any:
    try:
        with _opened(file) as parquet:
            return parquet.schema_arrow.remove_metadata()
    except _FAULTS as error:
        return error


def _is_named_file(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and kind.get_field_index("path") >= 0 and holds_bytes(kind)
