"""Finds the columns that look like input to the model but are not sent to it."""

import itertools
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa
from PIL import Image

from foveate.cluster.data.columns import VIDEO_COLUMNS, column_values, plain
from foveate.processors.media.images import IMAGE_EXTENSIONS
from foveate.workers.config.sampling_params import SamplingParams

# Names that ray.data.llm, vLLM's requests and common data sets use. A data set may mean something
# else by them, such as a camera's `model`, so they are never an error.
_ADVICE = {
    **dict.fromkeys(
        SamplingParams.__dataclass_fields__.keys() - {"n", "logprobs"}
        | {"max_new_tokens", "max_completion_tokens", "guided_decoding", "json_schema"},
        "A row's sampling parameters go in one column, sampling_params.",
    ),
    **dict.fromkeys(
        ("model", "chat_template", "detail"),
        "A job has one value of this for all rows: set it as an option.",
    ),
    **dict.fromkeys(
        ("prompt", "messages", "conversations", "tokenized_prompt", "prompt_token_ids"),
        "The prompt comes from another column or an option.",
    ),
    **dict.fromkeys(
        ("multimodal_data", "multi_modal_data"), "A row's images go in its image column."
    ),
    **dict.fromkeys(VIDEO_COLUMNS, "To use its videos, name it as the image column."),
    **dict.fromkeys(("audio", "tools", "tokenization_kwargs"), "It is not supported."),
    **dict.fromkeys(
        ("lora", "lora_request"), "With lora_modules, a column named lora picks a row's adapter."
    ),
    "system": "A row's system message goes in a column named system_prompt.",
}
# Beside a column of image contents, these hold the names of the same images.
_NAME_COLUMNS = ("path", "url", "image_path", "image_url", "file_name", "filename", "file")
_IMAGE_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0{4}"
    rb"|....ftyp(avi[fs]|hei[cx]|mif1)",
    re.DOTALL,
)
_IMAGE_WORD = re.compile(r"(?<![a-z])(image|img|photo|picture)s?(?![a-z])")
_LONGEST_PATH = 4096
_ROWS_SAMPLED = 64
_MAX_DEPTH = 4


def warnings_about(names: Sequence[str], used: Collection[str | None]) -> list[str]:
    """One message for each unused column whose name suggests that it should change the answer."""
    return [
        f"The column {name!r} does not affect the answers. {advice}"
        for name in names
        if name not in used and (advice := _ADVICE.get(plain(name)))
    ]


def unused_image_columns(
    table: pa.Table, used: Collection[str | None], has_contents: bool
) -> list[str]:
    """`has_contents` says that the images in use are bytes or pixels, not paths."""
    names = columns_with_images(table.slice(0, _ROWS_SAMPLED), used)
    return [name for name in names if not (has_contents and plain(name) in _NAME_COLUMNS)]


def columns_with_images(table: pa.Table, used: Collection[str | None]) -> list[str]:
    return [
        field.name
        for field in table.schema
        if field.name not in used
        and _may_hold_images(field.type)
        and any(_holds_image(cell, field.name) for cell in column_values(table, field.name))
    ]


def _may_hold_images(kind: pa.DataType) -> bool:
    """Other columns are not converted: that costs time, and fails for a date beyond Python's."""
    if kind.num_fields:
        return any(_may_hold_images(kind.field(n).type) for n in range(kind.num_fields))
    return isinstance(kind, pa.BaseExtensionType) or not pa.types.is_primitive(kind)


def _holds_image(cell: object, name: str, depth: int = 0) -> bool:
    """Whether a cell of the column `name` looks like an image, or has one inside."""
    if isinstance(cell, str | os.PathLike):
        return _names_image(str(cell), name)
    if isinstance(cell, bytes):
        return _IMAGE_SIGNATURE.match(cell) is not None
    if isinstance(cell, np.ndarray) and (cell.dtype.kind not in "OU" or not cell.ndim):
        return cell.ndim > 1 and (cell.dtype == np.uint8 or _is_image_name(name))
    if depth < _MAX_DEPTH and isinstance(cell, Mapping | list | tuple | np.ndarray):
        inner = cell.values() if isinstance(cell, Mapping) else cell
        return any(_holds_image(item, name, depth + 1) for item in itertools.islice(inner, 16))
    return isinstance(cell, Image.Image)


def _names_image(text: str, name: str) -> bool:
    if text.startswith("data:image/"):
        return True
    if len(text) > _LONGEST_PATH or "\n" in text:
        return False
    if "://" in text and " " not in text and _is_image_name(name):  # URLs often have no extension
        return True
    path = text.partition("?")[0] if "://" in text else text
    return PurePosixPath(path).suffix.lower() in IMAGE_EXTENSIONS


def _is_image_name(name: str) -> bool:
    return _IMAGE_WORD.search(name.lower()) is not None
