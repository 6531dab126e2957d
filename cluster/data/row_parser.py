"""Builds a request from each row of a batch: from a prompt and images, or from messages."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast

import pyarrow as pa

from foveate.cluster.data.columns import (
    IMAGE_COLUMNS,
    VIDEO_COLUMNS,
    choose_column,
    column_values,
    find_column,
    images_by_row,
    plain,
)
from foveate.cluster.data.conversations import (
    CONVERSATION_COLUMNS,
    Messages,
    dict_parts,
    from_training_example,
    has_image,
    insert_images,
    is_sharegpt,
    read_conversation,
    read_messages,
)
from foveate.cluster.data.inference import RowRequest, failed_request
from foveate.cluster.data.pages import DOCUMENT_COLUMNS, PAGE_ERROR_COLUMN
from foveate.cluster.data.row_settings import (
    Settings,
    has_system_message,
    request_with,
    setting_columns,
    settings_by_row,
)
from foveate.cluster.data.template import Template
from foveate.cluster.data.unused_columns import (
    columns_with_images,
    unused_image_columns,
    warnings_about,
)
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.media.pages import Page, check_dpi
from foveate.processors.media.sources import unwrap
from foveate.processors.prompts import VideoInput, ask_about
from foveate.processors.questions import as_videos, mark_videos

logger = logging.getLogger(__name__)

_PROMPT_OPTIONS = ("prompt", "prompt_template", "prompt_column", "messages_column")
ROW_OPTIONS = (*_PROMPT_OPTIONS, "system_prompt", "image_column", "id_column", "page_column", "dpi")


@dataclass(frozen=True, slots=True, kw_only=True)
class RowParser:
    prompt: str | None = None
    prompt_template: str | None = None
    system_prompt: str | None = None
    image_column: str | Literal[False] | None = None  # False takes images from no column
    prompt_column: str | None = None
    messages_column: str | None = None
    id_column: str | None = None
    page_column: str | None = None
    dpi: float | None = None
    uses_sampling: bool = True
    has_adapters: bool = False  # then a column named lora says which answers a row
    _warned: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_dpi(self.dpi)
        if self.dpi is not None and self.page_column is None:
            raise ValueError(
                "dpi is for the pages of page_column: set that too, after split_pages."
            )
        for name in (name for name in ROW_OPTIONS if name != "dpi"):
            value = getattr(self, name)
            if not isinstance(value, str | None) and (name != "image_column" or value is not False):
                raise TypeError(f"{name} must be a string, not {value!r}.")
        if sum(getattr(self, name) is not None for name in _PROMPT_OPTIONS) > 1:
            raise ValueError(
                "Give only one of prompt, prompt_template, prompt_column and messages_column."
            )

    def __call__(self, table: pa.Table) -> list[RowRequest]:
        names = table.column_names
        image_column = None
        if self.image_column is not False:
            usual = DOCUMENT_COLUMNS if self.page_column else IMAGE_COLUMNS
            image_column = choose_column(names, self.image_column, "image_column", usual)
            image_column = image_column or choose_column(names, None, "", VIDEO_COLUMNS)
        if PAGE_ERROR_COLUMN in names and "page_id" in names and self.page_column is None:
            raise ValueError('Each row would get its whole document: pass page_column="page".')
        messages_column = None
        if (self.prompt, self.prompt_template, self.prompt_column) == (None, None, None):
            # Beside a column named prompt, only `messages` is taken for the conversation.
            chats = ("messages",) if find_column(names, "prompt") else CONVERSATION_COLUMNS
            messages_column = choose_column(names, self.messages_column, "messages_column", chats)
        if not messages_column and image_column is None and self.image_column is not False:
            raise ValueError(
                f"None of the columns {', '.join(names)} is named {', '.join(IMAGE_COLUMNS)} or "
                "video: say which holds the images with image_column."
            )
        text_column = messages_column or self._prompt_column(names)
        template = self._template(names)
        taken = (image_column, text_column, self.id_column, *template.columns)
        columns = setting_columns(names, taken, self.has_adapters)
        used = (*taken, *columns.values())
        for warning in warnings_about(names, used):
            self._warn(warning)
        if "sampling_params" in columns and not self.uses_sampling:
            self._warn("choices scores every label, so the column sampling_params has no effect.")

        texts = column_values(table, text_column) if text_column else template.render(table)
        images = images_by_row(table, image_column) if image_column else [[]] * len(table)
        errors: list[RequestError | None] = [None] * len(table)
        if page_column := choose_column(names, self.page_column, "page_column", ()):
            images, errors = self._pages(table, page_column, images)
        elif image_column:
            images = [
                *map(as_videos if plain(image_column) in VIDEO_COLUMNS else mark_videos, images)
            ]
        rows = zip(texts, images, settings_by_row(table, columns), strict=True)
        parse = self._from_messages if messages_column else self._from_prompt
        requests = [
            failed_request(e) if e else parse(*row) for row, e in zip(rows, errors, strict=True)
        ]
        if id_column := choose_column(names, self.id_column, "id_column", ()):
            pairs = zip(requests, column_values(table, id_column), strict=True)
            requests = [replace(one, id=None if id_ is None else str(id_)) for one, id_ in pairs]
        if self.image_column is None:
            self._check_other_images(table, used, images, requests)
        return requests

    def _pages(
        self, table: pa.Table, column: str, images: list[list[Any]]
    ) -> tuple[list[list[object]], list[RequestError | None]]:
        """Each row's page in place of its document, and its error."""
        pages: list[list[object]] = []
        errors: list[RequestError | None] = []
        has_causes = PAGE_ERROR_COLUMN in table.column_names
        causes = column_values(table, PAGE_ERROR_COLUMN) if has_causes else [None] * len(table)
        for own, number, cause in zip(images, column_values(table, column), causes, strict=True):
            try:
                if isinstance(cause, str):
                    raise RequestError(cause)
                is_whole = isinstance(number, float) and number.is_integer()  # beside a null
                number = int(number) if is_whole else number
                pages.append([Page(cast(Any, unwrap(one)), number, self.dpi) for one in own])
                errors.append(None)
            except RequestError as error:
                pages.append([])
                errors.append(error)
        return pages, errors

    def _template(self, names: list[str]) -> Template:
        def column_for(name: str) -> str:
            option = "column for the prompt_template's"
            return find_column(names, name) or str(choose_column(names, name, option, ()))

        if self.prompt_template is None:
            return Template([self.prompt or ""], [])
        return Template.parse(self.prompt_template, column_for)

    def _prompt_column(self, names: list[str]) -> str | None:
        if self.prompt is not None or self.prompt_template is not None:
            return None
        column = choose_column(names, self.prompt_column, "prompt_column", ["prompt"])
        if column is None:
            raise ValueError(
                "There is no column named prompt or messages: give the question as prompt, or "
                "name its column with prompt_column or messages_column."
            )
        return column

    def _from_prompt(self, prompt: object, images: list[object], settings: Settings) -> RowRequest:
        is_cell = self.prompt is None and self.prompt_template is None
        if is_cell and (messages := read_conversation(prompt)):
            return self.from_conversation(from_training_example(messages, images), images, settings)
        if not isinstance(prompt, str):
            return failed_request(
                RequestError(
                    f"The row's prompt is {prompt!r:.80}: give a string.", code=ErrorCode.EMPTY_CELL
                )
            )
        return request_with(ask_about(images, prompt).messages, settings, self.system_prompt)

    def _from_messages(self, cell: Any, images: list[object], settings: Settings) -> RowRequest:
        if (messages := read_messages(cell)) is None:
            return failed_request(
                RequestError(
                    "The row's messages must be a list such as [{'role': 'user', 'content': "
                    "'Hi'}], or its JSON."
                )
            )
        if is_sharegpt(messages):
            messages = from_training_example(messages, images)
        return self.from_conversation(messages, images, settings)

    def from_conversation(
        self, messages: Messages, images: list[object], settings: Settings
    ) -> RowRequest:
        images = [image for image in images if image is not None]
        try:
            is_inserted = insert_images(messages, images, bool(self.image_column))
        except RequestError as error:
            return failed_request(error)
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
            if request.error or any(map(has_image, dict_parts(request.chat.messages))):
                continue
            if names := columns_with_images(table.slice(number, 1), used):
                name = names[0]
                raise ValueError(
                    f"The column {name!r} holds images that the model would not see: pass "
                    f"image_column={name!r} to use them, or image_column=False to leave them out."
                )
        sources = (
            one.source if isinstance(one, VideoInput) else one for row in images for one in row
        )
        has_contents = any(not isinstance(source, str | None) for source in sources)
        for name in unused_image_columns(table, used, has_contents):
            self._warn(
                f"The column {name!r} holds images that the model does not see: choose the column "
                "with image_column, and put several images in one list."
            )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)
