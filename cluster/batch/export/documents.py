"""Writes one Markdown file for each document in a job's output folder, in tasks."""

import itertools
import json
import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from foveate.cluster.batch.export.markdown import PageAnswer, to_markdown
from foveate.cluster.batch.output.folder import OutputFolder, explaining_write, read_part
from foveate.cluster.batch.planning.anti_join import partition
from foveate.cluster.batch.tasks import TableRef, Tasks, load, shuffled
from foveate.cluster.storage import Location
from foveate.processors.media.images import IMAGE_EXTENSIONS

PAGES_FOLDER = "_pages"

_COLUMNS = ("document", "page", "generated_text", "finish_reason", "error")
_WRITTEN = "_markdown.json"  # the names of the files that the last run wrote
_PARTS_PER_TASK = 64
_MAX_NAME_BYTES = 240


def pages_folder(output: Location) -> Location:
    """The job's own folder, inside the folder of Markdown files."""
    if output.info().is_file:
        raise ValueError(
            f"{output} is a file: give a folder for the Markdown as the last argument."
        )
    names = {entry.base_name for entry in output.children()}
    if PAGES_FOLDER not in names and any(not name.startswith(".") for name in names):
        raise ValueError(f"{output} holds other files: choose a new or empty folder.")
    return output / PAGES_FOLDER


def write_documents(tasks: Tasks, pages: Location, output: Location) -> int:
    """Returns the number of files. Each is at its document's path below the job's input."""
    folder = OutputFolder(pages)
    roots = [*folder.record()["id_roots"].values()]
    root = posixpath.commonprefix([f"{root.rstrip('/')}/" for root in roots]).rpartition("/")[0]
    count = math.ceil(len(folder.parts) / _PARTS_PER_TASK)
    is_local = not output.scheme
    reads = ((pages, folder.parts[n::count], root, count) for n in range(count))
    results = list(tasks.map_tables(_read_pages, reads, is_local))
    writes = ((shuffled(results, n), output) for n in range(count))
    names = {name for own in tasks.map(_write_files, writes, is_local) for name in own}
    written = pages / _WRITTEN
    earlier = json.loads(written.read(2**40)) if written.info().is_file else []
    for name in set(earlier) - names:
        (output / name).delete()
    written.write(json.dumps(sorted(names)).encode())
    return len(names)


def _read_pages(
    folder: Location, numbers: Sequence[int], root: str, partitions: int
) -> Iterator[tuple[None, pa.Table]]:
    """Documents whose names agree up to the first dot, and so may clash, go to one partition."""
    table = pa.concat_tables(read_part(folder, number, [*_COLUMNS, "pages"]) for number in numbers)
    paths = [_relative_path(document, root) for document in table["document"].to_pylist()]
    stems = pa.array(
        [re.sub(r"\.[^/]*$", "", path).rstrip("_").casefold() for path in paths], pa.string()
    )
    table = table.append_column("path", pa.array(paths, pa.string())).append_column("stem", stems)
    return ((None, part) for part in partition(table, stems, partitions))


def _write_files(tables: Sequence[TableRef], output: Location) -> list[str]:
    table = pa.concat_tables(map(load, tables)).sort_by(
        [("stem", "ascending"), ("document", "ascending")]
    )
    rows = (row for batch in table.to_batches(1024) for row in batch.to_pylist())
    names = []
    for _, alike in itertools.groupby(rows, lambda row: row["stem"]):
        documents = [list(own) for _, own in itertools.groupby(alike, lambda row: row["document"])]
        short = [_without_ending(own[0]["path"]) for own in documents]
        uses = Counter(name.casefold() for name in short)
        taken: set[str] = set()
        for own, name in zip(documents, short, strict=True):
            name = name if uses[name.casefold()] == 1 else own[0]["path"]
            while name.casefold() in taken:
                name += "_"
            taken.add(name.casefold())
            # An earlier run's error for the whole document is shown only if pages are missing.
            pages = [row for row in own if row["page"]]
            own = pages if pages and len(pages) == pages[0]["pages"] else own
            answers = [PageAnswer(*(row[column] for column in _COLUMNS[1:])) for row in own]
            names.append(f"{name}.md")
            _write(output / names[-1], to_markdown(answers))
    return names


def _without_ending(path: str) -> str:
    name, ending = posixpath.splitext(path)
    return name if ending.lower() in (".pdf", *IMAGE_EXTENSIONS) else path


def _write(file: Location, text: str) -> None:
    with explaining_write(file):
        if not file.scheme:
            Path(file.parent.path).mkdir(parents=True, exist_ok=True)
        file.write(text.encode())


def _relative_path(document: str, root: str) -> str:
    """An id from a manifest can be any text, and must not lead out of the output folder."""
    path = document.removeprefix(f"{root}/")
    if "://" in path:
        path = path.partition("://")[2].partition("?")[0]
    parts = [part for part in re.split(r"[/\\\0]", path) if part.strip(".")] or ["document"]
    if parts[0] == PAGES_FOLDER:
        parts[0] += "_"
    return "/".join(part.encode()[-_MAX_NAME_BYTES:].decode(errors="ignore") for part in parts)
