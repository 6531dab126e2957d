"""Writes an output folder's rows as one JSON Lines or CSV file."""

import base64
import csv
import hashlib
import io
import json
import math
import re
from collections.abc import Iterator
from typing import Any, TextIO

import pyarrow as pa
from pyarrow.fs import FileType

from foveate.cluster.batch.output.folder import OutputFolder, explaining_write, open_folder
from foveate.cluster.data.columns import ERROR_CODE_COLUMN, INTERNAL_COLUMNS
from foveate.cluster.storage import Location
from foveate.processors.errors import ErrorCode

_JSON_LINES = (".jsonl", ".ndjson")
_ENDINGS = (*_JSON_LINES, ".csv")
# What a spreadsheet would evaluate. It takes a plain number for a number.
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)[=+\-@\t\r]")

Row = dict[str, Any]


def output_locations(text: str) -> tuple[Location, Location | None]:
    """The folder of a job's part files, and the one file that OUTPUT asks for, if it does."""
    given = Location.parse(text)
    if not given.name.lower().endswith(_ENDINGS) or given.info().type == FileType.Directory:
        return given, None
    return given.at(f"{given.path}.parts"), given


def export(location: Location, file: Location) -> int:
    """Returns the number of rows. The file appears whole, or not at all."""
    if not file.name.lower().endswith(_ENDINGS):
        raise ValueError(f"Cannot tell the format of {file}: end its name in .jsonl or .csv.")
    if file.parent == location and not file.name.startswith(("_", ".")):
        raise ValueError(f"Parquet readers would fail on {file}: put it outside {location}.")
    folder = open_folder(location)
    is_json = file.name.lower().endswith(_JSON_LINES)
    is_openai = is_json and folder.record().get("openai_batch")
    # Excel needs the byte order mark to read UTF-8.
    encoding = "utf-8" if is_json else "utf-8-sig"
    with explaining_write(file), file.create() as stream:
        text = io.TextIOWrapper(stream, encoding, newline="")
        count = 0
        for count, row in enumerate(_rows(folder), 1):
            row = _openai_line(row) if is_openai else _without_internal(row)
            if is_json:
                text.write(_json(row) + "\n")
            else:
                _write_csv(text, row, with_header=count == 1)
        text.detach()
    return count


def _rows(folder: OutputFolder) -> Iterator[Row]:
    for _, table in folder.tables():
        # Python's own types would lose nanoseconds, and dates after the year 9999.
        columns = [c.cast(pa.string()) if _is_time(c.type) else c for c in table.columns]
        yield from pa.table(columns, table.column_names).to_pylist()


def _is_time(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind))


def _without_internal(row: Row) -> Row:
    return {name: value for name, value in row.items() if name not in INTERNAL_COLUMNS}


def _write_csv(text: TextIO, row: Row, with_header: bool) -> None:
    writer = csv.writer(text)
    if with_header:
        writer.writerow(map(_cell, row))
    writer.writerow(map(_cell, row.values()))


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return _json(value)
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    return _plain(value)


def _json(value: Any) -> str:
    return json.dumps(_plain(value), ensure_ascii=False, default=str)


def _plain(value: Any) -> Any:
    """JSON has no NaN, infinity or bytes."""
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _openai_line(row: Row) -> Row:
    digest = hashlib.sha256(row["id"].encode()).hexdigest()[:32]
    status = 200
    error = None
    if row["error"] is None:
        body = json.loads(row["response"])
    else:
        status = 500 if row[ERROR_CODE_COLUMN] == ErrorCode.MODEL_FAILED else 400
        error = {"code": row[ERROR_CODE_COLUMN], "message": row["error"]}
        kind = "server_error" if status == 500 else "invalid_request_error"
        body = {"error": error | {"type": kind, "param": None}}
    response = {"status_code": status, "request_id": f"req_{digest}", "body": body}
    return {
        "id": f"batch_req_{digest}",
        "custom_id": row["id"],
        "response": response,
        "error": error,
    }
