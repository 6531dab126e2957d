"""A batch job's output folder: Parquet parts that appear whole, and a record of the job."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.fs import FileType

from foveate.cluster.batch.error_codes import codes_from_metadata, codes_to_metadata
from foveate.cluster.batch.image_digests import digests_from_metadata, digests_to_metadata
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
                yield from threads.map(lambda n: (n, self.read_part(n, columns)), numbers)

    def read_part(self, number: int, columns: Sequence[str] | None = None) -> pa.Table:
        """Appends the error codes and image digests. `columns` must include `id` and `error`."""
        file = self._part(number)
        content = pa.BufferReader(file.read(2**40))
        try:
            table = pq.ParquetFile(content).read(columns, use_threads=False)
            return digests_from_metadata(codes_from_metadata(table))
        except (OSError, KeyError, ValueError, pa.ArrowException) as error:
            raise ValueError(
                f"{file} is damaged ({error}): delete it, and the next run redoes its rows."
            ) from None

    def part_time(self, number: int) -> float:
        """When the part was written, in seconds since the epoch."""
        return float((self._part(number).info().mtime_ns or 0) / 1e9)

    def write_part(self, number: int, table: pa.Table, check: Callable[[], None]) -> None:
        content = pa.BufferOutputStream()
        pq.write_table(digests_to_metadata(codes_to_metadata(table)), content)
        check()
        self._write(self._part(number), content.getvalue())

    def write_record(self, settings: Mapping[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **settings}, indent=2) + "\n"
        self._write(self.location / RECORD, text.encode())

    def remove(self, parts: bool) -> None:
        """Removes a killed job's drafts, and with `parts` all the answers. Other files stay."""
        for name in self._names:
            is_own = _PART.fullmatch(name.removeprefix(".")) or name == REPORT
            if is_own and (parts or name.startswith(".")):
                (self.location / name).delete()
        self.parts = [] if parts else self.parts

    def _part(self, number: int) -> Location:
        return self.location / f"part-{number:06}.parquet"

    def _write(self, file: Location, content: Any) -> None:
        try:
            file.write(content)
        except OSError as error:
            raise OSError(
                f"Cannot write {file} ({error.strerror or error}). The parts before it are whole: "
                "once it can be written, run the same command again."
            ) from None
