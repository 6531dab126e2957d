"""Which columns give a row's id, images and prompt, and what the output calls each column."""

import logging
from collections.abc import Collection, Sequence

import pyarrow as pa

from foveate.cluster.batch.sources.base import Format
from foveate.cluster.batch.sources.columnar import holds_bytes
from foveate.cluster.batch.sources.image_files import ImageFiles
from foveate.cluster.batch.sources.options import InputOptions
from foveate.cluster.data.columns import IMAGE_COLUMNS, VIDEO_COLUMNS, find_column, plain
from foveate.cluster.data.conversations import CONVERSATION_COLUMNS
from foveate.cluster.data.row_settings import setting_columns
from foveate.cluster.data.template import Template
from foveate.cluster.storage import Location
from foveate.models.errors import suggestion

logger = logging.getLogger(__name__)

_IMAGE_NAMES = (*IMAGE_COLUMNS, "file_name", "filename", "file")
USUAL_IMAGE_NAMES = (*_IMAGE_NAMES, "document", "pdf", *VIDEO_COLUMNS)
_PAGE_COLUMNS = [("document", pa.string()), ("page", pa.int64()), ("pages", pa.int64())]
_USUAL_PROMPT_NAMES = ("prompt", *CONVERSATION_COLUMNS)


class ColumnRoles:
    """`images`, `ids` and `prompts` have the input's names, and the rest the output's.

    `first` is the file that messages name. It is None for image files, which have no columns.
    """

    def __init__(
        self, source: Format, options: InputOptions, taken: Collection[str], first: Location | None
    ) -> None:
        self._stored = source.schema
        self._first = first
        # By the input's name. A column that the job uses takes the spelling that was asked for.
        self.names = {f.name: f.name for f in self._stored if not holds_bytes(f.type)}
        self.images: list[str] = []
        self.ids: list[str] = []
        self.prompts: list[str] = []
        self.is_numbered = options.number_rows
        self.has_conversations = False
        self.is_openai_batch = all(map(self._match, ("custom_id", "body"))) and (
            self._match("method") is not None or not (options.prompt or options.prompt_column)
        )
        if first is None:
            self._check_image_files(options)
        elif self.is_openai_batch:
            self._choose_openai(options)
        else:
            self._choose(source, options)
        self.has_videos = bool(self.images) and all(plain(n) in VIDEO_COLUMNS for n in self.images)
        self.has_pages = bool(options.has_pages)
        self._added = _PAGE_COLUMNS if options.has_pages else []
        self._rename_clashes([*taken, *dict(self._added)])
        kept = iter([self.names[name] for name in self.prompts])
        prompt = "{prompt}" if options.prompt is None else options.prompt
        self.template = (
            Template.parse(prompt, lambda _: next(kept)) if first else Template([prompt], [])
        )
        free = [self.names[name] for name in self.others]
        self.settings = setting_columns(free, self.template.columns, bool(options.adapters))
        if self.is_openai_batch:
            self.settings = {"url": "url"} if "url" in free else {}
        elif "system" in free and any(plain(n) in CONVERSATION_COLUMNS for n in self.prompts):
            self.settings.setdefault("system_prompt", "system")  # ShareGPT's name for it

    def _check_image_files(self, options: InputOptions) -> None:
        if (
            options.prompt_column
            or options.image_columns
            or options.id_columns
            or options.number_rows
        ):
            raise ValueError(
                "The input is image files, which have no columns: leave out the flags about "
                "columns, or name the manifest itself, or a glob such as 'folder/*.parquet'."
            )
        if options.prompt is None:
            raise ValueError("Give the question to ask about each image with --prompt.")

    def _choose_openai(self, options: InputOptions) -> None:
        if (
            options.image_columns
            or options.id_columns
            or options.number_rows
            or options.prompt
            or options.prompt_column
        ):
            raise ValueError(
                f"{self._first} has OpenAI batch requests, with their own ids, images and prompts: "
                "leave out --prompt and the flags about columns."
            )
        self.ids = [self._find_text("custom_id", "")]
        self.prompts = [self._find_text("body", "")]

    def _choose(self, source: Format, options: InputOptions) -> None:
        given = options.prompt_column or next(filter(self._match, _USUAL_PROMPT_NAMES), None)
        column = None if options.prompt is not None or given is None else self._match(given)
        is_conversation = column is not None and (
            plain(column) in CONVERSATION_COLUMNS
            or column in source.list_columns
            or pa.types.is_nested(self._stored.field(column).type)
        )
        wanted = options.image_columns or source.image_columns
        self.images = [self._find(name, "--image-column") for name in wanted]
        # A conversation may have its images in its messages.
        usual = (*_IMAGE_NAMES, *(VIDEO_COLUMNS if options.detects_videos else ()))
        if not self.images and (not is_conversation or any(map(self._match, usual))):
            self.images = [self._usual(USUAL_IMAGE_NAMES, "--image-column", "images")]
        self.ids = [self._find_text(name, "--id-column") for name in options.id_columns]
        has_paths = isinstance(source, ImageFiles)
        if not (self.ids or self.is_numbered or has_paths) and self._match("id") in self.names:
            self.ids = [self._find_text("id", "")]
        if options.prompt is not None:
            Template.parse(options.prompt, self._in_prompt)
        elif options.prompt_column:
            self.prompts = [self._find_text(options.prompt_column, "--prompt-column")]
        else:
            self._usual(_USUAL_PROMPT_NAMES, "--prompt or --prompt-column", "question")
            self.prompts = [self._find_text(str(given), "the prompt")]
        self.has_conversations = is_conversation
        # Several conversations are often about one image, whose path is then no id.
        if is_conversation and options.detects_data_sets and not (self.ids or has_paths):
            self.is_numbered = True

    def _rename_clashes(self, taken: Collection[str]) -> None:
        """No column of the user's may have the name of one that the job adds."""
        is_id = len(self.ids) == 1 and self.names[self.ids[0]] == "id"
        self.others = [name for name in self.names if not (is_id and name == self.ids[0])]
        for stored in self.others:
            name = self.names[stored]
            while name in ("id", *taken):
                while (name := f"input_{name}") in self.names.values():
                    pass
                logger.warning("The column %s is kept as %s, since the job adds one.", stored, name)
                self.names[stored] = name
        types = [(self.names[name], self._stored.field(name).type) for name in self.others]
        self.schema = pa.schema([("id", pa.string()), *types, *self._added])

    def _match(self, wanted: str) -> str | None:
        return find_column(self._stored.names, wanted)

    def _find(self, wanted: str, flag: str, fix: str = "") -> str:
        if (found := self._match(wanted)) is None:
            hint = suggestion(wanted, self._stored.names)
            raise ValueError(f"{self._first} has no column {wanted!r} for {flag}. {hint}{fix}")
        if found in self.names:
            self.names[found] = wanted
        return found

    def _find_text(self, wanted: str, flag: str, fix: str = "") -> str:
        if (found := self._find(wanted, flag, fix)) not in self.names:
            raise ValueError(f"The column {wanted!r} holds bytes, and {flag} needs text.")
        return found

    def _in_prompt(self, name: str) -> str:
        fix = f" If the braces are meant as text, write {{{{{name}}}}}."
        self.prompts.append(self._find_text(name, f"{{{name}}} in the prompt", fix))
        return name

    def _usual(self, names: Sequence[str], flag: str, what: str) -> str:
        if (name := next(filter(self._match, names), None)) is None:
            raise ValueError(
                f"{self._first} has the columns {', '.join(self._stored.names)}, and none is "
                f"named {', '.join(names)}. Give the {what} with {flag}; a manifest needs a header."
            )
        return self._find(name, flag)
