"""Reads a job's whole input into chunks of rows, without the contents of their images."""

import bisect
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pyarrow as pa

from foveate.cluster.batch.sources.base import PLACE, Unit
from foveate.cluster.batch.sources.reader import Reader
from foveate.cluster.batch.sources.source import Source
from foveate.cluster.batch.tasks import TableRef, Tasks

logger = logging.getLogger(__name__)


class Chunk(NamedTuple):
    """Consecutive rows of a unit."""

    unit: Unit
    table: TableRef
    first: int  # the first row's number in the whole input
    size: int


@dataclass(slots=True)
class Scan:
    chunks: list[Chunk] = field(default_factory=list)
    rows: int = 0
    is_limited: bool = False  # it stopped at the limit
    numbered_files: dict[str, int] = field(default_factory=dict)  # sizes, by the files' ids
    whole_files: list[str] = field(default_factory=list)  # the ids of the undamaged files

    def chunk_of(self, row: int) -> Chunk:
        return self.chunks[bisect.bisect(self.chunks, row, key=lambda chunk: chunk.first) - 1]


class _ChunkInfo(NamedTuple):
    rows: int = 0
    is_damaged: bool = False
    file_size: int | None = None  # if its rows are known by their numbers
    warnings: Sequence[str] = ()
    error: ValueError | None = None


def scan_input(
    tasks: Tasks, source: Source, limit: int | None, is_local: bool, warns: bool
) -> Scan:
    """With `warns`, logs the columns of the first rows that the model does not see."""
    reader = source.reader
    scan = Scan()
    units, queued = itertools.tee(source.units())
    calls = ((reader, unit, limit, warns and not n) for n, unit in enumerate(queued))
    for unit, results in zip(units, tasks.map_tables(_scan_unit, calls, is_local), strict=True):
        unit = replace(unit, image_paths=())
        file_id = reader.path_id(unit, str(unit.file))
        for info, table in results:
            if info.error:
                raise info.error
            for warning in info.warnings:
                logger.warning("%s", warning)
            if info.file_size is not None:
                scan.numbered_files[file_id] = info.file_size
            size = min(info.rows, limit - scan.rows) if limit else info.rows
            scan.chunks.append(Chunk(unit, table, scan.rows, size))
            scan.rows += size
            if scan.rows == limit:
                scan.is_limited = True
                return scan
        if unit.file and not any(info.is_damaged for info, _ in results):
            scan.whole_files.append(file_id)
    return scan


def _scan_unit(
    reader: Reader, unit: Unit, limit: int | None, warns: bool
) -> Iterator[tuple[_ChunkInfo, pa.Table | None]]:
    """An error comes after the rows before it, which may be all that `limit` asks for."""
    rows = 0
    try:
        for table in reader.tables(unit):
            is_damaged = PLACE not in table.column_names
            has_size = reader.is_numbered and not (rows or is_damaged)
            size = unit.file.info().size if has_size and unit.file else None
            warnings = reader.unused_column_warnings(table) if warns and not rows else ()
            yield _ChunkInfo(len(table), is_damaged, size, warnings), table
            rows += len(table)
            if limit and rows >= limit:
                return
    except ValueError as error:
        yield _ChunkInfo(error=ValueError(str(error))), None
