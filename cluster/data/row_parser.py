"""Builds a request from each row of a batch: from a prompt and images, or from messages."""

import json
import logging
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal

import pyarrow as pa

from foveate.cluster.data.columns import (
    IMAGE_COLUMNS,
    choose_column,
    column_values,
    images_by_row,
    without_nulls,
)
from foveate.cluster.data.inference import RowRequest, failed_request
from foveate.cluster.data.row_settings import (
    Settings,
    has_system_message,
    request_with,
    setting_columns,
    settings_by_row,
)
from foveate.cluster.data.unused_columns import (
    columns_with_images,
    unused_image_columns,
    warnings_about,
)
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.prompts import ask_about

logger = logging.getLogger(__name__)

ROW_OPTIONS = ("prompt", "system_prompt", "image_column", "prompt_column", "messages_column")
_IMAGE_KEYS = ("image", "image_url", "image_pil", "url", "path")


@dataclass(frozen=True, slots=True, kw_only=True)
class RowParser:
    prompt: str | None = None
    system_prompt: str | None = None
    image_column: str | Literal[False] | None = None  # False takes images from no column
    prompt_column: str | None = None
    messages_column: str | None = None
    _warned: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in ROW_OPTIONS:
            value = getattr(self, name)
            if not isinstance(value, str | None) and (name != "image_column" or value is not False):
                raise TypeError(f"{name} must be a string, not {value!r}.")
        if [self.prompt, self.prompt_column, self.messages_column].count(None) < 2:
            raise ValueError("Give only one of prompt, prompt_column and messages_column.")

    def __call__(self, table: pa.Table) -> list[RowRequest]:
        names = table.column_names
        image_column = None
        if self.image_column is not False:
            image_column = choose_column(names, self.image_column, "image_column", IMAGE_COLUMNS)
        messages_column = None
        if self.prompt is None and self.prompt_column is None:
            messages_column = choose_column(
                names, self.messages_column, "messages_column", ["messages"]
            )
        if not messages_column and image_column is None and self.image_column is not False:
            raise ValueError(
                f"None of the columns {', '.join(names)} is named {', '.join(IMAGE_COLUMNS)}: "
                "say which holds the images with image_column."
            )
        text_column = messages_column or self._prompt_column(names)
        columns = setting_columns(names, (image_column, text_column))
        used = (image_column, text_column, *columns.values())
        for warning in warnings_about(names, used):
            self._warn(warning)

        texts = column_values(table, text_column) if text_column else [self.prompt] * len(table)
        images = images_by_row(table, image_column) if image_column else [[]] * len(table)
        rows = zip(texts, images, settings_by_row(table, columns), strict=True)
        parse = self._from_messages if messages_column else self._from_prompt
        requests = [parse(*row) for row in rows]
        if self.image_column is None:
            self._check_other_images(table, used, images, requests)
        return requests

    def _prompt_column(self, names: list[str]) -> str | None:
        if self.prompt is not None:
            return None
        column = choose_column(names, self.prompt_column, "prompt_column", ["prompt"])
        if column is None:
            raise ValueError(
                "There is no column named prompt or messages: give the question as prompt, or "
                "name its column with prompt_column or messages_column."
            )
        return column

    def _from_prompt(self, prompt: object, images: list[object], settings: Settings) -> RowRequest:
        if not isinstance(prompt, str):
            return failed_request(
                RequestError(
                    f"The row's prompt is {prompt!r:.80}: give a string.", code=ErrorCode.EMPTY_CELL
                )
            )
        return request_with(ask_about(images, prompt).messages, settings, self.system_prompt)

    def _from_messages(self, cell: Any, images: list[object], settings: Settings) -> RowRequest:
        images = [image for image in images if image is not None]
        try:
            messages = without_nulls(json.loads(cell) if isinstance(cell, str) else cell)
            if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
                raise ValueError
            is_inserted = _insert_images(messages, images, bool(self.image_column))
        except RequestError as error:
            return failed_request(error)
        except (ValueError, RecursionError):
            return failed_request(
                RequestError(
                    "The row's messages must be a list such as [{'role': 'user', 'content': "
                    "'Hi'}], or its JSON."
                )
            )
        if images and not is_inserted:
            self._warn(
                "Some rows' messages have their own images, so their image column is not used: "
                "name it with image_column to add it, or pass image_column=False."
            )
        if "system_prompt" in settings and has_system_message(messages):
            self._warn(
                "Some rows' messages have their own system message, so their system_prompt column "
                "is not used."
            )
        return request_with(messages, settings, self.system_prompt)

    def _check_other_images(
        self,
        table: pa.Table,
        used: Collection[str | None],
        images: list[list[object]],
        requests: list[RowRequest],
    ) -> None:
        """Fails if a row would be answered with no image although another column holds one."""
        for number, request in enumerate(requests):
            if request.error or any(map(_has_image, _parts(request.chat.messages))):
                continue
            if names := columns_with_images(table.slice(number, 1), used):
                name = names[0]
                raise ValueError(
                    f"The column {name!r} holds images that the model would not see: pass "
                    f"image_column={name!r} to use them, or image_column=False to leave them out."
                )
        has_contents = any(not isinstance(image, str | None) for row in images for image in row)
        for name in unused_image_columns(table, used, has_contents):
            self._warn(
                f"The column {name!r} holds images that the model does not see: choose the column "
                "with image_column, and put several images in one list."
            )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)


def _parts(messages: Any) -> list[dict[str, Any]]:
    contents = (m["content"] for m in messages if isinstance(m.get("content"), list))
    return [part for content in contents for part in content if isinstance(part, dict)]


def _has_image(part: dict[str, Any]) -> bool:
    return any(key in part for key in _IMAGE_KEYS)


def _insert_images(messages: list[dict[str, Any]], images: list[object], always: bool) -> bool:
    """Fills the empty image parts, or else prepends the images to the first user message.

    Returns False if it did neither, since the messages have images of their own.
    """
    parts = _parts(messages)
    if placeholders := [p for p in parts if p.get("type") == "image" and not _has_image(p)]:
        if len(placeholders) != len(images):
            raise RequestError(
                f"The row's messages have {len(placeholders)} empty image parts for its "
                f"{len(images)} images: give one for each."
            )
        # Hugging Face data sets name each placeholder's image by its index.
        indices = [part.get("index") for part in placeholders]
        if all(number in indices for number in range(len(images))):
            placeholders.sort(key=lambda part: part["index"])
        for part, image in zip(placeholders, images, strict=True):
            part["image"] = image
    elif not always and any(map(_has_image, parts)):
        return False
    elif images:
        first = next((m for m in messages if m.get("role") == "user"), None)
        if first is None:
            raise RequestError("The row's messages have none by the user, to take its images.")
        content = first.get("content", [])
        rest = content if isinstance(content, list) else [content]
        first["content"] = [*({"type": "image", "image": image} for image in images), *rest]
    return True
