"""The interface of an input format, and what the formats share."""

import contextlib
import gzip
import io
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa

from foveate.cluster.storage import Location, SourceUnavailable

Result = TypeVar("Result")

ROWS_PER_CHUNK = 8192
MAX_CELL_LENGTH = 2**26  # a photo of 48 MiB, in base64
MAX_LINE_LENGTH = 2 * MAX_CELL_LENGTH
_MAX_CHUNK_LENGTH = 2**24  # so that rows with inline images are held a few at a time
# Columns that a format adds.
PLACE = "\0place"  # the row's line or number in its file
IMAGES = "\0images"  # for `Format.images`
BATCH = "\0batch"  # the offset and first row of the Arrow batch that has the row
PATH_ID = "\0id"  # an id that starts with a file's path


@dataclass(frozen=True, slots=True)
class Unit:
    """What one task reads: a file of rows, a run of image files, or those with their metadata."""

    root: Location  # the folder of the input that has it
    file: Location | None
    image_paths: Sequence[bytes] = ()  # compressed


MapUnits = Callable[[Callable[[Unit], Result], Iterable[Unit]], Iterator[Result]]


@dataclass(frozen=True, slots=True, kw_only=True)
class ColumnHints:
    image_names: Sequence[str]  # those that the image column may have
    id_names: Sequence[str]
    encoding: str | None


class DamagedFile(Exception):
    """The rows that came before are good, and the other files can still be read."""


class Format(ABC):
    """The constructor finds the columns of all the units. Tasks then get a copy of the format."""

    place_name = "line"  # what `PLACE` counts
    schema: pa.Schema
    image_columns: Sequence[str] = ()  # if the format prescribes them
    list_columns: frozenset[str] = frozenset()  # of lists that are stored as JSON text

    @abstractmethod
    def tables(self, unit: Unit, names: Sequence[str]) -> Iterator[pa.Table]:
        """Those of the columns that the unit has, and `PLACE`."""

    def has_contents(self, image_columns: Sequence[str]) -> bool:
        """Whether the images are inside the files, so that `images` has to read them."""
        return False

    def images(
        self, unit: Unit, table: pa.Table, columns: Sequence[str]
    ) -> Iterator[list[Any] | str]:
        """Each row's images, or an error. The rows are in the file's order."""
        raise NotImplementedError


def file_of(unit: Unit) -> Location:
    assert unit.file is not None
    return unit.file


@contextlib.contextmanager
def text_of(file: Location, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    with file.open() as raw:
        stream: Any = gzip.GzipFile(fileobj=raw) if file.name.lower().endswith(".gz") else raw
        try:
            is_wide = stream.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
            chosen = encoding or ("utf-16" if is_wide else "utf-8")
            text = io.TextIOWrapper(stream, chosen, newline="")
            if text.read(1) != "\ufeff":
                text.seek(0)
            yield text
        except UnicodeError:
            raise ValueError(
                f"{file} is not in {encoding or 'UTF-8'}: save it as UTF-8, or name its encoding, "
                "such as --encoding cp1252 for Western Windows."
            ) from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{file} is damaged ({error}): copy it again.") from None


def bounded_lines(text: io.TextIOWrapper, file: Location) -> Iterator[str]:
    number = 0
    while line := text.readline(MAX_LINE_LENGTH + 1):
        number += 1
        if len(line) > MAX_LINE_LENGTH:
            raise ValueError(
                f"{file}, line {number}, has over {MAX_LINE_LENGTH:,} characters: put each row on "
                "its own line, and give large images by their paths."
            )
        yield line


def tables_of(rows: Iterator[tuple[Sequence[Any], int]], schema: pa.Schema) -> Iterator[pa.Table]:
    """Takes each row's values and its length in characters.

    A fault in the file is raised after the rows before it, which may be all that are wanted.
    """

    def build() -> pa.Table:
        return pa.table(list(zip(*held, strict=True)) or [()] * len(schema), schema=schema)

    held: list[Sequence[Any]] = []
    total = 0
    try:
        for values, length in rows:
            held.append(values)
            total += length
            if len(held) == ROWS_PER_CHUNK or total >= _MAX_CHUNK_LENGTH:
                yield build()
                held = []
                total = 0
    except (ValueError, DamagedFile):
        yield build()
        raise
    yield build()


@contextlib.contextmanager
def as_damage(file: Location, faults: tuple[type[Exception], ...]) -> Iterator[None]:
    """Raises a format's own errors as `DamagedFile`. A store's outage is not damage."""
    try:
        yield
    except SourceUnavailable:
        raise
    except faults as error:
        cause = " ".join(str(error).split())[:300]
        raise DamagedFile(f"Cannot read {file} ({cause}): check it, or copy it again.") from None
