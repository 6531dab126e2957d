"""WebDataset shards: tar files in which neighbours that share a name up to a dot are one row."""

import contextlib
import itertools
import json
import tarfile
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from foveate.cluster.batch.formats.base import (
    HELD,
    MAX_CELL_LENGTH,
    PLACE,
    Container,
    DamagedFile,
    Format,
    Reading,
    sheets_of,
    unreadable,
    with_place,
)
from foveate.cluster.storage import Location
from foveate.processors.media.images import IMAGE_EXTENSIONS
from foveate.processors.media.sources import EncodedImage, printable

KEY = "key"
ALL_IMAGES = "image"  # whatever their extensions
_TEXT_EXTENSIONS = ("txt", "text", "cls", "json", "caption", "url", "id")
_SAMPLES_FOR_COLUMNS = 1000
_SHARDS_AT_ONCE = 8
_FAULTS = (OSError, EOFError, tarfile.TarError, zlib.error)

Sample = dict[str, Any]


class Shards(Format):
    unit = "sample"

    def __init__(self, files: Sequence[Location], reading: Reading) -> None:
        super().__init__(files, reading)
        samples: list[Sample] = []
        faults = []
        for file in files:
            try:
                samples.extend(itertools.islice(_samples(file), _SAMPLES_FOR_COLUMNS))
            except DamagedFile as error:
                faults.append(str(error))
            if samples:
                break
        else:
            raise ValueError(next(iter(faults), f"{files[0]} is empty: give shards with images."))
        texts = dict.fromkeys(name for one in samples for name in one if name not in (HELD, PLACE))
        images = [ALL_IMAGES, *(name for one in samples for name, *_ in json.loads(one[HELD]))]
        types = dict.fromkeys(images, pa.binary()) | dict.fromkeys(texts, pa.string())
        self.schema = pa.schema(types.items())
        self._ahead: deque[tuple[Location, Future[list[Sample | DamagedFile]]]] = deque()
        self._unread = iter(files)

    def tables(self, file: Location, names: Sequence[str]) -> Iterator[pa.Table]:
        schema = with_place(self.schema, names).append(pa.field(HELD, pa.string()))
        return sheets_of(self._read_ahead(file) if file.scheme else _samples(file), schema)

    def container(self, file: Location, image_columns: Sequence[str]) -> Container:
        return _Images(file, tuple(image_columns))

    def _read_ahead(self, file: Location) -> Iterator[Sample]:
        """A shard has no index, and one connection to a bucket is slow."""
        threads = ThreadPoolExecutor(_SHARDS_AT_ONCE)
        for coming in itertools.islice(self._unread, _SHARDS_AT_ONCE - len(self._ahead)):
            self._ahead.append((coming, threads.submit(_listed, coming)))
        threads.shutdown(wait=False)
        expected, listing = self._ahead.popleft()
        for sample in listing.result() if expected == file else _listed(file):
            if isinstance(sample, DamagedFile):
                raise sample
            yield sample


@dataclass(frozen=True, slots=True)
class _Images:
    file: Location
    columns: tuple[str, ...]

    def images(self, places: Iterator[str]) -> Iterator[list[object] | str]:
        with contextlib.ExitStack() as stack:
            archive = None
            for place in places:
                try:
                    archive = archive or stack.enter_context(_opened(self.file))
                    yield self._read(archive, json.loads(place))
                except _FAULTS as error:
                    yield unreadable(self.file, error)

    def _read(self, archive: Any, members: list[list[Any]]) -> list[object]:
        contents = {}
        for extension, name, offset, size in members:  # in the file's order, for compressed ones
            if ALL_IMAGES in self.columns or extension in self.columns:
                archive.fileobj.seek(offset)
                content = archive.fileobj.read(size)
                contents[extension] = EncodedImage(content, f"{name} in {self.file}")
        wanted = contents if ALL_IMAGES in self.columns else self.columns
        return [contents[extension] for extension in wanted if extension in contents]


def _listed(file: Location) -> list[Sample | DamagedFile]:
    samples: list[Sample | DamagedFile] = []
    try:
        samples.extend(_samples(file))
    except DamagedFile as error:
        samples.append(error)
    return samples


def _samples(file: Location) -> Iterator[Sample]:
    try:
        with _opened(file) as archive:
            grouped = itertools.groupby(_members(archive), lambda member: _split(member.name)[0])
            for number, (key, members) in enumerate(grouped):
                sample, images = {KEY: printable(key), PLACE: number}, []
                for member in members:
                    extension = _split(member.name)[1]
                    ending = extension.rpartition(".")[2]
                    if f".{ending}" in IMAGE_EXTENSIONS:
                        name = printable(member.name)
                        images.append([extension, name, member.offset_data, member.size])
                    elif ending in _TEXT_EXTENSIONS and (text := archive.extractfile(member)):
                        if member.size > MAX_CELL_LENGTH:
                            raise ValueError(
                                f"{member.name} in {file} has over {MAX_CELL_LENGTH:,} bytes, "
                                "which is too much for a text column: remove it from the shard."
                            )
                        sample[extension] = text.read().decode(errors="replace").strip()
                yield sample | {HELD: json.dumps(images)}
    except _FAULTS as error:
        raise DamagedFile(unreadable(file, error)) from None


def _members(archive: Any) -> Iterator[tarfile.TarInfo]:
    while member := archive.next():
        archive.members.clear()  # or it would keep them all
        if not member.isdir() and not member.name.rpartition("/")[2].startswith("."):
            yield member
    # tarfile takes a damaged header, or a cut between two members, for the end.
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError(f"it is damaged or cut off at byte {archive.offset:,}")


def _split(name: str) -> tuple[str, str]:
    folder, slash, own = name.removeprefix("./").rpartition("/")
    stem, _, extension = own.partition(".")
    return folder + slash + stem, printable(extension.lower())


@contextlib.contextmanager
def _opened(file: Location) -> Iterator[tarfile.TarFile]:
    with file.open() as stream, tarfile.open(fileobj=stream) as archive:
        yield archive
