"""CSV and TSV manifests, as people and spreadsheets save them. Every cell stays text."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from foveate.cluster.batch.formats.base import (
    MAX_CELL_LENGTH,
    PLACE,
    Format,
    Reading,
    lines_of,
    sheets_of,
    with_place,
)
from foveate.cluster.data.columns import plain
from foveate.cluster.storage import Location

_DELIMITERS = ",;\t|"
_LINES_TO_SEARCH = 30
_MAX_HEADER_LENGTH = 2**18


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


class Delimited(Format):
    def __init__(self, files: Sequence[Location], reading: Reading) -> None:
        super().__init__(files, reading)
        csv.field_size_limit(MAX_CELL_LENGTH)
        self._headers = {file: self._find_header(file) for file in files}
        self._spellings: dict[str, str] = {}
        for header in self._headers.values():
            for cell in filter(None, header.cells):
                self._spellings.setdefault(plain(cell), cell)
        self.schema = pa.schema([(name, pa.string()) for name in self._spellings.values()])

    def tables(self, file: Location, names: Sequence[str]) -> Iterator[pa.Table]:
        own = [self._spellings.get(plain(cell), "") for cell in self._headers[file].cells]
        schema = with_place(self.schema, [name for name in names if name in own])
        return sheets_of(self._records(file, own), schema)

    def _find_header(self, file: Location) -> _Header:
        """The first line that names the image column. Titles and notes may come before it."""
        with lines_of(file, self._reading.encoding) as text:
            lines = [line[:_MAX_HEADER_LENGTH] for line in itertools.islice(text, _LINES_TO_SEARCH)]
        if any("\0" in line for line in lines):
            raise ValueError(
                f"{file} is not text in UTF-8: save it as CSV UTF-8, or name its encoding, such "
                "as --encoding utf-16-le."
            )
        readings = [
            _Header(number, delimiter, _cells(line, delimiter))
            for number, line in enumerate(lines)
            for delimiter in _DELIMITERS
        ]
        if not (readings := [header for header in readings if header.cells]):
            raise ValueError(f"{file} is empty: it needs a header, and a line for each row.")
        wanted = set(map(plain, self._reading.image_names))
        naming = [header for header in readings if wanted & set(map(plain, header.cells))]
        wide = [header for header in naming if sum(map(bool, header.cells)) > 1]
        if wide:
            header = wide[0]
        elif naming:  # one column, perhaps under a title that reads like its name
            header = max(naming, key=lambda header: header.line)
        else:  # for the message that lists the columns
            header = max(readings, key=lambda header: len(header.cells))
        names = [plain(cell) for cell in header.cells if cell]
        for name in (name for name in names if names.count(name) > 1 and naming):
            raise ValueError(f"{file} has two columns named {name!r}: rename one.")
        return header

    def _records(self, file: Location, names: list[str]) -> Iterator[dict[str, Any]]:
        header = self._headers[file]
        with lines_of(file, self._reading.encoding) as text:
            lines = itertools.islice(text, header.line + 1, None)
            reader = csv.reader(
                lines, delimiter=header.delimiter, skipinitialspace=True, strict=True
            )
            while True:
                line = header.line + reader.line_num + 2
                try:
                    cells = [cell.strip().replace("\r\n", "\n") for cell in next(reader)]
                except StopIteration:
                    return
                except csv.Error as error:
                    if "field limit" in str(error):
                        raise ValueError(
                            f"{file}, line {line}, has a cell of over {MAX_CELL_LENGTH:,} "
                            "characters: close its quote, or give a large image by its path."
                        ) from None
                    raise ValueError(
                        f"The quotes in {file}, line {line}, do not pair up ({error}): close "
                        'them right before the delimiter, and write a " inside them as "".'
                    ) from None
                if not any(cells) or cells[: len(names)] == header.cells:
                    continue
                if len(cells) < len(names) or any(cells[len(names) :]):
                    raise ValueError(
                        f"{file}, line {line}, has {len(cells)} cells, and its header has "
                        f"{len(names)}. Put quotes around a cell that holds {header.delimiter!r}, "
                        "add the missing cells, or remove the line if it is a note."
                    )
                yield {**dict(zip(names, cells, strict=False)), PLACE: line}


def _cells(line: str, delimiter: str) -> list[str]:
    """Without the empty ones at the end."""
    read = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    cells = [cell.strip() for cell in next(read, [])]
    while cells and not cells[-1]:
        cells.pop()
    return cells
