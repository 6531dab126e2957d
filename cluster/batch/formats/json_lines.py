"""JSON Lines manifests. A first pass finds each key's type, so that all rows share one schema."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Self

import pyarrow as pa

from foveate.cluster.batch.formats.base import (
    PLACE,
    Format,
    Reading,
    lines_of,
    sheets_of,
    with_place,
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
_plain = lru_cache(4096)(plain)


class _Decimal(float):
    """Remembers how it was typed, since the id 1.10 is not 1.1."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


class JsonLines(Format):
    def __init__(self, files: Sequence[Location], reading: Reading) -> None:
        super().__init__(files, reading)
        self._spellings: dict[str, str] = {}
        kinds: defaultdict[str, set[str]] = defaultdict(set)
        for file in files:
            for _, record in self._objects(file):
                for name, value in record.items():
                    kinds[name].update(() if value is None else (_kind(value),))
        if not kinds:
            raise ValueError(f"{files[0]} is empty: it needs a JSON object for each row.")
        ids = set(map(plain, reading.id_names))
        types = {n: _TYPES.get(frozenset(kinds[n])) for n in kinds if plain(n) not in ids}
        self.schema = pa.schema([(name, types.get(name) or pa.string()) for name in kinds])

    def tables(self, file: Location, names: Sequence[str]) -> Iterator[pa.Table]:
        texts = [name for name in names if self.schema.field(name).type == pa.string()]
        records = (
            record | {name: _text(record.get(name)) for name in texts} | {PLACE: line}
            for line, record in self._objects(file)
        )
        return sheets_of(records, with_place(self.schema, names))

    def _objects(self, file: Location) -> Iterator[tuple[int, dict[str, Any]]]:
        decoder = json.JSONDecoder(parse_float=_Decimal)
        with lines_of(file, self._reading.encoding) as lines:
            for number, line in enumerate(lines, 1):
                if line := line.strip().lstrip("\ufeff"):  # files that were joined have several
                    record = _parse(decoder, line, file, number)
                    named = {self._spelling(key): value for key, value in record.items()}
                    if len(named) < len(record):
                        raise ValueError(
                            f"{file}, line {number}, has keys that differ only in letter case or "
                            "spaces: rename one."
                        )
                    yield number, named

    def _spelling(self, key: str) -> str:
        return self._spellings.setdefault(_plain(key), key.strip())


def _parse(decoder: json.JSONDecoder, line: str, file: Location, number: int) -> dict[str, Any]:
    try:
        # An array is not parsed, since it may be a whole data set.
        record = None if line.startswith("[") else decoder.decode(line)
        if "\\ud" in line.lower():  # half a surrogate pair is valid JSON, but not text
            json.dumps(record, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        cause = f"is not valid JSON ({getattr(error, 'msg', error)})"
    else:
        if isinstance(record, dict):
            return record
        cause = "is not a JSON object"
    if line.startswith("["):
        cause = "starts a JSON array"
    raise ValueError(
        f"{file}, line {number}, {cause}. JSON Lines has one whole object on each line, such as "
        '{"image": "a.jpg"}, with no commas or comments between them.'
    )


def _kind(value: Any) -> str:
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        size = abs(value)
        return "int" if size <= _EXACT_IN_A_FLOAT else "long" if size < 2**63 else "other"
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "strings"
    return "float" if isinstance(value, float) else "other"


def _text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return value.text if isinstance(value, _Decimal) else json.dumps(value, ensure_ascii=False)
