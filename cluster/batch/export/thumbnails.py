"""A report's pictures. They come from the job's input, which may have changed or gone since."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from foveate.cluster.batch.sources.base import Unit
from foveate.cluster.batch.sources.listing import Listing
from foveate.cluster.batch.sources.options import InputOptions, RequestParser
from foveate.cluster.batch.sources.reader import Reader
from foveate.cluster.batch.sources.source import Source
from foveate.cluster.data.answer_columns import AnswerColumns
from foveate.cluster.data.columns import IMAGE_DIGEST_COLUMN
from foveate.cluster.data.digests import images_digest
from foveate.cluster.data.fetching import image_sources, load_source
from foveate.cluster.storage import BUCKET_SCHEMES, Location
from foveate.processors.errors import RequestError
from foveate.processors.media.images import open_image
from foveate.processors.media.pixel_budget import PixelBudget
from foveate.processors.media.preview import preview_url
from foveate.processors.media.sources import ImageLimits, scheme_of
from foveate.processors.media.video.videos import first_frame
from foveate.processors.media.video_formats import is_video

logger = logging.getLogger(__name__)

_MAX_SIDE = 320
_ROWS_AT_ONCE = 4
_LIMITS = ImageLimits()
_INPUT_FAULTS = (ValueError, OSError, pa.ArrowException)

_CHANGED = "the input has changed since the job read it"
_NOT_FOUND = "the input was not found"
_UNREADABLE = "an image is missing or cannot be read"


class ShownRow(NamedTuple):
    columns: dict[str, Any]  # of the output
    written: float  # when, in seconds since the epoch


@dataclass(frozen=True, slots=True)
class Pictures:
    urls: list[str] = field(default_factory=list)
    problem: str | None = None  # why some or all are left out


@dataclass(frozen=True, slots=True)
class _InputRow:
    id: str
    images: Sequence[Any]
    columns: Mapping[str, Any] = field(default_factory=dict)
    container: Location | None = None  # the Parquet or tar file that holds the images


class Thumbnails:
    def __init__(
        self,
        record: Mapping[str, Any],
        output: Location,
        shown: Mapping[str, ShownRow],
        parse_request: RequestParser,
    ) -> None:
        self._record = record
        self._output = output
        self._shown = shown
        self._parse_request = parse_request
        self._budget = PixelBudget(_LIMITS.memory_bytes)
        answers = AnswerColumns(record.get("json_schema"), record.get("choices"))
        self._answer_columns = answers.schema.names

    def by_id(self) -> dict[str, Pictures]:
        found: dict[str, Pictures] = {}
        with ThreadPoolExecutor(_ROWS_AT_ONCE) as threads:
            rows = self._input_rows()
            while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
                for row, pictures in zip(some, threads.map(self._pictures, some), strict=True):
                    found[row.id] = self._choose(row.id, found.get(row.id), pictures)
        return dict.fromkeys(self._shown, Pictures(problem=_NOT_FOUND)) | found

    def _choose(self, row_id: str, earlier: Pictures | None, later: Pictures) -> Pictures:
        """An edited input can repeat an id. Only a digest tells which row was answered."""
        if earlier is None or earlier == later:
            return later
        if self._shown[row_id].columns[IMAGE_DIGEST_COLUMN]:
            return earlier if earlier.urls else later
        return Pictures(problem=_CHANGED)

    def _input_rows(self) -> Iterator[_InputRow]:
        unseen = set(self._shown)
        inputs = self._record.get("inputs") or []
        for row in itertools.chain.from_iterable(map(self._rows_of_input, inputs)):
            unseen.discard(row.id)
            yield row
        # An image file's id is its path, so it is found even if only an earlier run listed it.
        for row_id in filter(_is_location, unseen):
            may_be_file = not inputs or self._shown[row_id].columns[IMAGE_DIGEST_COLUMN]
            if may_be_file and (source := load_source(row_id)):
                yield _InputRow(row_id, [source if inputs else row_id])

    def _rows_of_input(self, given: str) -> Iterator[_InputRow]:
        """After a fault, reads the input's files one by one, so that a bad one fails alone."""
        try:
            yield from self._read(given)
        except _INPUT_FAULTS as error:
            logger.warning("Some pictures may be missing. %s", error)
            for file in self._files(given):
                try:
                    yield from self._read(file)
                except _INPUT_FAULTS as own:
                    logger.debug("Cannot read %s: %s", file, own)

    def _files(self, given: str) -> list[str]:
        try:
            listing = Listing(self._options(given), [self._output])
        except _INPUT_FAULTS:
            return []
        files = [root.at(path).url for root, path in listing.paths(listing.kind)]
        return files if len(files) > 1 else []

    def _options(self, given: str) -> InputOptions:
        record = self._record
        return InputOptions(
            inputs=[given],
            prompt=None if record["prompt"] is None and record["detects_data_sets"] else "",
            prompt_column=record.get("prompt_column") if record["detects_data_sets"] else None,
            image_columns=record.get("image_columns") or (),
            image_root=record["image_root"],
            id_columns=record.get("id_columns") or (),
            number_rows=bool(record.get("number_rows")),
            encoding=record.get("encoding"),
            detects_data_sets=record["detects_data_sets"],
            detects_videos=record["detects_videos"],
            has_pages=record["has_pages"],
            prefers_documents=bool(record.get("prefers_documents")),
            parse_openai_request=self._parse_request,
        )

    def _read(self, given: str) -> Iterator[_InputRow]:
        options = self._options(given)
        source = Source(options, Listing(options, [self._output]), ())
        roots = self._record.get("id_roots", {}).items()
        source.reader.id_roots = {str(Location.parse(url)): start for url, start in roots}
        for unit in source.units():
            yield from self._rows_of_unit(source.reader, unit)

    def _rows_of_unit(self, reader: Reader, unit: Unit) -> Iterator[_InputRow]:
        for table in reader.tables(unit):
            table = table.filter(pc.is_in(table["id"], pa.array([*self._shown], pa.string())))
            kept = table.select(reader.roles.schema.names).to_pylist()
            for row, columns in zip(reader.rows(unit, table), kept, strict=True):
                images = row.images
                with contextlib.suppress(RequestError):  # a conversation may have its own
                    images = image_sources(reader.request(unit, row).chat)
                yield _InputRow(row.id, images, columns, unit.file if reader.has_contents else None)

    def _pictures(self, row: _InputRow) -> Pictures:
        shown = self._shown[row.id]
        if not row.images and shown.columns["error"] is None:  # a conversation of text alone
            return Pictures()
        sources = [source for source in map(load_source, row.images) if source is not None]
        if not sources:
            return Pictures(problem=_UNREADABLE)
        if digest := shown.columns[IMAGE_DIGEST_COLUMN]:
            if len(sources) < len(row.images):
                return Pictures(problem=_UNREADABLE)
            if images_digest(sources, _LIMITS.max_bytes) != digest:
                return Pictures(problem=_CHANGED)
        elif self._may_have_changed(row, shown):
            return Pictures(problem=_CHANGED)
        urls = [url for url in map(self._thumbnail, sources) if url]
        return Pictures(urls, _UNREADABLE if len(urls) < len(row.images) else None)

    def _may_have_changed(self, row: _InputRow, shown: ShownRow) -> bool:
        """Judges a row that has no digest by its columns, and by its files' sizes and times."""
        names = (row.columns.keys() & shown.columns.keys()).difference(self._answer_columns)
        # Compared as text, since NaN differs from itself.
        if any(repr(row.columns[name]) != repr(shown.columns[name]) for name in names):
            return True
        files = [row.container] if row.container else []
        paths = (image for image in row.images if isinstance(image, str) and _is_location(image))
        sizes = self._record.get("numbered_files") or {}
        try:
            for file in (*files, *map(Location.parse, paths)):
                info = file.info()
                is_newer = (info.mtime_ns or 0) / 1e9 > shown.written
                if is_newer or sizes.get(str(file), info.size) != info.size:
                    return True
        except _INPUT_FAULTS:
            return True
        return False

    def _thumbnail(self, source: object) -> str | None:
        try:
            opened = (first_frame if is_video(source, reads_file=True) else open_image)(
                source, _LIMITS
            )
            return preview_url(opened, self._budget, _MAX_SIDE)
        except RequestError:
            return None


def _is_location(text: str) -> bool:
    return text.startswith(("/", "~/")) or scheme_of(text) in ("file", *BUCKET_SCHEMES)
