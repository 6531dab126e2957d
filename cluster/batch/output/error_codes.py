"""Stores the codes of a part's failed rows in its Parquet metadata, so that no column is added.

In memory, the codes are a column, which follows the rows when tables are sliced and joined.
"""

import json
import re

import pyarrow as pa
import pyarrow.compute as pc

from foveate.cluster.data.columns import ERROR_CODE_COLUMN
from foveate.processors.errors import ErrorCode

_METADATA_KEY = b"foveate.error_codes"  # a JSON object that maps row ids to codes
# The messages of Foveate 0.1.0, which stored no codes. The first match counts. New messages need
# no entry here.
_LEGACY_MESSAGES = {
    ErrorCode.DOWNLOAD_FAILED: r"Cannot fetch",
    ErrorCode.IMAGE_TOO_LARGE: r"Cannot read .* over the limit of",
    ErrorCode.INVALID_IMAGE: r"Cannot (decode|read .*: it is )|The data URL",
    ErrorCode.UNREADABLE_FILE: r"Cannot read|.* is not a file",
    ErrorCode.PROMPT_TOO_LONG: r"The prompt (takes|has [\d,]+ characters)",
    ErrorCode.EMPTY_CELL: r"The row( has no image|'s prompt)",
    ErrorCode.INCOMPLETE_JSON: r"The answer ",
    ErrorCode.MODEL_FAILED: r"The model failed|The row ended",
    ErrorCode.BAD_PARAMETERS: r"",
}


def codes_to_metadata(table: pa.Table) -> pa.Table:
    """Converts a table to the form that is written."""
    codes = {row["id"]: row[ERROR_CODE_COLUMN] for row in _failed_rows(table, ERROR_CODE_COLUMN)}
    metadata = {_METADATA_KEY: json.dumps(codes)} if codes else None
    return table.drop_columns(ERROR_CODE_COLUMN).replace_schema_metadata(metadata)


def codes_from_metadata(table: pa.Table) -> pa.Table:
    """Adds the column of codes to a table that was read."""
    if table["error"].null_count == len(table):
        return table.append_column(ERROR_CODE_COLUMN, pa.nulls(len(table), pa.string()))
    stored = json.loads((table.schema.metadata or {}).get(_METADATA_KEY, "{}"))
    codes = [stored.get(row["id"]) or _legacy_code(row["error"]) for row in _failed_rows(table)]
    column = pc.replace_with_mask(
        pa.nulls(len(table), pa.string()),
        table["error"].is_valid().combine_chunks(),
        pa.array(codes, pa.string()),
    )
    return table.append_column(ERROR_CODE_COLUMN, column)


def _failed_rows(table: pa.Table, *columns: str) -> list[dict[str, str]]:
    return list(table.select(["id", "error", *columns]).drop_null().to_pylist())


def _legacy_code(message: str) -> ErrorCode:
    patterns = _LEGACY_MESSAGES.items()
    return next(code for code, pattern in patterns if re.match(pattern, message, re.DOTALL))
