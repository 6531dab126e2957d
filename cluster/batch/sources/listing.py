"""The files that a job's inputs name: files, folders and globs, local or in buckets."""

import logging
import os
import re
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from pyarrow.fs import FileType

from foveate.cluster.batch.sources.options import InputOptions
from foveate.cluster.data.pages import is_document_name
from foveate.cluster.storage import Location
from foveate.processors.media.images import IMAGE_EXTENSIONS
from foveate.processors.media.video_formats import VIDEO_EXTENSIONS

logger = logging.getLogger(__name__)

IMAGE_FILES = "images"
_PDF_FILES = "pdfs"
_VIDEO_FILES = "videos"
_WITH_IMAGES = (_PDF_FILES, _VIDEO_FILES)  # these are listed with the image files
# A job takes the first kind that it finds. Shards often come with Parquet files of metadata.
_ENDINGS = {
    IMAGE_FILES: tuple(sorted(IMAGE_EXTENSIONS)),
    "shards": (".tar", ".tar.gz", ".tgz"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow",),
    "json_lines": (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz"),
    "delimited": (".csv", ".tsv", ".csv.gz", ".tsv.gz"),
    _PDF_FILES: (".pdf",),
    _VIDEO_FILES: tuple(sorted(VIDEO_EXTENSIONS)),
    "json": (".json", ".json.gz"),
}
_IF_NAMED = {".json": "json_lines", ".txt": "delimited"}
# Hidden files, other tools' work in progress, and the results that `datasets` caches.
_NOT_A_TABLE = re.compile(r"/[._]|/cache-\w+\.arrow$")
_WILDCARD = re.compile(r"[*?]|\[.+\]")
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{},]*(?:,[^{},]*)+))\}")
_LISTINGS_AT_ONCE = 16


class Listing:
    """Keeps the paths in a temporary SQLite file, which sorts them without holding them."""

    def __init__(self, options: InputOptions, outputs: Sequence[Location]) -> None:
        inputs = options.inputs
        self._outputs = [_real(output) for output in outputs]
        self._endings = dict(_ENDINGS)
        if not options.detects_data_sets:
            del self._endings["arrow"]
        if options.has_pages is False:
            del self._endings[_PDF_FILES]
        if options.prefers_documents or not options.detects_videos:
            del self._endings[_VIDEO_FILES]
        self.documents = 0  # PDF and TIFF files
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("CREATE TABLE files (kind, root, path)")
        self.counts: Counter[str | None] = Counter()
        self.roots: list[Location] = []  # each input's folder, or the part before its wildcard
        self.depths: list[int] = []  # how far each input goes on after its root
        for text in inputs:
            for given in _expand_braces(Location.parse(text)):
                root, pattern = _split(given)
                if root not in self.roots:
                    self.roots.append(root)
                number = self.roots.index(root)
                found = self._classified(given, root, pattern)
                rows = ((kind, number, os.fsencode(path)) for kind, path in found if kind)
                self._execute(
                    self._database.executemany, "INSERT INTO files VALUES (?, ?, ?)", rows
                )
            self.depths.append(len(pattern))
        order = [_PDF_FILES] * options.prefers_documents + [*_ENDINGS]
        kind = next((kind for kind in order if self.counts[kind]), None)
        if kind is None:
            raise ValueError(
                f"{', '.join(inputs[:3])} holds no images: none of its {self.counts.total()} files "
                f"ends in {' '.join(_ENDINGS[IMAGE_FILES])}, or is PDF, video, Parquet, Arrow, "
                "tar, CSV or JSON that is not hidden. A spreadsheet can be saved as CSV."
            )
        self.kind = IMAGE_FILES if kind in _WITH_IMAGES else kind
        self.videos = self.counts[_VIDEO_FILES] if self.kind == IMAGE_FILES else 0  # that are rows
        self.counts[IMAGE_FILES] += sum(self.counts.pop(other, 0) for other in _WITH_IMAGES)
        self.skipped = self.counts.total() - self.counts[self.kind]

    def paths(self, kind: str) -> Iterator[tuple[Location, str]]:
        """Each file's root and path: sorted, and each once even where inputs overlap."""
        query = "SELECT min(root), path FROM files WHERE kind = ? GROUP BY path ORDER BY path"
        rows = self._execute(self._database.execute, query, [kind]) if self.counts[kind] else ()
        return ((self.roots[root], os.fsdecode(path)) for root, path in rows)

    def _execute(self, method: Callable[..., sqlite3.Cursor], *arguments: object) -> sqlite3.Cursor:
        try:
            return method(*arguments)
        except sqlite3.OperationalError as error:
            raise OSError(
                f"Cannot keep the list of files in {tempfile.gettempdir()} ({error}): free some "
                "space, or point TMPDIR at a larger disk. Then run the same command again."
            ) from None

    def _classified(
        self, given: Location, root: Location, pattern: list[str]
    ) -> Iterator[tuple[str | None, str]]:
        is_named = pattern == [given.name] and _type_of(given) == FileType.File
        # A pattern that spells out a leading dot or underscore asks for such names.
        hides = not any(part.startswith((".", "_")) for part in pattern)
        start = len(root.path.rstrip("/"))
        for path in [(root / given.name).path] if is_named else self._walk(given, root, pattern):
            name = path.rpartition("/")[2].lower()
            kind = next((kind for kind, ends in self._endings.items() if name.endswith(ends)), None)
            # macOS puts a file's attributes in ._NAME.
            if is_named:
                kind = _IF_NAMED.get(Path(name).suffix, kind)
            elif name.startswith("._") or (
                hides
                and kind not in (IMAGE_FILES, *_WITH_IMAGES)
                and _NOT_A_TABLE.search(path, start)
            ):
                kind = None
            self.counts[kind] += 1
            self.documents += kind is not None and is_document_name(name)
            yield IMAGE_FILES if kind in _WITH_IMAGES else kind, path

    def _walk(self, given: Location, root: Location, pattern: list[str]) -> Iterator[str]:
        start = len(root.path.rstrip("/")) + 1
        own = (f"{output.path}/" for output in self._outputs if output.scheme == root.scheme)
        outputs = tuple(output for output in own if not f"{root.path}/".startswith(output))
        is_empty = True

        def enters(folder: str) -> bool:
            is_output = f"{folder}/".startswith(outputs)
            return not is_output and _matches(folder[start:].split("/"), pattern, is_folder=True)

        if _type_of(root) == FileType.Directory:
            for path in (_walk_bucket if root.scheme else _walk_disk)(root, enters):
                is_wanted = not pattern or _matches(path[start:].split("/"), pattern, False)
                if is_wanted and f"{path}/" not in outputs:
                    is_empty = False
                    yield path
        if pattern and is_empty:
            raise ValueError(f"No file matches {given}: check the pattern. ** stands for folders.")


def _expand_braces(given: Location) -> Iterator[Location]:
    """Expands `{000..009}` and `{a,b}`, as WebDataset does, unless a file has that very name."""
    if not (match := _BRACES.search(given.path)) or _type_of(given) != FileType.NotFound:
        yield given
        return
    first, last, words = match.groups()
    if words:
        options = words.split(",")
    else:
        width = len(first) if first.startswith("0") else 0
        options = [f"{number:0{width}}" for number in range(int(first), int(last) + 1)]
    if not options:
        raise ValueError(f"The range in {given} is empty: put its lower end first.")
    for option in options:
        path = given.path[: match.start()] + option + given.path[match.end() :]
        yield from _expand_braces(given.at(path))


def _split(given: Location) -> tuple[Location, list[str]]:
    """An input's root, and the parts of its path below that."""
    kind = _type_of(given)
    if kind == FileType.File:
        return _real(given.parent), [given.name]
    if kind == FileType.Directory:
        return _real(given), []
    parts = given.path.split("/")
    first = next((n for n, part in enumerate(parts) if _WILDCARD.search(part)), None)
    if first is None:
        raise ValueError(f"{given} does not exist: give a folder, a glob or a manifest.")
    return _real(given.at("/".join(parts[:first]) or "/")), parts[first:]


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
    waiting = [root.path]
    seen = set()
    while waiting:
        folder = waiting.pop()
        inner = []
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
            folders = waiting[-_LISTINGS_AT_ONCE:]
            del waiting[-_LISTINGS_AT_ONCE:]
            for folder, entries in zip(
                folders, threads.map(Location.children, folders), strict=True
            ):
                for entry in entries:
                    if entry.type == FileType.File:
                        yield entry.path
                    elif entry.path.rstrip("/") == folder.path:
                        logger.warning(
                            "The keys that start with %s// are left out, since pyarrow cannot "
                            "open a key with //: copy them to other names.",
                            folder,
                        )
                    elif enters(entry.path):
                        waiting.append(root.at(entry.path))
