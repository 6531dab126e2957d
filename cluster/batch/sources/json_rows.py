"""JSON Lines, or one JSON array. A first pass finds each key's type, so all rows share a schema."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Self

import pyarrow as pa

from foveate.cluster.batch.sources.base import (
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

_EXACT_IN_A_FLOAT = 2**53
# By the kinds of value that a key has. Any other mix is kept as text.
_TYPES = {
    frozenset({"bool"}): pa.bool_(),
    frozenset({"int"}): pa.int64(),
    frozenset({"long"}): pa.int64(),
    frozenset({"int", "long"}): pa.int64(),
    frozenset({"float"}): pa.float64(),
    frozenset({"int", "float"}): pa.float64(),
    frozenset({"strings"}): pa.list_(pa.string()),
}
_FIX = 'Give one for each row, such as {"image": "a.jpg"}.'
_LINES_FIX = (
    'JSON Lines has one whole object on each line, such as {"image": "a.jpg"}, with no commas or '
    "comments between them."
)
_plain = lru_cache(4096)(plain)


class _Decimal(float):
    """Remembers how it was typed, since the id 1.10 is not 1.1."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


_DECODER = json.JSONDecoder(parse_float=_Decimal)


class JsonRows(Format):
    def __init__(self, units: Sequence[Unit], hints: ColumnHints, map_units: MapUnits[Any]) -> None:
        self._encoding = hints.encoding
        spellings: dict[str, str] = {}
        kinds: defaultdict[str, set[str]] = defaultdict(set)
        for own in map_units(self._kinds, units):
            for key, found in own.items():
                kinds[spellings.setdefault(plain(key), key.strip())] |= found
        if not kinds:
            raise ValueError(f"{units[0].file} is empty: it needs a JSON object for each row.")
        ids = set(map(plain, hints.id_names))
        types = {n: _TYPES.get(frozenset(kinds[n])) for n in kinds if plain(n) not in ids}
        self.schema = pa.schema([(name, types.get(name) or pa.string()) for name in kinds])
        self.list_columns = frozenset(name for name in kinds if "list" in kinds[name])
        self.place_name = "item" if self._is_array(file_of(units[0])) else "line"

    def tables(self, unit: Unit, names: Sequence[str]) -> Iterator[pa.Table]:
        fields = [self.schema.field(name) for name in names]
        keys = [(plain(field.name), field.type == pa.string()) for field in fields]

        def rows() -> Iterator[tuple[list[Any], int]]:
            for place, record, length in self._objects(file_of(unit)):
                named = {_plain(key): value for key, value in record.items()}
                if len(named) < len(record):
                    raise ValueError(
                        f"{unit.file}, {self.place_name} {place}, has keys that differ only in "
                        "letter case or spaces: rename one."
                    )
                values = (_text(named.get(k)) if is_text else named.get(k) for k, is_text in keys)
                yield [*values, place], length

        return tables_of(rows(), pa.schema([*fields, (PLACE, pa.int64())]))

    def _kinds(self, unit: Unit) -> dict[str, set[str]]:
        kinds: defaultdict[str, set[str]] = defaultdict(set)
        for _, record, _ in self._objects(file_of(unit)):
            for key, value in record.items():
                kinds[key].update(() if value is None else (_kind(value),))
        return dict(kinds)

    def _is_array(self, file: Location) -> bool:
        if ".json." not in f"{file.name.lower()}.":
            return False
        with text_of(file, self._encoding) as text:
            return text.read(2**12).lstrip().startswith("[")

    def _objects(self, file: Location) -> Iterator[tuple[int, dict[str, Any], int]]:
        """Each object, with its line or number and its length."""
        is_array = self._is_array(file)
        with text_of(file, self._encoding) as text:
            if is_array:
                items = _parse(content := text.read(), f"{file}", "Correct it.")
                for number, item in enumerate(items, 1):
                    if not isinstance(item, dict):
                        raise ValueError(f"{file}, item {number}, is not a JSON object. {_FIX}")
                    yield number, item, len(content) // len(items)
                return
            for number, line in enumerate(bounded_lines(text, file), 1):
                if line := line.strip().lstrip("\ufeff"):  # files that were joined have several
                    where = f"{file}, line {number},"
                    record = None if line[0] == "[" else _parse(line, where, _LINES_FIX)
                    if not isinstance(record, dict):
                        fix = "Name a JSON array .json." if line[0] == "[" else _LINES_FIX
                        raise ValueError(f"{where} is not a JSON object. {fix}")
                    yield number, record, len(line)


def _parse(text: str, where: str, fix: str) -> Any:
    try:
        value = _DECODER.decode(text)
        if "\\ud" in text or "\\uD" in text:  # half a surrogate pair is valid JSON, but not text
            json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        cause = error if "\n" in text else getattr(error, "msg", error)
        raise ValueError(f"{where} is not valid JSON ({cause}). {fix}") from None
    return value


def _kind(value: Any) -> str:
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        size = abs(value)
        return "int" if size <= _EXACT_IN_A_FLOAT else "long" if size < 2**63 else "other"
    if isinstance(value, list):
        return "strings" if all(isinstance(item, str) for item in value) else "list"
    return "float" if isinstance(value, float) else "other"


def _text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return value.text if isinstance(value, _Decimal) else json.dumps(value, ensure_ascii=False)
