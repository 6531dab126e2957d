"""A batch job's output folder: Parquet parts that appear whole, and a record of the job."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.fs import FileType

from foveate.cluster.batch.output.error_codes import codes_from_metadata, codes_to_metadata
from foveate.cluster.batch.output.image_digests import digests_from_metadata, digests_to_metadata
from foveate.cluster.data.columns import ERROR_CODE_COLUMN
from foveate.cluster.storage import Location

FORMAT_VERSION = 1
RECORD = "_foveate.json"  # Parquet readers pass over names that start with _ or a dot
REPORT = "_report.html"
_PART = re.compile(r"part-(\d{6,})\.parquet")
_PARTS_AT_ONCE = 16


class OutputFolder:
    def __init__(self, location: Location) -> None:
        self.location = location
        if location.info().type == FileType.File:
            raise ValueError(f"{location} is a file, but the output is a folder: choose another.")
        self.refresh()
        if not self.has_record and any(not name.startswith((".", "_")) for name in self._names):
            raise ValueError(f"{location} holds other files: choose a new or empty folder.")

    def refresh(self) -> None:
        self._names = [entry.base_name for entry in self.location.children()]
        self.has_record = RECORD in self._names
        self.parts = sorted(int(part[1]) for part in map(_PART.fullmatch, self._names) if part)

    def record(self) -> dict[str, Any]:
        file = self.location / RECORD
        try:
            record = json.loads(file.read(2**30))
            version = record["format_version"]
        except (ValueError, KeyError, TypeError):
            raise ValueError(
                f"{file} is damaged: restore it, or start again with --overwrite."
            ) from None
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{self.location} has format_version {version}, and this Foveate knows only "
                f"{FORMAT_VERSION}: upgrade it."
            )
        return dict(record)

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[tuple[int, pa.Table]]:
        """Each part's number and rows."""
        with ThreadPoolExecutor(_PARTS_AT_ONCE if self.location.scheme else 1) as threads:
            for start in range(0, len(self.parts), _PARTS_AT_ONCE):
                numbers = self.parts[start : start + _PARTS_AT_ONCE]
                yield from threads.map(lambda n: (n, read_part(self.location, n, columns)), numbers)

    def write_record(self, settings: Mapping[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **settings}, indent=2) + "\n"
        with explaining_write(file := self.location / RECORD):
            file.write(text.encode())

    def remove(self, parts: bool) -> None:
        """Removes the first release's drafts, and with `parts` all answers. Other files stay."""
        for name in self._names:
            is_own = _PART.fullmatch(name.removeprefix(".")) or name == REPORT
            if is_own and (parts or name.startswith(".")):
                (self.location / name).delete()
        self.parts = [] if parts else self.parts


def open_folder(location: Location) -> OutputFolder:
    if not (location / RECORD).info().is_file:
        raise ValueError(f"{location} has no {RECORD}: give the output folder of `foveate batch`.")
    return OutputFolder(location)


def part_file(folder: Location, number: int) -> Location:
    return folder / f"part-{number:06}.parquet"


def read_part(folder: Location, number: int, columns: Sequence[str] | None = None) -> pa.Table:
    """Appends the error codes to `id` and `error`, and the image digests to a whole part."""
    file = part_file(folder, number)
    content = pa.BufferReader(file.read(2**40))
    try:
        table = pq.ParquetFile(content, pre_buffer=False).read(columns, use_threads=False)
        if columns and len(table.column_names) < len(columns):
            raise ValueError(f"it lacks one of the columns {', '.join(columns)}")
        if {"id", "error"} <= {*table.column_names}:
            table = codes_from_metadata(table)
        return table if columns else digests_from_metadata(table)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise ValueError(
            f"{file} is damaged ({error}): delete it, and the next run redoes its rows."
        ) from None


def encode_part(table: pa.Table) -> pa.Buffer:
    if ERROR_CODE_COLUMN in table.column_names:
        table = digests_to_metadata(codes_to_metadata(table))
    content = pa.BufferOutputStream()
    pq.write_table(table, content)
    return content.getvalue()


@contextlib.contextmanager
def explaining_write(file: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"Cannot write {file} ({error.strerror or error}). The parts before it are whole: "
            "once it can be written, run the same command again."
        ) from None
