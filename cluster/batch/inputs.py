"""A job's input as sheets of rows: which columns give the id, the images and the prompt."""

import codecs
import hashlib
import itertools
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from foveate.cluster.batch.formats.base import (
    HELD,
    PLACE,
    ROWS_A_SHEET,
    DamagedFile,
    Format,
    Reading,
)
from foveate.cluster.batch.formats.delimited import Delimited
from foveate.cluster.batch.formats.json_lines import JsonLines
from foveate.cluster.batch.formats.parquet import Parquet, holds_bytes
from foveate.cluster.batch.formats.shards import KEY, Shards
from foveate.cluster.batch.listing import IMAGES, Listing
from foveate.cluster.batch.references import listed, resolved
from foveate.cluster.batch.rows import Row, Sheet
from foveate.cluster.batch.template import Template
from foveate.cluster.data.columns import IMAGE_COLUMNS, find_column
from foveate.cluster.data.row_settings import setting_columns, settings_by_row
from foveate.cluster.data.unused_columns import unused_image_columns, warnings_about
from foveate.cluster.storage import Location
from foveate.models.errors import suggestion
from foveate.processors.errors import ErrorCode
from foveate.workers.config.checks import check_int

logger = logging.getLogger(__name__)

_USUAL_IMAGE_NAMES = (*IMAGE_COLUMNS, "file_name", "filename", "file")
_FORMATS: dict[str, type[Format]] = {
    "shards": Shards,
    "parquet": Parquet,
    "json_lines": JsonLines,
    "delimited": Delimited,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class InputOptions:
    inputs: Sequence[str]
    prompt: str | None = None
    prompt_column: str | None = None
    image_columns: Sequence[str] = ()
    id_columns: Sequence[str] = ()
    encoding: str | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        if self.prompt is not None and self.prompt_column is not None:
            raise ValueError("Give --prompt or --prompt-column. A --prompt can hold {column}.")
        if self.limit is not None:
            check_int("--limit", self.limit, 1)
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"There is no encoding {self.encoding!r}: try cp1252.") from None


class Source:
    """Making one checks the columns. `taken` are the names that the answers' columns have."""

    def __init__(self, options: InputOptions, output: Location, taken: Collection[str]) -> None:
        self._options, self._listing = options, Listing(options.inputs, output)
        self.skipped_files = self._listing.skipped
        self.holds_images = False
        self.whole_files: list[str] = []  # that were read to their end
        self.numbered_files: dict[str, int] = {}  # whose rows' ids are their numbers, with sizes
        self.setting_columns: dict[str, str] = {}  # the kept column of each per-row setting
        self._format: Format | None = None
        if options.encoding and self._listing.kind not in ("delimited", "json_lines"):
            raise ValueError("--encoding is for CSV and JSON Lines manifests: leave it out.")
        if self._listing.kind == IMAGES:
            self._without_columns()
        else:
            self._with_columns(taken)

    def sheets(self) -> Iterator[Sheet]:
        left = self._options.limit
        for sheet in self._of_tables(self._format) if self._format else self._of_images():
            if left is not None and len(sheet.rows) >= left:
                yield sheet.take(range(left))
                return
            left = left and left - len(sheet.rows)
            yield sheet

    def where(self, sheet: Sheet, number: int) -> str:
        if self._format is None or not sheet.places:
            return "the input"
        return f"{sheet.file}, {self._format.unit} {sheet.places[number]}"

    def unused_column_warnings(self, first: Sheet) -> list[str]:
        """About the columns that look like input to the model but are not sent to it."""
        if self._format is None:
            return []
        stored = (*self._images, *self._ids, *self._prompt_columns)
        used = {"id", *self.setting_columns.values(), *(self._names.get(n, n) for n in stored)}
        names = [self._names.get(name, name) for name in self._stored.names]
        warnings = warnings_about(names, used)
        if self._options.image_columns:
            return warnings
        used |= {f"{name}_path" for name in self._images if self.holds_images}
        images = unused_image_columns(first.kept, used, self.holds_images)
        if self._listing.kind == "parquet":  # columns of bytes are not kept, so go by their type
            images += [n for n in self._stored.names if n not in self._names and n not in used]
        return warnings + [
            f"The column {name!r} may hold images, which the model does not see: name each column "
            "to use with --image-column."
            for name in images
        ]

    def _without_columns(self) -> None:
        options = self._options
        if options.prompt_column or options.image_columns or options.id_columns:
            raise ValueError(
                "The input is image files, which have no columns: leave out the --*-column "
                "flags, or name the manifest itself, or a glob such as 'folder/*.parquet'."
            )
        if options.prompt is None:
            raise ValueError("Give the question to ask about each image with --prompt.")
        self.template = Template([options.prompt], [])
        self.schema = pa.schema([("id", pa.string())])

    def _with_columns(self, taken: Collection[str]) -> None:
        options = self._options
        reading = Reading(
            image_names=options.image_columns or _USUAL_IMAGE_NAMES,
            id_names=options.id_columns or ["id"],
            encoding=options.encoding,
        )
        files = list(self._listing.files())
        self._format = table = _FORMATS[self._listing.kind](files, reading)
        self._stored, self._first = table.schema, files[0]
        # A column that the job uses takes the spelling by which it was asked for.
        self._names = {f.name: f.name for f in self._stored if not holds_bytes(f.type)}
        self._images = [self._find(name, "--image-column") for name in options.image_columns]
        self._images = self._images or [self._usual(_USUAL_IMAGE_NAMES, "--image-column", "images")]
        self._ids = [self._find_text(name, "--id-column") for name in options.id_columns]
        if not self._ids and (found := self._match("id")) in self._names:
            self._ids = [self._find_text("id", "")] if found else []
        self._prompt_columns: list[str] = []
        if options.prompt is not None:
            Template.parse(options.prompt, self._in_prompt)
        elif options.prompt_column:
            self._prompt_columns = [self._find_text(options.prompt_column, "--prompt-column")]
        else:
            self._prompt_columns = [
                self._usual(["prompt"], "--prompt or --prompt-column", "question")
            ]
        self._make_room(taken)
        kept = iter([self._names[name] for name in self._prompt_columns])
        prompt = "{prompt}" if options.prompt is None else options.prompt
        self.template = Template.parse(prompt, lambda _: next(kept))
        others = [self._names[name] for name in self._others]
        self.setting_columns = setting_columns(others, self.template.columns)
        self.holds_images = table.container(files[0], self._images) is not None

    def _make_room(self, taken: Collection[str]) -> None:
        """No column of the user's may have the name of one that the job adds."""
        self._id_itself = next((n for n in self._ids if [self._names[n]] == ["id"]), None)
        if len(self._ids) > 1:
            self._id_itself = None
        for stored, name in self._names.items():
            while stored != self._id_itself and name in ("id", *taken):
                while (name := f"input_{name}") in self._names.values():
                    pass
                logger.warning("The column %s is kept as %s, since the job adds one.", stored, name)
                self._names[stored] = name
        others = [name for name in self._names if name != self._id_itself]
        types = [(self._names[name], self._stored.field(name).type) for name in others]
        self.schema = pa.schema([("id", pa.string()), *types])
        self._others = others

    def _match(self, wanted: str) -> str | None:
        return find_column(self._stored.names, wanted)

    def _find(self, wanted: str, flag: str, cure: str = "") -> str:
        if (found := self._match(wanted)) is None:
            hint = suggestion(wanted, self._stored.names)
            raise ValueError(f"{self._first} has no column {wanted!r} for {flag}. {hint}{cure}")
        if found in self._names:
            self._names[found] = wanted
        return found

    def _find_text(self, wanted: str, flag: str, cure: str = "") -> str:
        if (found := self._find(wanted, flag, cure)) not in self._names:
            raise ValueError(f"The column {wanted!r} holds bytes, and {flag} needs text.")
        return found

    def _in_prompt(self, name: str) -> str:
        cure = f" If the braces are meant as text, write {{{{{name}}}}}."
        self._prompt_columns.append(self._find_text(name, f"{{{name}}} in the prompt", cure))
        return name

    def _usual(self, names: Sequence[str], flag: str, what: str) -> str:
        if (name := next(filter(self._match, names), None)) is None:
            raise ValueError(
                f"{self._first} has the columns {', '.join(self._stored.names)}, and none is "
                f"named {', '.join(names)}. Give the {what} with {flag}; a manifest needs a header."
            )
        return self._find(name, flag)

    def _of_images(self) -> Iterator[Sheet]:
        files, prompt = self._listing.files(), self._options.prompt or ""
        while some := list(itertools.islice(files, ROWS_A_SHEET)):
            rows = [Row(str(file), [file.url], prompt) for file in some]
            yield Sheet(rows, pa.table([[row.id for row in rows]], self.schema))

    def _of_tables(self, source: Format) -> Iterator[Sheet]:
        for file in source.files:
            try:
                for table in filter(len, source.tables(file, list(self._names))):
                    yield self._sheet(source, file, table)
                self.whole_files.append(str(file))
            except DamagedFile as error:  # its other rows cannot be known, so one stands for them
                kept = pa.Table.from_pylist([{"id": str(file)}], self.schema)
                yield Sheet([Row(str(file), [], "", str(error), ErrorCode.UNREADABLE_FILE)], kept)

    def _sheet(self, source: Format, file: Location, table: pa.Table) -> Sheet:
        container, places = source.container(file, self._images), table[PLACE].to_pylist()
        for name in (*self._ids, *self._prompt_columns, *(() if container else self._images)):
            if name not in table.column_names:
                raise ValueError(f"{file} has no column {name!r}, which other files have: add it.")
        if container:
            images = table[HELD].to_pylist()
            ids = self._ids_within(file, table)
        else:
            cells = zip(*(table[name].to_pylist() for name in self._images), strict=True)
            typed = [[path for cell in row for path in listed(cell)] for row in cells]
            images = [[resolved(path, file) for path in paths] for paths in typed]
            ids = [_id_of(paths) or f"{file}#{n}" for paths, n in zip(typed, places, strict=True)]
        if self._ids:
            ids = self._given_ids(source, file, table)
        columns = [
            table[name] if name in table.column_names else pa.nulls(len(table))
            for name in self._others
        ]
        kept = pa.table([ids, *columns], self.schema.names).cast(self.schema)
        names = ", ".join(self.template.columns)
        missing = f"The row's prompt is empty or has a null: fill in its {names}."
        prompts = self.template.render(kept)
        settings = settings_by_row(kept, self.setting_columns)
        rows = [
            Row(one, own, prompt or "", missing if prompt is None else None, settings=its or None)
            for one, own, prompt, its in zip(ids, images, prompts, settings, strict=True)
        ]
        return Sheet(rows, kept, container, file, places)

    def _ids_within(self, file: Location, table: pa.Table) -> list[str]:
        is_numbered = self._listing.kind == "parquet"
        if is_numbered and not self._ids and str(file) not in self.numbered_files:
            self.numbered_files[str(file)] = file.info().size
        return [f"{file}#{own}" for own in table[PLACE if is_numbered else KEY].to_pylist()]

    def _given_ids(self, source: Format, file: Location, table: pa.Table) -> list[str]:
        rows = list(zip(*(table[name].to_pylist() for name in self._ids), strict=True))
        for place, values in zip(table[PLACE].to_pylist(), rows, strict=True):
            if all(value in (None, "") for value in values):
                raise ValueError(
                    f"{file}, {source.unit} {place}, has no {self._ids[0]}: fill it in, remove "
                    "the line if it is a note, or name another column with --id-column."
                )
        return ["|".join(map(str, values)) for values in rows]


def _id_of(paths: list[str]) -> str:
    short = (hashlib.sha256(p.encode()).hexdigest() if p[:5] == "data:" else p for p in paths)
    return "|".join(short)
