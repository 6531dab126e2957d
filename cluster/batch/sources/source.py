"""A job's input: chooses the format of the listed files, and divides them into units."""

import contextlib
import logging
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from foveate.cluster.batch.sources.base import (
    ColumnHints,
    DamagedFile,
    Format,
    MapUnits,
    Unit,
    file_of,
)
from foveate.cluster.batch.sources.columnar import Arrow, Columnar, Parquet, holds_bytes
from foveate.cluster.batch.sources.delimited import Delimited
from foveate.cluster.batch.sources.image_files import METADATA_IMAGE_COLUMN, ImageFiles, image_units
from foveate.cluster.batch.sources.json_rows import JsonRows
from foveate.cluster.batch.sources.listing import IMAGE_FILES, Listing
from foveate.cluster.batch.sources.options import InputOptions
from foveate.cluster.batch.sources.reader import Reader
from foveate.cluster.batch.sources.roles import USUAL_IMAGE_NAMES
from foveate.cluster.batch.sources.shards import Shards
from foveate.cluster.data.columns import find_column
from foveate.cluster.data.conversations import CONVERSATION_COLUMNS
from foveate.cluster.data.pages import is_pdf_name
from foveate.cluster.data.template import Template

logger = logging.getLogger(__name__)

_FORMATS: dict[str, Any] = {
    "shards": Shards,
    "parquet": Parquet,
    "arrow": Arrow,
    "json_lines": JsonRows,
    "delimited": Delimited,
    "json": JsonRows,
}
_METADATA = re.compile(r"metadata\.(jsonl|csv|parquet)")
_NUMBERED_SHARD = re.compile(r"(.*[-_.])?0\d{2,}\.(tar|tar\.gz|tgz)")


class Source:
    """Making one checks the columns. `taken` are the names that the answers' columns have."""

    def __init__(
        self,
        options: InputOptions,
        listing: Listing,
        taken: Collection[str],
        map_units: MapUnits[Any] = map,
    ) -> None:
        self._options = options
        self._listing = listing
        self._map_units = map_units
        self._hints = ColumnHints(
            image_names=options.image_columns or (*USUAL_IMAGE_NAMES, *CONVERSATION_COLUMNS),
            id_names=options.id_columns or ["id"],
            encoding=options.encoding,
        )
        self._tables: list[Unit] = []
        chosen = self._of_images() if listing.kind == IMAGE_FILES else self._of_tables()
        if options.encoding and not (self._tables and self._is_text):
            raise ValueError("--encoding is for CSV and JSON manifests: leave it out.")
        first = self._tables[0].file if self._tables else None
        wants_pages = options.pages is not None or options.dpi is not None
        if options.has_pages is None:
            options = replace(options, has_pages=wants_pages or self._has_documents(chosen))
        elif wants_pages and not options.has_pages:
            raise ValueError(
                "This job began without pages: leave out --pages and --dpi, or start another."
            )
        self.reader = Reader(chosen, options, taken, first)
        self.skipped_files = listing.skipped - len(self._tables) * (listing.kind == IMAGE_FILES)

    def units(self) -> Iterator[Unit]:
        if self._listing.kind == IMAGE_FILES:
            return image_units(self._listing.paths(IMAGE_FILES), self._tables)
        return iter(self._tables)

    def _has_documents(self, chosen: Format) -> bool:
        if self._listing.kind == IMAGE_FILES:
            return self._listing.documents > 0
        found = (find_column(chosen.schema.names, name) for name in self._hints.image_names)
        column = next(filter(None, found), None)
        is_chat = any(find_column(chosen.schema.names, name) for name in CONVERSATION_COLUMNS)
        if (
            column is None
            or (is_chat and self._options.prompt is None)
            or chosen.has_contents([column])
        ):
            return False
        return bool(next(self._map_units(partial(_names_a_pdf, chosen, column), self._tables[:1])))

    def _units_of(self, kind: str) -> list[Unit]:
        return [Unit(root, root.at(path)) for root, path in self._listing.paths(kind)]

    def _open(self, kind: str, units: list[Unit], hints: ColumnHints) -> Format:
        self._is_text = _FORMATS[kind] in (JsonRows, Delimited)
        opened: Format = _FORMATS[kind](units, hints, self._map_units)
        return opened

    def _of_tables(self) -> Format:
        self._tables = self._units_of(self._listing.kind)
        chosen = self._open(self._listing.kind, self._tables, self._hints)
        if isinstance(chosen, Columnar) and self._options.detects_data_sets:
            chosen.add_partition_columns(self._tables)
        return chosen

    def _of_images(self) -> Format:
        if not self._options.detects_data_sets:
            return ImageFiles()
        self._check_no_data_set()
        found = {
            kind: [u for u in self._units_of(kind) if _METADATA.fullmatch(file_of(u).name)]
            for kind in ("json_lines", "delimited", "parquet")
        }
        chosen = ImageFiles()
        for kind, units in found.items():
            try:
                if units and self._tables:
                    raise ValueError("The metadata files have several formats: use one.")
                if units:
                    chosen = self._with_metadata(kind, units)
                    self._tables = units
            except ValueError as error:
                if self._needs_columns():
                    raise
                logger.warning("%s is skipped. %s", units[0].file, error)
        return chosen

    def _with_metadata(self, kind: str, units: list[Unit]) -> ImageFiles:
        given = self._options.image_columns
        metadata = self._open(kind, units, replace(self._hints, image_names=given or ["file_name"]))
        names = metadata.schema.names
        columns = [find_column(names, name) or name for name in given]
        if not (columns := columns or [*filter(METADATA_IMAGE_COLUMN.fullmatch, names)]):
            raise ValueError(f"{units[0].file} has no column file_name: set --image-column.")
        images = ImageFiles(metadata, columns)
        if set(columns) <= set(names) and not next(self._map_units(images.names_a_file, units[:1])):
            raise ValueError(
                f"The first files that {units[0].file} names are not beside it: pass it as the "
                "input, with --image-root."
            )
        return images

    def _needs_columns(self) -> bool:
        options = self._options
        has_fields = options.prompt is None or Template.parse(options.prompt, str).columns
        return bool(has_fields or options.image_columns or options.id_columns or options.encoding)

    def _check_no_data_set(self) -> None:
        """A data set's folder often has a picture too, for its README."""
        for kind in ("shards", "parquet", "arrow"):
            for unit in self._units_of(kind)[:1]:
                assert unit.file is not None
                if kind == "shards":
                    has_images = bool(_NUMBERED_SHARD.fullmatch(unit.file.name))
                else:
                    has_images = self._has_bytes(kind, unit)
                if has_images:
                    ending = unit.file.name.rpartition(".")[2]
                    image = next(self._listing.paths(IMAGE_FILES))[1].rpartition(".")[2]
                    raise ValueError(
                        f"{unit.root} is ambiguous: it has image files, and also images inside "
                        f"{unit.file}. Choose with a glob: '{unit.root}/**/*.{ending}' or "
                        f"'{unit.root}/**/*.{image}'."
                    )

    def _has_bytes(self, kind: str, unit: Unit) -> bool:
        try:
            return any(map(holds_bytes, self._open(kind, [unit], self._hints).schema.types))
        except ValueError:  # damaged, and so no alternative to the image files
            return False


def _names_a_pdf(chosen: Format, column: str, unit: Unit) -> bool:
    """Looks at a manifest's first rows. The scan reports any fault in them."""
    with contextlib.suppress(ValueError, DamagedFile, KeyError):
        for table in chosen.tables(unit, [column]):
            return any(isinstance(c, str) and is_pdf_name(c) for c in table[column].to_pylist())
    return False
