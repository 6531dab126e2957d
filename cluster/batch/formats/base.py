"""What every format offers, and what they share."""

import contextlib
import gzip
import io
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa

from foveate.cluster.storage import Location

ROWS_A_SHEET = 512
MAX_CELL_LENGTH = 2**26  # a photo of 48 MiB, in base64
MAX_LINE_LENGTH = 2 * MAX_CELL_LENGTH
_MAX_SHEET_LENGTH = 2**24  # so that rows with inline images are held a few at a time
PLACE = "\0place"  # a column of each row's line or number in its file
HELD = "\0held"  # one that says where in the file its images lie, where the file holds them


@dataclass(frozen=True, slots=True, kw_only=True)
class Reading:
    image_names: Sequence[str]  # those that the image column may have
    id_names: Sequence[str]
    encoding: str | None


class DamagedFile(Exception):
    """The rows that came before are good, and the other files can still be read."""


class Container(Protocol):
    """Plain data that names a file with images inside."""

    def images(self, places: Iterator[Any]) -> Iterator[list[object] | str]:
        """For each of the rising places, its images or an error."""


class Format(ABC):
    unit = "line"  # what `PLACE` counts
    schema: pa.Schema

    def __init__(self, files: Sequence[Location], reading: Reading) -> None:
        self.files, self._reading = files, reading

    @abstractmethod
    def tables(self, file: Location, names: Sequence[str]) -> Iterator[pa.Table]:
        """Those of the columns that the file has, and `PLACE`."""

    def container(self, file: Location, image_columns: Sequence[str]) -> Container | None:
        """None where the image columns hold paths and URLs."""
        return None


@contextlib.contextmanager
def lines_of(file: Location, encoding: str | None) -> Iterator[Iterator[str]]:
    with file.open() as raw:
        stream: Any = gzip.GzipFile(fileobj=raw) if file.name.lower().endswith(".gz") else raw
        try:
            is_wide = stream.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
            chosen = encoding or ("utf-16" if is_wide else "utf-8")
            text = io.TextIOWrapper(stream, chosen, newline="")
            if text.read(1) != "\ufeff":
                text.seek(0)
            yield _bounded_lines(text, file)
        except UnicodeError:
            raise ValueError(
                f"{file} is not in {encoding or 'UTF-8'}: save it as UTF-8, or name its encoding, "
                "such as --encoding cp1252 for Western Windows."
            ) from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{file} is damaged ({error}): copy it again.") from None


def _bounded_lines(text: io.TextIOWrapper, file: Location) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_LENGTH + 1), ""), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise ValueError(
                f"{file}, line {number}, has over {MAX_LINE_LENGTH:,} characters: put each row on "
                "its own line, and give large images by their paths."
            )
        yield line


def sheets_of(records: Iterator[dict[str, Any]], schema: pa.Schema) -> Iterator[pa.Table]:
    """A fault in the file comes after the rows before it, which may be all that are wanted."""
    sheet: list[dict[str, Any]] = []
    length = 0
    try:
        for record in records:
            sheet.append(record)
            length += sum(map(_text_length, record.values()))
            if len(sheet) == ROWS_A_SHEET or length >= _MAX_SHEET_LENGTH:
                yield pa.Table.from_pylist(sheet, schema)
                sheet = []
                length = 0
    except (ValueError, DamagedFile):
        yield pa.Table.from_pylist(sheet, schema)
        raise
    yield pa.Table.from_pylist(sheet, schema)


def _text_length(cell: object) -> int:
    if isinstance(cell, list):
        return sum(len(item) for item in cell if isinstance(item, str))
    return len(cell) if isinstance(cell, str) else 0


def with_place(schema: pa.Schema, names: Sequence[str]) -> pa.Schema:
    return pa.schema([*map(schema.field, names), (PLACE, pa.int64())])


def unreadable(file: Location, error: object) -> str:
    cause = " ".join(str(error).split())[:300]
    return f"Cannot read {file} ({cause}): check it, or copy it again."
