"""Compares the input's ids with the output's, in tasks, in partitions by a hash of the id."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from foveate.cluster.batch.output.committer import ROWS_PER_PART
from foveate.cluster.batch.output.folder import read_part
from foveate.cluster.batch.planning.scan import Chunk, Scan
from foveate.cluster.batch.sources.roles import ColumnRoles
from foveate.cluster.batch.summary import SUMMARY_COLUMNS, Summary
from foveate.cluster.batch.tasks import TableRef, Tasks, groups, load, shuffled
from foveate.cluster.data.pages import PAGE_SUFFIX
from foveate.cluster.data.row_settings import settings_by_row
from foveate.cluster.storage import Location

ROWS_PER_PARTITION = 2**21
SAMPLES = 16
_CHUNKS_PER_TASK = 64
_PARTS_PER_TASK = 256


class Match(NamedTuple):
    id: str
    row: int
    part: int


@dataclass(slots=True)
class Comparison:
    summary: Summary  # of the output
    is_finished: NDArray[np.bool_]  # for each row of the input
    matches: int = 0  # rows of the output that belong to this input
    repeated: list[Match] = field(default_factory=list)  # some rows whose id an earlier row has
    changed: list[str] = field(default_factory=list)  # some ids that ask something else now
    samples: list[Match] = field(default_factory=list)  # of the finished rows
    retried: dict[int, list[str]] = field(default_factory=dict)  # the errors' ids, by part


class _Joined(NamedTuple):
    """One partition's share of a `Comparison`."""

    finished_rows: NDArray[np.int64]
    matches: int
    repeated: list[Match]
    changed: list[str]
    samples: list[Match]
    retried: pa.Table  # `part` and `id`


def compare(
    tasks: Tasks,
    roles: ColumnRoles,
    scan: Scan,
    output: Location,
    parts: Sequence[int],
    retry_errors: bool,
    sampled: Sequence[str],
) -> Comparison:
    """The samples are of finished rows whose ids start with one of `sampled`."""
    count = math.ceil(max(scan.rows, ROWS_PER_PART * len(parts)) / ROWS_PER_PARTITION)
    calls = ((roles, some, count) for some in groups(scan.chunks, _CHUNKS_PER_TASK))
    inputs = list(tasks.map_tables(_input_keys, calls))
    reads = ((roles, output, some, count) for some in groups(parts, _PARTS_PER_TASK))
    outputs = list(tasks.map_tables(_output_keys, reads, not output.scheme))
    summary = sum((totals for (totals, _), *_ in outputs), Summary())
    whole_files = pa.array(scan.whole_files if retry_errors else [], pa.large_string())
    joins = (
        (shuffled(inputs, n), shuffled(outputs, n), whole_files, retry_errors, sampled)
        for n in range(count)
    )
    result = Comparison(summary, np.zeros(scan.rows, bool))
    for joined in tasks.map(_join, joins):
        result.is_finished[joined.finished_rows] = True
        result.matches += joined.matches
        result.repeated += joined.repeated
        result.changed += joined.changed
        result.samples += joined.samples
        for row in joined.retried.to_pylist():
            result.retried.setdefault(row["part"], []).append(row["id"])
    return result


def _input_keys(
    roles: ColumnRoles, chunks: Sequence[Chunk], partitions: int
) -> Iterator[tuple[None, pa.Table]]:
    tables = [
        _keys(roles, load(chunk.table)[: chunk.size]).append_column(
            "row", pa.array(np.arange(chunk.first, chunk.first + chunk.size))
        )
        for chunk in chunks
    ]
    return ((None, part) for part in _by_document(pa.concat_tables(tables), partitions))


def _output_keys(
    roles: ColumnRoles, folder: Location, numbers: Sequence[int], partitions: int
) -> Iterator[tuple[Summary, pa.Table]]:
    """Each partition comes with the summary of all these parts."""
    names = [
        "id",
        *SUMMARY_COLUMNS,
        *roles.template.columns,
        *roles.settings.values(),
        *(["pages"] if roles.has_pages else []),
    ]
    parts = [read_part(folder, number, [*dict.fromkeys(names)]) for number in numbers]
    table = pa.concat_tables(parts)
    keys = _keys(roles, table).append_column("failed", table["error"].is_valid())
    keys = keys.append_column("part", pa.array(np.repeat(numbers, [*map(len, parts)])))
    totals = Summary.of(table)
    return ((totals, part) for part in _by_document(keys, partitions))


def _join(
    inputs: Sequence[TableRef],
    outputs: Sequence[TableRef],
    whole_files: pa.Array,
    retry_errors: bool,
    sampled: Sequence[str],
) -> _Joined:
    """An error row whose id is in `whole_files` stood for a file that has since been repaired."""
    rows = pa.concat_tables(map(load, inputs))
    first_seen = pc.index_in(rows["id"], rows["id"]).to_numpy()
    repeats = rows.take(np.flatnonzero(first_seen != np.arange(len(rows)))[:1]).to_pylist()
    repeated = [Match(row["id"], row["row"], -1) for row in repeats]
    if not outputs:
        return _Joined(np.empty(0, np.int64), 0, repeated, [], [], pa.table({}))
    answers = pa.concat_tables(map(load, outputs))
    index = pc.index_in(answers["id"], rows["id"])
    answers = answers.append_column("row", rows["row"].take(index))
    is_retried = pc.and_(answers["failed"], pa.scalar(retry_errors))
    is_known = pc.or_(index.is_valid(), pc.is_in(answers["id"], whole_files))
    if retry_errors:
        is_known = pc.or_(is_known, pc.is_in(answers["id"], _documents(rows["id"])))
    is_good = pc.and_(index.is_valid(), pc.invert(answers["failed"]))
    is_changed = pc.and_(is_good, pc.not_equal(answers["asked"], rows["asked"].take(index)))
    starts = [pc.starts_with(answers["id"], start).to_numpy() for start in sampled]
    good = np.flatnonzero(is_good.to_numpy() & np.any(starts, axis=0))
    samples = answers.take(good[:: max(1, len(good) // SAMPLES)][:SAMPLES]).to_pylist()
    return _Joined(
        finished_rows=answers["row"].filter(pc.invert(is_retried)).drop_null().to_numpy(),
        matches=len(index) - index.null_count,
        repeated=repeated,
        changed=answers["id"].filter(is_changed)[:1].to_pylist(),
        samples=[Match(row["id"], row["row"], row["part"]) for row in samples],
        retried=answers.select(["part", "id"]).filter(pc.and_(is_retried, is_known)),
    )


def _keys(roles: ColumnRoles, table: pa.Table) -> pa.Table:
    """The ids, and a checksum of what each row asks."""
    asked = np.zeros(len(table), np.uint32)
    if roles.template.columns or roles.settings:
        pairs = zip(
            roles.template.render(table), settings_by_row(table, roles.settings), strict=True
        )
        asked[:] = [zlib.crc32(repr(pair).encode(errors="surrogatepass")) for pair in pairs]
    if roles.has_pages:  # a document with another number of pages is another document
        asked ^= table["pages"].fill_null(0).to_numpy().astype(np.uint32)
    return pa.table({"id": table["id"].cast(pa.large_string()), "asked": asked})


def _by_document(keys: pa.Table, count: int) -> list[pa.Table]:
    """A document's pages go to the partition of its own id, which an error row may have."""
    return [keys] if count == 1 else partition(keys, _documents(keys["id"]), count)


def _documents(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.replace_substring_regex(ids, rf"{PAGE_SUFFIX}\d+$", "")


def partition(table: pa.Table, keys: pa.Array, count: int) -> list[pa.Table]:
    ids = keys.cast(pa.large_binary()).to_pylist()
    numbers = np.fromiter(map(zlib.crc32, ids), np.uint32, len(ids)) % count
    members = np.split(
        np.argsort(numbers, kind="stable"), np.bincount(numbers, minlength=count).cumsum()
    )
    table = table.combine_chunks()
    return [table.take(rows) for rows in members[:count]]
