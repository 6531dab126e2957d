"""Turns a unit into tables of rows with ids, and those rows into requests. Tasks get a copy."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from foveate.cluster.batch.sources.base import (
    BATCH,
    IMAGES,
    PATH_ID,
    PLACE,
    DamagedFile,
    Format,
    Unit,
)
from foveate.cluster.batch.sources.columnar import Columnar
from foveate.cluster.batch.sources.options import InputOptions
from foveate.cluster.batch.sources.references import listed, resolved
from foveate.cluster.batch.sources.roles import ColumnRoles
from foveate.cluster.data.conversations import (
    IMAGE_KEYS,
    Messages,
    dict_parts,
    from_training_example,
    read_conversation,
)
from foveate.cluster.data.inference import RowRequest, failed_request
from foveate.cluster.data.pages import (
    PAGE_SUFFIX,
    PageRow,
    is_pdf_name,
    may_have_pages,
    page_rows,
)
from foveate.cluster.data.row_parser import RowParser
from foveate.cluster.data.row_settings import Settings, request_with, settings_by_row
from foveate.cluster.data.unused_columns import unused_image_columns, warnings_about
from foveate.cluster.storage import Location
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.media.pages import Page, PageRanges
from foveate.processors.prompts import ask_about
from foveate.processors.questions import as_videos, mark_videos

# The message and code of the one row that stands for a document, or for the rest of a damaged file.
DAMAGE = "\0damage"
_DAMAGE_TYPE = pa.list_(pa.string())


class Row(NamedTuple):
    id: str
    images: list[Any]  # paths, URLs or contents
    prompt: str
    settings: Settings
    error: RequestError | None = None


class Reader:
    def __init__(
        self, source: Format, options: InputOptions, taken: Collection[str], first: Location | None
    ) -> None:
        self._format = source
        self._options = replace(options, inputs=())
        self._parser = RowParser(system_prompt=options.system_prompt)
        roles = ColumnRoles(source, options, taken, first)
        self.roles = roles
        self.has_contents = source.has_contents(roles.images)
        self.has_pages = roles.has_pages
        self.is_numbered = roles.is_numbered or (
            isinstance(source, Columnar) and self.has_contents and not roles.ids
        )
        self.id_roots: dict[str, str] = {}  # for a moved input's root, what its ids start with
        self._image_root = options.image_root and Location.parse(options.image_root)
        if self._image_root and (self.has_contents or first is None or source.image_columns):
            raise ValueError("--image-root is for the paths in a manifest: leave it out.")
        if self.has_pages and (self.has_contents or roles.is_openai_batch):
            raise ValueError(
                "A page is a row only for documents that are files or URLs. For those inside a "
                "table or shard, use `foveate batch` without --pages and --dpi."
            )

    def tables(self, unit: Unit) -> Iterator[pa.Table]:
        """Each has the columns that the output keeps, from `id` on, and the format's own."""
        try:
            for table in filter(len, self._format.tables(unit, list(self.roles.names))):
                table = self._with_ids(unit, table)
                yield from filter(len, [self._by_page(unit, table) if self.has_pages else table])
        except DamagedFile as error:
            names = ("id", "document") if self.has_pages else ("id",)
            row = dict.fromkeys(names, self.path_id(unit, str(unit.file)))
            table = pa.Table.from_pylist([row], self.roles.schema)
            damage = [[str(error), ErrorCode.UNREADABLE_FILE.value]]
            yield table.append_column(DAMAGE, pa.array(damage, _DAMAGE_TYPE))

    def rows(self, unit: Unit, table: pa.Table) -> Iterator[Row]:
        """Reads the images that are inside the unit's file, a row at a time."""
        roles = self.roles
        nulls = [None] * len(table)
        damage = table[DAMAGE].to_pylist() if DAMAGE in table.column_names else nulls
        found = self._images(unit, table) if PLACE in table.column_names else [[]]
        pages = table["page"].to_pylist() if self.has_pages else nulls
        prompts = roles.template.render(table)
        settings = settings_by_row(table, roles.settings)
        rows = zip(table["id"].to_pylist(), found, pages, damage, prompts, settings, strict=True)
        for row_id, images, page, fault, prompt, own in rows:
            error = None
            if isinstance(images, str):
                fault = (images, ErrorCode.UNREADABLE_FILE)
            elif page and may_have_pages(images[0]):
                images = [Page(images[0], page, self._options.dpi)]
            if fault:
                message, code = fault
                error = RequestError(message, code=ErrorCode(code))
                images = []
            elif prompt is None:
                names = ", ".join(roles.template.columns)
                message = f"The row's prompt is empty or has a null: fill in its {names}."
                error = RequestError(message, code=ErrorCode.EMPTY_CELL)
            yield Row(row_id, images, prompt or "", own, error)

    def request(self, unit: Unit, row: Row) -> RowRequest:
        options = self._options
        if row.error:
            return failed_request(row.error)
        images = (as_videos if self.roles.has_videos else mark_videos)(row.images)
        if self.roles.is_openai_batch and options.parse_openai_request:
            request = options.parse_openai_request(row.settings.get("url"), row.prompt)
            parsed: Any = request.chat.messages
            _resolve_images(parsed, self.image_folder(unit))
            chat = request_with(parsed, {}, options.system_prompt).chat
            request = replace(request, chat=replace(request.chat, messages=chat.messages))
        elif options.prompt is None and (messages := read_conversation(row.prompt)):
            _resolve_images(messages, self.image_folder(unit))
            messages = from_training_example(messages, images)
            request = self._parser.from_conversation(messages, images, row.settings)
        elif self.roles.has_conversations and row.prompt.lstrip().startswith(("[", "{")):
            return failed_request(
                RequestError(
                    "The row's conversation must be a list of turns, each with role and content, "
                    'or with from and value. To send the cell as text, use --prompt "{COLUMN}".'
                )
            )
        elif images:
            chat = ask_about(images, row.prompt)
            request = request_with(chat.messages, row.settings, options.system_prompt)
        else:
            message = "The row has no image: fill in its image column."
            return failed_request(RequestError(message, code=ErrorCode.EMPTY_CELL))
        return replace(request, id=row.id, wants_digest=True)

    def image_folder(self, unit: Unit) -> Location:
        """Where relative paths start."""
        return self._image_root or (unit.file.parent if unit.file else unit.root)

    def references(self, table: pa.Table, folder: Location) -> list[list[str]]:
        """Each row's paths and URLs, from a table with the output's column names."""
        names = [self.roles.names[name] for name in self.roles.images]
        return [[resolved(path, folder) for path in row] for row in _as_written(table, names)]

    def path_id(self, unit: Unit, text: str) -> str:
        """An id that starts with a path keeps the root at which the job began."""
        root = str(unit.root)
        if (start := self.id_roots.get(root, root)) == root or not text.startswith(root):
            return text
        return start + text[len(root) :].replace(f"|{root}/", f"|{start}/")

    def where(self, unit: Unit, place: int | None) -> str:
        return "the input" if place is None else f"{unit.file}, {self._format.place_name} {place}"

    def unused_column_warnings(self, first: pa.Table) -> list[str]:
        """About the columns that look like input to the model but are not sent to it."""
        roles = self.roles
        if roles.is_openai_batch:
            return _model_warnings(first["body"][0].as_py(), self._options)
        stored = (*roles.images, *roles.ids, *roles.prompts)
        used = {
            "id",
            "document",
            *roles.settings.values(),
            *(roles.names.get(n, n) for n in stored),
        }
        warnings = warnings_about([roles.names.get(n, n) for n in self._format.schema.names], used)
        if self._options.image_columns:
            return warnings
        used |= {f"{name}_path" for name in roles.images if self.has_contents}
        images = unused_image_columns(first.select(roles.schema.names), used, self.has_contents)
        if isinstance(self._format, Columnar):  # columns of bytes are not kept, so go by their type
            images += [n for n in self._format.schema.names if n not in {*roles.names, *used}]
        return warnings + [
            f"The column {name!r} may hold images, which the model does not see: name each column "
            "to use with --image-column."
            for name in images
        ]

    def _images(self, unit: Unit, table: pa.Table) -> Iterable[list[Any] | str]:
        if self.has_contents or IMAGES in table.column_names:
            return self._format.images(unit, table, self.roles.images)
        return self.references(table, self.image_folder(unit))

    def _by_page(self, unit: Unit, table: pa.Table) -> pa.Table:
        """An image is its own only page, and keeps its id. A row of several images has no page."""
        options = self._options
        ranges = PageRanges() if options.pages is None else PageRanges.parse(options.pages)
        documents = table["id"].to_pylist()
        rows: list[PageRow] = []
        ids: list[str] = []
        for number, images in enumerate(self._images(unit, table)):
            if len(images) == 1 and may_have_pages(images[0]):
                own = page_rows(number, images[0], ranges, options.image_limits)
            else:
                own = [PageRow(number, 1, 1) if len(images) == 1 else PageRow(number)]
            rows += own
            for _, page, count, _ in own:
                has_suffix = page and (count != 1 or is_pdf_name(images[0]))
                ids.append(
                    f"{documents[number]}{PAGE_SUFFIX}{page}" if has_suffix else documents[number]
                )
        table = table.take(pa.array([one.row for one in rows], pa.int64()))
        damage = [one.error and [str(one.error), one.error.code.value] for one in rows]
        columns = {
            "id": pa.array(ids, pa.string()),
            "document": table["id"],
            "page": pa.array([one.page for one in rows], pa.int64()),
            "pages": pa.array([one.pages for one in rows], pa.int64()),
            DAMAGE: pa.array(damage, _DAMAGE_TYPE),
        }
        return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)

    def _with_ids(self, unit: Unit, table: pa.Table) -> pa.Table:
        roles = self.roles
        has_references = not (self.has_contents or IMAGES in table.column_names)
        for name in (*roles.ids, *roles.prompts, *(roles.images if has_references else ())):
            if name not in table.column_names:
                raise ValueError(
                    f"{unit.file} has no column {name!r}, which other files have: add it."
                )
        columns = [
            table[name] if name in table.column_names else pa.nulls(len(table))
            for name in roles.others
        ]
        columns += [pa.nulls(len(table))] * (len(roles.schema) - 1 - len(columns))  # of pages
        kept = pa.table([self._ids(unit, table), *columns], roles.schema.names).cast(roles.schema)
        for name in {PLACE, IMAGES, BATCH} & set(table.column_names):
            kept = kept.append_column(name, table[name])
        return kept

    def _ids(self, unit: Unit, table: pa.Table) -> Any:
        if self.roles.ids:
            return self._given_ids(unit, table)
        own = table[PATH_ID].to_pylist() if PATH_ID in table.column_names else None
        if own is None and not self.is_numbered:
            written = map(_id_of, _as_written(table, self.roles.images))
            pairs = zip(written, table[PLACE].to_pylist(), strict=True)
            return [one or self.path_id(unit, f"{unit.file}#{place}") for one, place in pairs]
        file = str(unit.file)
        pairs = zip(own or [""] * len(table), table[PLACE].to_pylist(), strict=True)
        return [
            self.path_id(
                unit, one if place is None or (one and not self.is_numbered) else f"{file}#{place}"
            )
            for one, place in pairs
        ]

    def _given_ids(self, unit: Unit, table: pa.Table) -> list[str]:
        ids = []
        rows = zip(*(table[name].to_pylist() for name in self.roles.ids), strict=True)
        for number, values in enumerate(rows):
            if values.count(None) + values.count("") < len(values):
                ids.append("|".join(map(str, values)))
            elif (place := table[PLACE][number].as_py()) is None:  # an image without metadata
                ids.append(self.path_id(unit, table[PATH_ID][number].as_py()))
            else:
                raise ValueError(
                    f"{self.where(unit, place)}, has no {self.roles.ids[0]}: fill it in, remove "
                    "the line if it is a note, or name another column with --id-column."
                )
        return ids


def _model_warnings(body: str | None, options: InputOptions) -> list[str]:
    model = options.model
    try:
        named = json.loads(body or "{}").get("model", model)
    except (ValueError, AttributeError):  # the row gets an error
        return []
    if named in (model, *options.adapters):
        return []
    return [f"The first request names the model {named!r}, but {model} answers: set --model."]


def _as_written(table: pa.Table, names: list[str]) -> list[list[str]]:
    rows: list[list[str]] = [[] for _ in range(len(table))]
    for name in names:
        for row, cell in zip(rows, table[name].to_pylist(), strict=True):
            row += listed(cell)
    return rows


def _id_of(paths: list[str]) -> str:
    short = (hashlib.sha256(p.encode()).hexdigest() if p[:5] == "data:" else p for p in paths)
    return "|".join(short)


def _resolve_images(messages: Messages, folder: Location) -> None:
    for part in dict_parts(messages):
        nested = part.get("image_url") or part.get("video_url")
        holder = nested if isinstance(nested, dict) else part
        for key in IMAGE_KEYS:
            if isinstance(given := holder.get(key), str):
                holder[key] = resolved(given, folder)
            elif key == "video" and isinstance(given, list):
                holder[key] = [resolved(v, folder) if isinstance(v, str) else v for v in given]
