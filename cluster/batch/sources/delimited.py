"""CSV and TSV manifests, as people and spreadsheets save them. Every cell stays text."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from foveate.cluster.batch.sources.base import (
    MAX_CELL_LENGTH,
    PLACE,
    ColumnHints,
    Format,
    MapUnits,
    Unit,
    bounded_lines,
    file_of,
    tables_of,
    text_of,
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
    def __init__(self, units: Sequence[Unit], hints: ColumnHints, map_units: MapUnits[Any]) -> None:
        self._hints = hints
        spellings: dict[str, str] = {}
        for header in map_units(self._find_header, units):
            for cell in filter(None, header.cells):
                spellings.setdefault(plain(cell), cell)
        self._spellings = spellings
        self.schema = pa.schema([(name, pa.string()) for name in spellings.values()])

    def tables(self, unit: Unit, names: Sequence[str]) -> Iterator[pa.Table]:
        header = self._find_header(unit)
        own = [self._spellings.get(plain(cell), "") for cell in header.cells]
        schema = pa.schema([*((name, pa.string()) for name in own), (PLACE, pa.int64())])
        for table in tables_of(self._rows(file_of(unit), header), schema):
            cells = {n: pc.replace_substring(table[n], "\r\n", "\n") for n in names if n in own}
            yield pa.table(cells | {PLACE: table[PLACE]})

    def _find_header(self, unit: Unit) -> _Header:
        """The first line that names the image column. Titles and notes may come before it."""
        csv.field_size_limit(MAX_CELL_LENGTH)
        file = file_of(unit)
        with text_of(file, self._hints.encoding) as text:
            first = itertools.islice(bounded_lines(text, file), _LINES_TO_SEARCH)
            lines = [line[:_MAX_HEADER_LENGTH] for line in first]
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
        wanted = set(map(plain, self._hints.image_names))
        naming = [header for header in readings if wanted & set(map(plain, header.cells))]
        wide = [header for header in naming if sum(map(bool, header.cells)) > 1]
        if wide:
            header = wide[0]
        elif naming:  # one column, perhaps under a title that reads like its name
            header = max(naming, key=lambda header: header.line)
        else:  # for the message that lists the columns
            header = max(readings, key=lambda header: len(header.cells))
        names = [plain(cell) for cell in header.cells if cell]
        if naming and (repeated := [name for name in names if names.count(name) > 1]):
            raise ValueError(f"{file} has two columns named {repeated[0]!r}: rename one.")
        return header

    def _rows(self, file: Location, header: _Header) -> Iterator[tuple[list[Any], int]]:
        width = len(header.cells)
        first_line = header.line + 2
        line = first_line
        with text_of(file, self._hints.encoding) as text:
            lines = itertools.islice(bounded_lines(text, file), header.line + 1, None)
            reader = csv.reader(
                lines, delimiter=header.delimiter, skipinitialspace=True, strict=True
            )
            try:
                for row in reader:
                    cells: list[Any] = [*map(str.strip, row)]
                    if len(cells) > width and not any(cells[width:]):
                        del cells[width:]
                    if (length := len("".join(cells))) and cells[:width] != header.cells:
                        if len(cells) != width:
                            raise ValueError(
                                f"{file}, line {line}, has {len(cells)} cells, and its header has "
                                f"{width}. Put quotes around a cell that holds "
                                f"{header.delimiter!r}, add the missing cells, or remove the line "
                                "if it is a note."
                            )
                        cells.append(line)
                        yield cells, length
                    line = first_line + reader.line_num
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


def _cells(line: str, delimiter: str) -> list[str]:
    """Without the empty ones at the end."""
    read = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    cells = [cell.strip() for cell in next(read, [])]
    while cells and not cells[-1]:
        cells.pop()
    return cells
