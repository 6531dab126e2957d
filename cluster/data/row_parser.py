"""Builds a request from each row of a batch: from a prompt and images, or from messages."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pyarrow as pa

from foveate.cluster.data.columns import IMAGE_COLUMNS, choose_column, column_values, images_by_row
from foveate.cluster.data.inference import RowRequest, failed_request
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.prompts import Chat, ask_about

_IMAGE_KEYS = ("image", "image_url", "image_pil", "url", "path")


@dataclass(frozen=True, slots=True, kw_only=True)
class RowParser:
    prompt: str | None = None
    system_prompt: str | None = None
    image_column: str | None = None
    prompt_column: str | None = None
    messages_column: str | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            if not isinstance(value := getattr(self, field.name), str | None):
                raise TypeError(f"{field.name} must be a string, not {value!r}.")
        if [self.prompt, self.prompt_column, self.messages_column].count(None) < 2:
            raise ValueError("Give only one of prompt, prompt_column and messages_column.")

    def __call__(self, table: pa.Table) -> list[RowRequest]:
        names = table.column_names
        image_column = choose_column(names, self.image_column, "image_column", IMAGE_COLUMNS)
        images = images_by_row(table, image_column) if image_column else [[]] * len(table)
        messages_column = choose_column(
            names, self.messages_column, "messages_column", ["messages"]
        )
        if messages_column and self.prompt is None and self.prompt_column is None:
            pairs = zip(column_values(table, messages_column), images, strict=True)
            return [self._from_messages(*pair) for pair in pairs]
        if image_column is None:
            raise ValueError(
                f"None of the columns {', '.join(names)} is named {', '.join(IMAGE_COLUMNS)}: "
                "say which holds the images with image_column."
            )
        return [self._from_prompt(*pair) for pair in zip(self._prompts(table), images, strict=True)]

    def _prompts(self, table: pa.Table) -> list[Any]:
        if self.prompt is not None:
            return [self.prompt] * len(table)
        column = choose_column(table.column_names, self.prompt_column, "prompt_column", ["prompt"])
        if column is None:
            raise ValueError(
                "There is no column named prompt or messages: give the question as prompt, or "
                "name its column with prompt_column or messages_column."
            )
        return column_values(table, column)

    def _from_prompt(self, prompt: object, images: list[object]) -> RowRequest:
        if not isinstance(prompt, str):
            return failed_request(
                RequestError(
                    f"The row's prompt is {prompt!r:.80}: give a string.", code=ErrorCode.EMPTY_CELL
                )
            )
        return RowRequest(ask_about(images, prompt, self.system_prompt))

    def _from_messages(self, cell: Any, images: list[object]) -> RowRequest:
        try:
            messages = _without_nulls(json.loads(cell) if isinstance(cell, str) else cell)
            if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
                raise ValueError
            _insert_images(
                messages, [image for image in images if image is not None], self.image_column
            )
        except RequestError as error:
            return failed_request(error)
        except (ValueError, RecursionError):
            return failed_request(
                RequestError(
                    "The row's messages must be a list such as [{'role': 'user', 'content': "
                    "'Hi'}], or its JSON."
                )
            )
        if self.system_prompt and messages and messages[0].get("role") != "system":
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        return RowRequest(Chat(messages=messages))


def _without_nulls(value: Any) -> Any:
    """Copies into lists and dicts, dropping the nulls that columnar formats put in absent keys."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        return [_without_nulls(inner) for inner in value]
    return value


def _insert_images(
    messages: list[dict[str, Any]], images: list[object], image_column: str | None
) -> None:
    """Fills the empty image parts, or else prepends the images to the first user message."""
    contents = (m["content"] for m in messages if isinstance(m.get("content"), list))
    parts = [part for content in contents for part in content if isinstance(part, dict)]
    has_images = any(key in part for part in parts for key in _IMAGE_KEYS)
    if placeholders := [
        p for p in parts if p.get("type") == "image" and not p.keys() & _IMAGE_KEYS
    ]:
        if len(placeholders) != len(images):
            raise RequestError(
                f"The row's messages have {len(placeholders)} empty image parts for its "
                f"{len(images)} images: give one for each."
            )
        for part, image in zip(placeholders, images, strict=True):
            part["image"] = image
    elif images and (image_column or not has_images):
        first = next((m for m in messages if m.get("role") == "user"), None)
        if first is None:
            raise RequestError("The row's messages have none by the user, to take its images.")
        content = first.get("content", [])
        rest = content if isinstance(content, list) else [content]
        first["content"] = [*({"type": "image", "image": image} for image in images), *rest]
