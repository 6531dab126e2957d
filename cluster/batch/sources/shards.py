"""WebDataset shards: tar files in which neighbours that share a name up to a dot are one row."""

import contextlib
import itertools
import json
import posixpath
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from foveate.cluster.batch.sources.base import (
    IMAGES,
    MAX_CELL_LENGTH,
    PATH_ID,
    PLACE,
    ColumnHints,
    DamagedFile,
    Format,
    MapUnits,
    Unit,
    as_damage,
    file_of,
    tables_of,
)
from foveate.cluster.storage import Location
from foveate.processors.media.images import IMAGE_EXTENSIONS
from foveate.processors.media.sources import EncodedImage, printable
from foveate.processors.media.video_formats import VIDEO_EXTENSIONS, is_video_name

_ALL_IMAGES = "image"  # whatever their extensions
_TEXT_EXTENSIONS = ("txt", "text", "cls", "json", "caption", "url", "id")
_SAMPLES_FOR_COLUMNS = 1000
_FAULTS = (OSError, EOFError, tarfile.TarError, zlib.error)


class _Member(NamedTuple):
    extension: str
    name: str
    offset: int
    size: int


class _Sample(NamedTuple):
    texts: dict[str, str]  # with the key
    images: list[_Member]


class Shards(Format):
    place_name = "sample"

    def __init__(self, units: Sequence[Unit], hints: ColumnHints, map_units: MapUnits[Any]) -> None:
        fault = None
        for unit in units:
            (found,) = map_units(_first_columns, [unit])
            if isinstance(found, pa.Schema):
                self.schema = found
                return
            fault = fault or found
        raise ValueError(fault)

    def tables(self, unit: Unit, names: Sequence[str]) -> Iterator[pa.Table]:
        def rows() -> Iterator[tuple[list[Any], int]]:
            for place, (texts, images) in enumerate(_samples(file_of(unit))):
                own = [place, json.dumps(images), f"{unit.file}#{texts['key']}"]
                yield [*map(texts.get, names), *own], sum(map(len, texts.values()))

        added = [(PLACE, pa.int64()), (IMAGES, pa.string()), (PATH_ID, pa.string())]
        return tables_of(rows(), pa.schema([*map(self.schema.field, names), *added]))

    def has_contents(self, image_columns: Sequence[str]) -> bool:
        return True

    def images(
        self, unit: Unit, table: pa.Table, columns: Sequence[str]
    ) -> Iterator[list[Any] | str]:
        file = file_of(unit)
        archive = None
        with contextlib.ExitStack() as stack:
            for cell in table[IMAGES].to_pylist():
                contents = {}
                try:
                    with as_damage(file, _FAULTS):
                        archive = archive or stack.enter_context(_open(file))
                        # In the file's order, since a compressed shard is slow to seek back in.
                        for member in _chosen([*map(_Member._make, json.loads(cell))], columns):
                            name = f"{member.name} in {file}"
                            contents[member.extension] = EncodedImage(_read(archive, member), name)
                except DamagedFile as error:
                    yield str(error)
                    continue
                wanted = contents if _ALL_IMAGES in columns else columns
                yield [contents[extension] for extension in wanted if extension in contents]


def _chosen(members: list[_Member], columns: Sequence[str]) -> list[_Member]:
    """Unless its extension is named, a video is used only in a sample that has no image."""
    if _ALL_IMAGES not in columns:
        return [member for member in members if member.extension in columns]
    return [member for member in members if not is_video_name(member.name)] or members


def _first_columns(unit: Unit) -> pa.Schema | str:
    samples: list[_Sample] = []
    fault = f"{unit.file} is empty: give shards with images."
    try:
        samples.extend(itertools.islice(_samples(file_of(unit)), _SAMPLES_FOR_COLUMNS))
    except DamagedFile as error:
        fault = str(error)
    images = [_ALL_IMAGES, *(member.extension for one in samples for member in one.images)]
    texts = [name for sample in samples for name in sample.texts]
    types = dict.fromkeys(images, pa.binary()) | dict.fromkeys(texts, pa.string())
    return pa.schema(types.items()) if samples else fault


def _samples(file: Location) -> Iterator[_Sample]:
    with as_damage(file, _FAULTS), _open(file) as archive:
        for key, members in itertools.groupby(_members(archive), lambda m: _split(m.name)[0]):
            sample = _Sample({"key": key}, [])
            for member in members:
                ending = member.extension.rpartition(".")[2]
                if f".{ending}" in IMAGE_EXTENSIONS or f".{ending}" in VIDEO_EXTENSIONS:
                    sample.images.append(member)
                elif ending in _TEXT_EXTENSIONS:
                    if member.size > MAX_CELL_LENGTH:
                        raise ValueError(
                            f"{member.name} in {file} has over {MAX_CELL_LENGTH:,} bytes, which "
                            "is too much for a text column: remove it from the shard."
                        )
                    text = _read(archive, member).decode(errors="replace")
                    sample.texts[member.extension] = text.strip()
            yield sample


def _members(archive: Any) -> Iterator[_Member]:
    """A link has the contents of the earlier member that it names."""
    extents: dict[str, tuple[int, int]] = {}
    while entry := archive.next():
        archive.members.clear()  # or it would keep them all
        extent = (entry.offset_data, entry.size)
        if entry.islnk() or entry.issym():
            folder = posixpath.dirname(entry.name) if entry.issym() else ""
            extent = extents.get(posixpath.normpath(posixpath.join(folder, entry.linkname)), extent)
        extents[posixpath.normpath(entry.name)] = extent
        if not entry.isdir() and not entry.name.rpartition("/")[2].startswith("."):
            name = printable(entry.name)
            yield _Member(_split(name)[1], name, *extent)
    # tarfile takes a damaged header, or a cut between two members, for the end.
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError(f"it is damaged or cut off at byte {archive.offset:,}")


def _read(archive: Any, member: _Member) -> bytes:
    archive.fileobj.seek(member.offset)
    return bytes(archive.fileobj.read(member.size))


def _split(name: str) -> tuple[str, str]:
    folder, slash, own = name.removeprefix("./").rpartition("/")
    stem, _, extension = own.partition(".")
    return folder + slash + stem, extension.lower()


@contextlib.contextmanager
def _open(file: Location) -> Iterator[tarfile.TarFile]:
    with file.open() as stream:
        stream.read(1)  # tarfile would take a failed download for an unknown compression
        stream.seek(0)
        with tarfile.open(fileobj=stream) as archive:
            yield archive
