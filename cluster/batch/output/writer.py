"""Writes part files from tasks, with a fencing token by which the next job stops them.

A task uploads a draft, checks that its job's token still exists, and moves the draft into place.
The next job deletes all tokens, then all drafts, and only then reads the folder. So however long
a task stalls, its part either arrives before that read, or never.
"""

import contextlib
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from foveate.cluster.batch.output.folder import encode_part, explaining_write, part_file, read_part
from foveate.cluster.batch.output.lease import taken_over
from foveate.cluster.batch.summary import Summary
from foveate.cluster.batch.tasks import TableRef, load
from foveate.cluster.storage import Location

_DRAFTS = "_foveate.drafts"
_TOKEN = ".token"


@dataclass(frozen=True, slots=True)
class PartWriter:
    folder: Location
    token: Location

    def write(self, number: int, table: pa.Table) -> None:
        """A retry writes the same rows under the same name."""
        file = part_file(self.folder, number)
        draft = self.token.parent / uuid.uuid4().hex
        with explaining_write(file):
            try:
                draft.write(encode_part(table))
                if self.token.info().is_file:
                    draft.move(file)
                    return
                draft.delete()
            except OSError:
                if self.token.info().is_file:
                    raise
        raise taken_over(self.folder)

    def write_blocks(self, number: int, blocks: Sequence[TableRef], schema: pa.Schema) -> Summary:
        table = pa.concat_tables(load(block).select(schema.names).cast(schema) for block in blocks)
        self.write(number, table)
        return Summary.of(table)

    def drop_rows(self, number: int, ids: Sequence[str]) -> Summary:
        """Returns the summary of the rows that were dropped."""
        table = read_part(self.folder, number)
        is_dropped = pc.is_in(table["id"], pa.array(ids, pa.string()))
        self.write(number, table.filter(pc.invert(is_dropped)))
        return Summary.of(table.filter(is_dropped))


@contextlib.contextmanager
def sole_writer(folder: Location) -> Iterator[PartWriter]:
    """Stops all earlier writers of a folder. The caller must hold the folder's lease."""
    drafts = folder / _DRAFTS
    for ending in (_TOKEN, ""):
        for entry in drafts.children():
            if entry.is_file and entry.base_name.endswith(ending):
                drafts.at(entry.path).delete()
    token = drafts / f"{uuid.uuid4().hex}{_TOKEN}"
    with explaining_write(token):
        if not folder.scheme:
            Path(drafts.path).mkdir(exist_ok=True)
        token.write(b"")
    try:
        yield PartWriter(folder, token)
    finally:
        with contextlib.suppress(OSError):  # then the next job removes it
            token.delete()
            if not folder.scheme:
                Path(drafts.path).rmdir()
