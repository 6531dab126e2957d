"""Writes one Markdown file for each document in a job's output folder, in tasks."""

import itertools
import math
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from foveate.cluster.batch.anti_join import partition
from foveate.cluster.batch.markdown import PageAnswer, to_markdown
from foveate.cluster.batch.output import OutputFolder, explaining_write, read_part
from foveate.cluster.batch.tasks import TableRef, Tasks, load
from foveate.cluster.storage import Location

PAGES_FOLDER = "_pages"

_COLUMNS = ("document", "page", "generated_text", "finish_reason", "error")
_PARTS_PER_TASK = 64
_MAX_NAME_BYTES = 240


def pages_folder(output: Location) -> Location:
    """The job's own folder, inside the folder of Markdown files."""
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
    shuffled = list(tasks.map_tables(_read_pages, reads, is_local))
    writes = (([own[n][1] for own in shuffled], output) for n in range(count))
    return sum(tasks.map(_write_files, writes, is_local))


def _read_pages(
    folder: Location, numbers: Sequence[int], root: str, partitions: int
) -> Iterator[tuple[None, pa.Table]]:
    """Documents whose names differ only in their endings go to one partition."""
    table = pa.concat_tables(read_part(folder, number, _COLUMNS) for number in numbers)
    paths = [_relative_path(document, root) for document in table["document"].to_pylist()]
    stems = pa.array([posixpath.splitext(path)[0].casefold() for path in paths], pa.string())
    table = table.append_column("path", pa.array(paths, pa.string())).append_column("stem", stems)
    return ((None, part) for part in partition(table, stems, partitions))


def _write_files(tables: Sequence[TableRef], output: Location) -> int:
    table = pa.concat_tables(map(load, tables)).sort_by(
        [("stem", "ascending"), ("document", "ascending")]
    )
    rows = (row for batch in table.to_batches(1024) for row in batch.to_pylist())
    count = 0
    for _, alike in itertools.groupby(rows, lambda row: row["stem"]):
        documents = [list(own) for _, own in itertools.groupby(alike, lambda row: row["document"])]
        taken: set[str] = set()
        for own in documents:
            name = own[0]["path"] if len(documents) > 1 else posixpath.splitext(own[0]["path"])[0]
            while name.casefold() in taken:
                name += "_"
            taken.add(name.casefold())
            # A document that failed in an earlier run may have been mended since.
            own = [row for row in own if row["page"]] or own
            answers = [PageAnswer(*(row[column] for column in _COLUMNS[1:])) for row in own]
            _write(output / f"{name}.md", to_markdown(answers))
        count += len(documents)
    return count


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
