"""Between Ray Data's batches and the engine: images out of a column, answers into new ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from foveate.models.errors import suggestion
from foveate.workers.outputs import RequestOutput

IMAGE_COLUMNS = ("image", "images", "bytes", "path", "url")
# Stated, so that a block in which every row failed, or none did, has the same types.
ANSWER_SCHEMA = pa.schema(
    [
        ("generated_text", pa.string()),
        ("finish_reason", pa.string()),
        ("prompt_tokens", pa.int64()),
        ("generated_tokens", pa.int64()),
        ("detail_reduced", pa.bool_()),
        ("error", pa.string()),
    ]
)


def as_table(batch: Any) -> pa.Table:
    """From any of Ray Data's batch formats: NumPy, pandas or pyarrow."""
    if isinstance(batch, pa.Table):
        return batch
    from ray.data.block import BlockAccessor

    if not isinstance(batch, Mapping):
        batch = {name: batch[name].to_numpy() for name in batch.columns}
    return BlockAccessor.for_block(BlockAccessor.batch_to_block(dict(batch))).to_arrow()


def choose_image_column(names: Sequence[str], wanted: str | None) -> str:
    if wanted is not None and wanted not in names:
        raise ValueError(f"There is no image_column {wanted!r}. {suggestion(wanted, names)}")
    found = wanted or next((name for name in IMAGE_COLUMNS if name in names), None)
    if found is None:
        raise ValueError(
            f"None of the columns {', '.join(names)} is named {', '.join(IMAGE_COLUMNS)}: "
            "say which holds the images with image_column."
        )
    return found


def images_by_row(table: pa.Table, name: str) -> list[list[object]]:
    """Each row's images. A cell holds one, or a list of them."""
    from ray.data.block import BlockAccessor

    column = table.column(name)
    if isinstance(column.type, pa.BaseExtensionType):  # Ray's tensors and Python objects
        arrays: Any = BlockAccessor.for_block(table.select([name])).to_numpy()
        cells = list(arrays[name])
    else:
        cells = column.to_pylist()
    return [list(cell) if _holds_several(cell) else [cell] for cell in cells]


def _holds_several(cell: object) -> bool:
    if isinstance(cell, np.ndarray):
        return cell.ndim == 4 or (cell.ndim == 1 and cell.dtype.kind in "OU")
    return isinstance(cell, list | tuple)


def check_no_clash(names: Sequence[str]) -> None:
    if taken := [name for name in ANSWER_SCHEMA.names if name in names]:
        raise ValueError(
            f"The answers would overwrite the columns {', '.join(taken)}: rename them first, "
            "with ds.rename_columns."
        )


def with_answers(table: pa.Table, outputs: Sequence[RequestOutput]) -> pa.Table:
    rows = [
        {
            "generated_text": None if output.error else output.outputs[0].text,
            "finish_reason": output.outputs[0].finish_reason,
            "prompt_tokens": len(output.prompt_token_ids),
            "generated_tokens": len(output.outputs[0].token_ids),
            "detail_reduced": output.detail_reduced,
            "error": output.error,
        }
        for output in outputs
    ]
    answers = pa.Table.from_pylist(rows, ANSWER_SCHEMA)
    for field, column in zip(ANSWER_SCHEMA, answers.columns, strict=True):
        table = table.append_column(field, column)
    return table
