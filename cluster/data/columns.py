"""Reads input columns from Ray Data batches, and appends output columns."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa

from foveate.models.errors import suggestion

IMAGE_COLUMNS = ("image", "images", "bytes", "path", "url", "image_path", "image_url")
VIDEO_COLUMNS = ("video", "videos", "video_path", "video_url")  # what these hold is always video
# Explicit, so that a block has the same types whether all of its rows failed or none did.
OUTPUT_SCHEMA = pa.schema(
    [
        ("generated_text", pa.string()),
        ("finish_reason", pa.string()),
        ("prompt_tokens", pa.int64()),
        ("generated_tokens", pa.int64()),
        ("detail_reduced", pa.bool_()),
        ("error", pa.string()),
    ]
)
ERROR_CODE_COLUMN = "_foveate_error_code"  # an `ErrorCode`; internal, and never an output column
IMAGE_DIGEST_COLUMN = "_foveate_image_digest"  # from `images_digest`; also internal
INTERNAL_COLUMNS = [ERROR_CODE_COLUMN, IMAGE_DIGEST_COLUMN]
REQUEST_COLUMN = "_foveate_prepared"  # a pickled `RowRequest`, between two stages


def as_table(batch: Any) -> pa.Table:
    """Converts any of Ray Data's batch formats (NumPy, pandas or pyarrow), and changes no cell."""
    if isinstance(batch, pa.Table):
        return batch
    convert = _from_numpy if isinstance(batch, Mapping) else _from_pandas
    return pa.table({str(name): convert(batch[name]) for name in batch})


def _from_pandas(column: Any) -> Any:
    if column.dtype == object:
        return _from_numpy(column.to_numpy())
    # Not through Ray's type inference, which would take pickled objects for plain bytes.
    try:
        return pa.array(column)
    except (pa.ArrowException, TypeError):  # such as complex numbers
        return _from_numpy(column.to_numpy(object))


def _from_numpy(values: Any) -> Any:
    """Python objects get an Arrow type only if they can be read back unchanged."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    from ray.data.block import BlockAccessor
    from ray.data.extensions import ArrowPythonObjectArray

    block = BlockAccessor.for_block(BlockAccessor.batch_to_block({"values": values}))
    table = block.to_arrow()
    is_typed = isinstance(values, np.ndarray) and values.dtype != object
    if is_typed or _is_unchanged(list(values), column_values(table, "values")):
        return table["values"]
    return ArrowPythonObjectArray.from_objects(values)


def _is_unchanged(given: Any, stored: Any) -> bool:
    """Ray Data presents Arrow's lists as arrays, and its nulls as NaN, so those are equivalent."""
    if isinstance(given, np.ndarray) and given.dtype != object and given.ndim:
        if isinstance(stored, np.ndarray):
            return bool(given.shape == stored.shape and given.dtype == stored.dtype)
        return isinstance(stored, list)
    if type(given) is list or (isinstance(given, np.ndarray) and given.ndim):
        return isinstance(stored, list | np.ndarray) and all(map(_is_unchanged, given, stored))
    if type(given) is dict and type(stored) is dict:
        return given.keys() == stored.keys() and all(
            _is_unchanged(value, stored[key]) for key, value in given.items()
        )
    if is_null(given) or isinstance(given, np.generic):
        return is_null(given) == is_null(stored)
    if isinstance(given, datetime) and isinstance(stored, datetime):
        return given == stored
    return type(given) is type(stored)


def is_null(cell: object) -> bool:
    """None, or what NumPy and pandas put in its place."""
    if isinstance(cell, float | np.floating):
        return math.isnan(cell)
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")


def without_nulls(value: Any) -> Any:
    """Copies into lists and dicts, dropping the nulls that columnar formats put in absent keys."""
    if isinstance(value, Mapping):
        return {key: without_nulls(inner) for key, inner in value.items() if not is_null(inner)}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        return [without_nulls(inner) for inner in value]
    return value


def plain(name: str) -> str:
    """A column's name without what people vary: letter case, spaces and separators."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def find_column(names: Collection[str], wanted: str) -> str | None:
    """The column of that name, or else one that is spelled like it."""
    alike = (name for name in names if plain(name) == plain(wanted))
    return wanted if wanted in names else next(alike, None)


def choose_column(
    names: Sequence[str], wanted: str | None, option: str, defaults: Sequence[str]
) -> str | None:
    """Returns the column `wanted`, or else the first of `defaults` that exists."""
    if wanted is not None and wanted not in names:
        raise ValueError(f"There is no {option} {wanted!r}. {suggestion(wanted, names)}")
    # An exact name comes before one that is only spelled alike.
    exact = (name for name in defaults if name in names)
    alike = (find_column(names, name) for name in defaults)
    return wanted or next(exact, None) or next(filter(None, alike), None)


def column_values(table: pa.Table, name: str) -> list[Any]:
    column = table.column(name)
    if not isinstance(column.type, pa.BaseExtensionType):
        return list(column.to_pylist())
    from ray.data.block import BlockAccessor
    from ray.data.extensions import ArrowPythonObjectType

    if isinstance(column.type, ArrowPythonObjectType):
        return list(column.to_pylist())
    arrays: Any = BlockAccessor.for_block(table.select([name])).to_numpy()
    return list(arrays[name])  # Ray's tensors


def images_by_row(table: pa.Table, name: str) -> list[list[object]]:
    """Each row's images. A cell holds one image or a list of images, or a video's frames."""
    cells = (None if is_null(cell) else cell for cell in column_values(table, name))
    if plain(name) in VIDEO_COLUMNS:  # an array of frames stays whole
        cells = ([cell] if getattr(cell, "ndim", 0) == 4 else cell for cell in cells)
    return [list(cell) if _is_image_list(cell) else [cell] for cell in cells]  # type: ignore[arg-type]


def _is_image_list(cell: object) -> bool:
    if isinstance(cell, np.ndarray):
        return cell.ndim == 4 or (cell.ndim == 1 and cell.dtype.kind in "OU")
    return isinstance(cell, list | tuple)


def check_no_clash(names: Sequence[str], output_names: Sequence[str]) -> None:
    if clashing := [name for name in output_names if name in names]:
        raise ValueError(
            f"The answers would overwrite the columns {', '.join(clashing)}: rename them first, "
            "with ds.rename_columns."
        )


def append_columns(table: pa.Table, extra: pa.Table) -> pa.Table:
    for field, column in zip(extra.schema, extra.columns, strict=True):
        table = table.append_column(field, column)
    return table
