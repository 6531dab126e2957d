"""Image files, with the columns of a Hugging Face `metadata` file if their folder has one."""

import itertools
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from foveate.cluster.batch.sources.base import (
    IMAGES,
    PATH_ID,
    PLACE,
    ROWS_PER_CHUNK,
    Format,
    Unit,
    file_of,
)
from foveate.cluster.batch.sources.references import listed, resolved
from foveate.cluster.data.pages import is_document_name
from foveate.cluster.storage import BUCKET_SCHEMES, Location
from foveate.processors.media.sources import scheme_of

METADATA_IMAGE_COLUMN = re.compile(r"(.+_)?file_names?", re.IGNORECASE)
_DOCUMENTS_PER_UNIT = 64  # each is opened to count its pages


def image_units(
    images: Iterable[tuple[Location, str]], metadata: Sequence[Unit] = ()
) -> Iterator[Unit]:
    """Groups sorted paths, each with its input's root, by the nearest metadata file above them."""
    by_folder = {file_of(unit).parent.path: unit for unit in metadata}
    described: dict[Unit, list[bytes]] = {unit: [] for unit in metadata}

    def owner(image: tuple[Location, str]) -> Unit | Location:
        root, folder = image
        while by_folder and (folder := folder.rpartition("/")[0]):
            if folder in by_folder:
                return by_folder[folder]
        return root

    for key, group in itertools.groupby(images, owner):
        for run in _runs(path for _, path in group):
            packed = zlib.compress(os.fsencode("\0".join(run)), 1)
            if isinstance(key, Unit):
                described[key].append(packed)
            else:
                yield Unit(key, None, [packed])
    for unit, runs in described.items():
        yield Unit(unit.root, unit.file, runs)


def _runs(paths: Iterator[str]) -> Iterator[list[str]]:
    run: list[str] = []
    documents = 0
    for path in paths:
        run.append(path)
        documents += is_document_name(path)
        if len(run) == ROWS_PER_CHUNK or documents == _DOCUMENTS_PER_UNIT:
            yield run
            run = []
            documents = 0
    yield from [run] if run else []


class ImageFiles(Format):
    """An image that its metadata file does not name is a row too, with nulls in the columns."""

    def __init__(self, metadata: Format | None = None, image_columns: Sequence[str] = ()) -> None:
        self._metadata = metadata
        self.schema = metadata.schema if metadata else pa.schema([])
        self.image_columns = image_columns
        if metadata:
            self.place_name = metadata.place_name
            self.list_columns = metadata.list_columns

    def tables(self, unit: Unit, names: Sequence[str]) -> Iterator[pa.Table]:
        named: set[str] = set()
        seen: set[str] = set()  # ids, since an image may have several captions
        for table in self._metadata.tables(unit, names) if self._metadata and unit.file else ():
            folder = file_of(unit).parent
            own = [name for name in self.image_columns if name in table.column_names]
            rows = [
                [_located(resolved(path, folder)) for cell in row.values() for path in listed(cell)]
                for row in table.select(own).to_pylist()
            ]
            rows = rows or [[]] * len(table)
            named.update(str(file) for files in rows for file in files)
            ids = []
            for files, place in zip(rows, table[PLACE].to_pylist(), strict=True):
                own_id = "|".join(map(str, files))
                ids.append(f"{own_id}#{place}" if own_id and own_id in seen else own_id)
                seen.add(own_id)
            yield _with_images(table, rows, ids)
        for run in unit.image_paths:
            found = map(unit.root.at, os.fsdecode(zlib.decompress(run)).split("\0"))
            rows = [[file] for file in found if not named or str(file) not in named]
            nulls = {name: pa.nulls(len(rows)) for name in names}
            table = pa.table(nulls | {PLACE: pa.nulls(len(rows), pa.int64())})
            yield _with_images(table, rows, [str(file) for (file,) in rows])

    def names_a_file(self, unit: Unit) -> bool:
        """Whether one of the metadata file's first rows has an image that exists."""
        tables = filter(len, self.tables(unit, self.image_columns))
        rows = (
            row
            for table in itertools.islice(tables, 1)
            for row in self.images(unit, table[:16], ())
        )
        files = (_located(url) for row in rows for url in row)
        return any(isinstance(file, str) or file.info().is_file for file in files)

    def images(
        self, unit: Unit, table: pa.Table, columns: Sequence[str]
    ) -> Iterator[list[Any] | str]:
        return (os.fsdecode(cell).split("\0") if cell else [] for cell in table[IMAGES].to_pylist())


def _located(reference: str) -> Location | str:
    is_file = scheme_of(reference) in (None, *BUCKET_SCHEMES)
    return Location.parse(reference) if is_file else reference


def _with_images(
    table: pa.Table, rows: Sequence[Sequence[Location | str]], ids: list[str]
) -> pa.Table:
    urls = [os.fsencode("\0".join(getattr(file, "url", file) for file in row)) for row in rows]
    table = table.append_column(IMAGES, pa.array(urls, pa.binary()))
    return table.append_column(PATH_ID, pa.array(ids, pa.string()))
