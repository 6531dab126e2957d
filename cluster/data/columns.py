"""Reads input columns from Ray Data batches, and appends output columns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from foveate.models.errors import suggestion

IMAGE_COLUMNS = ("image", "images", "bytes", "path", "url")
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


def as_table(batch: Any) -> pa.Table:
    """Converts any of Ray Data's batch formats: NumPy, pandas or pyarrow."""
    if isinstance(batch, pa.Table):
        return batch
    from ray.data.block import BlockAccessor

    if not isinstance(batch, Mapping):
        batch = {name: _from_pandas(batch[name]) for name in batch.columns}
    return BlockAccessor.for_block(BlockAccessor.batch_to_block(dict(batch))).to_arrow()


def _from_pandas(column: Any) -> Any:
    """NumPy has no null, so a nullable pandas column is converted directly to Arrow."""
    return pa.array(column) if hasattr(column.array, "__arrow_array__") else column.to_numpy()


def choose_column(
    names: Sequence[str], wanted: str | None, option: str, defaults: Sequence[str]
) -> str | None:
    """Returns the column `wanted`, or else the first of `defaults` that exists."""
    if wanted is not None and wanted not in names:
        raise ValueError(f"There is no {option} {wanted!r}. {suggestion(wanted, names)}")
    return wanted or next((name for name in defaults if name in names), None)


def column_values(table: pa.Table, name: str) -> list[Any]:
    column = table.column(name)
    if not isinstance(column.type, pa.BaseExtensionType):
        return list(column.to_pylist())
    from ray.data.block import BlockAccessor

    arrays: Any = BlockAccessor.for_block(table.select([name])).to_numpy()
    return list(arrays[name])  # Ray's tensors and Python objects


def images_by_row(table: pa.Table, name: str) -> list[list[object]]:
    """Each row's images. A cell holds one image or a list of images."""
    return [list(cell) if _is_image_list(cell) else [cell] for cell in column_values(table, name)]


def _is_image_list(cell: object) -> bool:
    if isinstance(cell, np.ndarray):
        return cell.ndim == 4 or (cell.ndim == 1 and cell.dtype.kind in "OU")
    return isinstance(cell, list | tuple)


def check_no_clash(names: Sequence[str]) -> None:
    if clashing := [name for name in OUTPUT_SCHEMA.names if name in names]:
        raise ValueError(
            f"The answers would overwrite the columns {', '.join(clashing)}: rename them first, "
            "with ds.rename_columns."
        )


def append_columns(table: pa.Table, extra: pa.Table) -> pa.Table:
    for field, column in zip(extra.schema, extra.columns, strict=True):
        table = table.append_column(field, column)
    return table
