"""The files that a job's inputs name: files, folders and globs, local or in buckets."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from pyarrow.fs import FileType

from foveate.cluster.batch.scratch import scratch_database
from foveate.cluster.storage import Location
from foveate.processors.media.images import IMAGE_EXTENSIONS

IMAGES = "images"
# A job takes the first kind that it finds. Shards often come with Parquet files of metadata.
_ENDINGS = {
    IMAGES: tuple(sorted(IMAGE_EXTENSIONS)),
    "shards": (".tar", ".tar.gz", ".tgz"),
    "parquet": (".parquet", ".pq"),
    "json_lines": (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz"),
    "delimited": (".csv", ".tsv", ".csv.gz", ".tsv.gz"),
}
_IF_NAMED = {".json": "json_lines", ".txt": "delimited"}  # too common to count in a folder
_WILDCARD = re.compile(r"[*?]|\[.+\]")
_LISTINGS_AT_ONCE = 16


class Listing:
    def __init__(self, inputs: Sequence[str], output: Location) -> None:
        self._roots = [Location.parse(text) for text in inputs]
        self._output = output if output.scheme else output.at(os.path.realpath(output.path))
        self._database = scratch_database()
        self._database.execute("CREATE TABLE files (kind, root, path)")
        counts: Counter[str | None] = Counter()
        for number, root in enumerate(self._roots):
            found = self._classified(root, counts)
            rows = ((kind, number, os.fsencode(path)) for kind, path in found if kind)
            self._database.executemany("INSERT INTO files VALUES (?, ?, ?)", rows)
        kind = next((kind for kind in _ENDINGS if counts[kind]), None)
        if kind is None:
            raise ValueError(
                f"{', '.join(inputs[:3])} holds no images: none of its {counts.total()} files ends "
                f"in {' '.join(_ENDINGS[IMAGES])}, or is Parquet, tar, CSV or JSON Lines. A "
                "spreadsheet can be saved as CSV."
            )
        self.kind, self.skipped = kind, counts.total() - counts[kind]

    def files(self) -> Iterator[Location]:
        """Sorted, and each once even where inputs overlap."""
        query = "SELECT min(root), path FROM files WHERE kind = ? GROUP BY path ORDER BY path"
        for root, path in self._database.execute(query, [self.kind]):
            yield self._roots[root].at(os.fsdecode(path))

    def _classified(
        self, root: Location, counts: Counter[str | None]
    ) -> Iterator[tuple[str | None, str]]:
        for path, is_named in self._paths(root):
            name = path.rpartition("/")[2].lower()
            kind = next((kind for kind, ends in _ENDINGS.items() if name.endswith(ends)), None)
            if is_named:
                kind = kind or _IF_NAMED.get(Path(name).suffix)
            elif kind != IMAGES and name.startswith((".", "_")):
                kind = None  # another tool's notes
            counts[kind] += 1
            yield kind, path

    def _paths(self, root: Location) -> Iterator[tuple[str, bool]]:
        """Each with whether the user named that very file."""
        kind, pattern, typed = _type_of(root), [], root
        if kind == FileType.File:
            yield (_real(root.parent) / root.name).path, True
            return
        if kind != FileType.Directory:
            parts = root.path.split("/")
            first = next((n for n, part in enumerate(parts) if _WILDCARD.search(part)), None)
            if first is None:
                raise ValueError(f"{root} does not exist: give a folder, a glob or a manifest.")
            root, pattern = root.at("/".join(parts[:first]) or "/"), parts[first:]
        root, is_empty = _real(root), True
        start = len(root.path.rstrip("/")) + 1
        output = f"{self._output.path}/" if self._output.scheme == root.scheme else None
        if output and f"{root.path}/".startswith(output):  # the input lies inside it
            output = None

        def enters(folder: str) -> bool:
            is_output = output is not None and f"{folder}/".startswith(output)
            return not is_output and _matches(folder[start:].split("/"), pattern, is_folder=True)

        if _type_of(root) == FileType.Directory:
            for path in (_walk_bucket if root.scheme else _walk_disk)(root, enters):
                if not pattern or _matches(path[start:].split("/"), pattern, is_folder=False):
                    is_empty = False
                    yield path, False
        if pattern and is_empty:
            raise ValueError(f"No file matches {typed}: check the pattern. ** stands for folders.")


def _type_of(location: Location) -> FileType:
    if location.scheme:
        return location.info().type
    if os.path.isdir(location.path):  # noqa: PTH112  (pathlib raises for a name that is too long)
        return FileType.Directory
    return FileType.File if os.path.lexists(location.path) else FileType.NotFound


def _real(folder: Location) -> Location:
    return folder if folder.scheme else folder.at(os.path.realpath(folder.path))


def _matches(parts: list[str], pattern: list[str], is_folder: bool) -> bool:
    """A folder that matches brings all that is in it, and one that may yet do so is entered."""
    if not pattern or not parts:
        return not pattern or is_folder
    if pattern[0] == "**":
        return _matches(parts, pattern[1:], is_folder) or _matches(parts[1:], pattern, is_folder)
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:], is_folder)


def _walk_disk(root: Location, enters: Callable[[str], bool]) -> Iterator[str]:
    """Unlike os.walk, this never holds all of a folder's names."""
    waiting, seen = [root.path], set()
    while waiting:
        folder, inner = waiting.pop(), []
        if (real := os.path.realpath(folder)) in seen:  # links can form a loop
            continue
        seen.add(real)
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if not _is_folder(entry):
                        yield entry.path
                    elif enters(entry.path):
                        inner.append(entry.path)
        except OSError as error:
            message = f"Cannot list {root.at(folder)} ({error.strerror}): check its permissions."
            raise ValueError(message) from None
        waiting += sorted(inner, reverse=True)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _walk_bucket(root: Location, enters: Callable[[str], bool]) -> Iterator[str]:
    """A folder at a time, since pyarrow returns a listing only when it has all of it."""
    if root.scheme != "s3":  # there it shows only those folders that have a marker object
        paths = (entry.path for entry in root.children(recursive=True) if entry.is_file)
        yield from filter(enters, paths)
        return
    waiting = [root]
    with ThreadPoolExecutor(_LISTINGS_AT_ONCE) as threads:
        while waiting:
            folders, waiting = waiting[-_LISTINGS_AT_ONCE:], waiting[:-_LISTINGS_AT_ONCE]
            for entries in threads.map(Location.children, folders):
                for entry in entries:
                    if entry.type == FileType.File:
                        yield entry.path
                    elif enters(entry.path):
                        waiting.append(root.at(entry.path))
