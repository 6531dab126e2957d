"""Finds the input rows that the output folder lacks. It changes nothing, and needs no weights."""

import bisect
import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from foveate.cluster.batch.output import record
from foveate.cluster.batch.output.committer import ROWS_PER_PART
from foveate.cluster.batch.output.folder import OutputFolder, read_part
from foveate.cluster.batch.planning import anti_join, moves
from foveate.cluster.batch.planning.anti_join import Chunk, Joined, Match
from foveate.cluster.batch.sources.base import PLACE, Unit
from foveate.cluster.batch.sources.listing import IMAGE_FILES, Listing
from foveate.cluster.batch.sources.reader import Reader
from foveate.cluster.batch.sources.source import Source
from foveate.cluster.batch.spec import JobModel, JobSpec, video_refusal
from foveate.cluster.batch.summary import Summary
from foveate.cluster.batch.tasks import Tasks, groups, load
from foveate.cluster.terminal import shortened

logger = logging.getLogger(__name__)

ROWS_PER_PARTITION = 2**21
_CHUNKS_PER_TASK = 64
_PARTS_PER_TASK = 256
# Up to these sizes, one machine plans a job in less time than Ray takes to start.
_SMALL_FILES = 64
_SMALL_BYTES = 2**27
_SMALL_IMAGES = 2**20
_SMALL_DOCUMENTS = 256
_SMALL_PARTS = 2**12
_FIXED_OPTIONS = ("detects_data_sets", "detects_videos", "has_pages")


class _Scanned(NamedTuple):
    rows: int = 0
    is_damaged: bool = False
    file_size: int | None = None  # if its rows are known by their numbers
    warnings: Sequence[str] = ()
    error: ValueError | None = None


class Plan:
    """Making one checks the input's columns and the kind of folder. Then call `compute`.

    `connect` moves `tasks` to Ray. It is called at once unless the job is small and `may_defer`.
    """

    def __init__(
        self, spec: JobSpec, tasks: Tasks, connect: Callable[[], object], may_defer: bool
    ) -> None:
        self._spec = spec
        self._tasks = tasks
        self.folder = OutputFolder(spec.output)
        stored = self._stored_record(spec.overwrite) if self.folder.parts else None
        self.options = replace(spec.input, image_limits=spec.options.image_limits)
        if stored:  # the job's columns must stay as they are
            fixed = {name: stored[name] for name in _FIXED_OPTIONS}
            self.options = replace(self.options, **fixed)
        outputs = [spec.output, *([spec.export_to] if spec.export_to else [])]
        self._listing = Listing(self.options, outputs)
        if self._listing.videos and (refusal := video_refusal(spec.options)):
            self.options = replace(self.options, detects_videos=False)
            try:
                self._listing = Listing(self.options, outputs)
            except ValueError:  # it holds nothing else
                raise ValueError(refusal) from None
            logger.warning("The input's video files are skipped. %s", refusal)
        self._is_local = not all(root.scheme for root in self._listing.roots)
        if not (may_defer and self._is_small()):
            connect()
        taken = spec.answers.columns.schema.names
        self.source = Source(self.options, self._listing, taken, self._map_units)
        self.reader = self.source.reader
        self.answers = spec.answers_for(self.reader.roles.is_openai_batch)
        if self.answers.choices and "sampling_params" in self.reader.roles.settings:
            logger.warning("--choices scores every label, so sampling_params has no effect.")
        self.schema = pa.schema([*self.reader.roles.schema, *self.answers.columns.schema])

    def compute(self, overwrite: bool, retry_errors: bool) -> None:
        spec = self._spec
        self.folder.refresh()
        stored = self._stored_record(overwrite)
        self.model = JobModel(spec, stored)
        self.record = self.model.record(self.options)
        self._parts = self.folder.parts if stored else []
        stored = self.model.stored if self._parts else None
        if stored:
            record.check_same(stored, self.record, spec.output)
            self._check_columns(read_part(spec.output, self._parts[0]).schema)
        roots = moves.InputRoots(stored, self.record, self._listing)
        compare = partial(self._compare, retry_errors)
        joined = compare(roots.id_roots, warns=True)
        if roots.moved_id_roots and (unmoved := _matches(joined)) < self.summary.rows:
            moved = roots.moved_id_roots
            joined = compare(roots.id_roots | moved, sampled=[*moved.values()])
            # Beside an input that has stayed, another folder with the same names is a new input.
            if _matches(joined) <= unmoved or (unmoved and self._other_image(roots, joined)):
                joined = compare(roots.id_roots)
        matches = _matches(joined)
        if not (matches or self.is_limited) and self.summary.rows > self.summary.errors:
            raise record.refusal(spec.output, "none of its ids is in this input")
        self._check(joined)
        sizes = (stored or {}).get("numbered_files") or {}
        record.check_same_files(sizes, self._numbered_files, spec.output)
        if roots.have_changed and (match := self._other_image(roots, joined)):
            cause = f"the id {shortened(match.id)!r} stands for another image in this input"
            raise record.refusal(spec.output, cause)
        self._collect(joined, matches)
        self.record |= {
            "id_roots": roots.recorded(self.reader.id_roots),
            "has_pages": self.reader.has_pages,
            "openai_batch": self.reader.roles.is_openai_batch,
            "numbered_files": sizes | self._numbered_files,
            "limit": self.options.limit if self.is_limited else None,
            "expected_rows": self.summary.rows
            + self.unanswered
            - sum(map(len, self.retried.values())),
        }
        self.is_recorded = stored is not None and all(
            stored.get(key) == value for key, value in self.record.items()
        )

    def pending(self) -> Iterator[tuple[Chunk, NDArray[np.bool_]]]:
        """The chunks that have rows to answer, each with a mask of those rows."""
        for chunk in self._chunks:
            if (mask := ~self._is_finished[chunk.first : chunk.first + chunk.size]).any():
                yield chunk, mask

    def _stored_record(self, overwrite: bool) -> Mapping[str, Any] | None:
        if overwrite or not self.folder.has_record:
            return None
        return record.with_defaults(self.folder.record())

    def _is_small(self) -> bool:
        listing = self._listing
        count = listing.counts[listing.kind]
        if len(self.folder.parts) > _SMALL_PARTS:
            return False
        if listing.kind == IMAGE_FILES:
            return count <= _SMALL_IMAGES and listing.documents <= _SMALL_DOCUMENTS
        files = (root.at(path) for root, path in listing.paths(listing.kind))
        sizes = ((file.info().size or 0) * (8 if file.name.endswith("gz") else 1) for file in files)
        return count <= _SMALL_FILES and sum(sizes) <= _SMALL_BYTES

    def _map_units(self, function: Callable[[Unit], Any], units: Iterable[Unit]) -> Iterator[Any]:
        return self._tasks.map(function, zip(units), self._is_local)

    def _compare(
        self,
        retry_errors: bool,
        id_roots: dict[str, str],
        warns: bool = False,
        sampled: Sequence[str] = ("",),
    ) -> list[Joined]:
        self.reader.id_roots = id_roots
        self._scan(warns)
        return self._join(retry_errors, sampled)

    def _scan(self, warns: bool) -> None:
        reader = self.reader
        limit = self.options.limit
        self._chunks: list[Chunk] = []
        self._numbered_files: dict[str, int] = {}
        self._whole_files: list[str] = []
        self.input_rows = 0
        self.is_limited = False
        units, queued = itertools.tee(self.source.units())
        model = self._spec.options.model
        calls = ((reader, unit, limit, model, warns and not n) for n, unit in enumerate(queued))
        # Files that hold images are readable on every node, but a manifest need not be.
        is_manifest = not (reader.has_contents or self._listing.kind == IMAGE_FILES)
        scans = self._tasks.map_tables(_scan, calls, self._is_local and is_manifest)
        for unit, scanned in zip(units, scans, strict=True):
            unit = replace(unit, image_paths=())
            file_id = reader.path_id(unit, str(unit.file))
            for found, table in scanned:
                if found.error:
                    raise found.error
                for warning in found.warnings:
                    logger.warning("%s", warning)
                if found.file_size is not None:
                    self._numbered_files[file_id] = found.file_size
                size = min(found.rows, limit - self.input_rows) if limit else found.rows
                self._chunks.append(Chunk(unit, table, self.input_rows, size))
                self.input_rows += size
                if self.input_rows == limit:
                    self.is_limited = True
                    return
            if unit.file and not any(found.is_damaged for found, _ in scanned):
                self._whole_files.append(file_id)
        if not self.input_rows:
            cause = (
                "no such pages: change --pages"
                if self.options.pages
                else "columns but no rows: add some"
            )
            raise ValueError(f"{self.options.inputs[0]} has {cause}.")

    def _join(self, retry_errors: bool, sampled: Sequence[str]) -> list[Joined]:
        tasks = self._tasks
        roles = self.reader.roles
        output = self._spec.output
        count = math.ceil(
            max(self.input_rows, ROWS_PER_PART * len(self._parts)) / ROWS_PER_PARTITION
        )
        calls = ((roles, some, count) for some in groups(self._chunks, _CHUNKS_PER_TASK))
        inputs = list(tasks.map_tables(anti_join.input_keys, calls))
        reads = ((roles, output, some, count) for some in groups(self._parts, _PARTS_PER_TASK))
        outputs = list(tasks.map_tables(anti_join.output_keys, reads, not output.scheme))
        self.summary = sum((own[0][0] for own in outputs), Summary())
        whole_files = pa.array(self._whole_files if retry_errors else [], pa.large_string())
        joins = (
            (
                [own[n][1] for own in inputs],
                [own[n][1] for own in outputs],
                whole_files,
                retry_errors,
                sampled,
            )
            for n in range(count)
        )
        self._is_finished = np.zeros(self.input_rows, bool)
        joined = []
        for part in tasks.map(anti_join.join, joins):
            self._is_finished[part.finished_rows] = True
            joined.append(part._replace(finished_rows=np.empty(0, np.int64)))
        return joined

    def _collect(self, joined: Sequence[Joined], matches: int) -> None:
        self.unanswered = self.input_rows - int(np.count_nonzero(self._is_finished))
        self.retried: defaultdict[int, list[str]] = defaultdict(list)  # ids, by part
        for part in joined:
            for row in part.retried.to_pylist():
                self.retried[row["part"]].append(row["id"])
        if (others := self.summary.rows - matches) and not self.is_limited:
            logger.warning("The output has %d rows whose ids are not in this input.", others)

    def _check(self, joined: Sequence[Joined]) -> None:
        if repeats := [part.repeated for part in joined if part.repeated]:
            match = min(repeats, key=lambda match: match.row)
            chunk = self._chunk_of(match.row)
            place = self._tasks.submit(_place, chunk, match.row).result()
            raise ValueError(
                f"The id {shortened(match.id)!r} is repeated in "
                f"{self.reader.where(chunk.unit, place)}. Remove the repeat, name a unique column "
                "with --id-column (given more than once, it joins several), or pass --number-rows."
            )
        for changed in (part.changed for part in joined if part.changed is not None):
            cause = f"the prompt of {shortened(changed)!r} has changed"
            if settings := self.reader.roles.settings:
                cause += f", or its {' or '.join(settings)}"
            cause += ", or its number of pages" * self.reader.has_pages
            raise record.refusal(self._spec.output, cause)

    def _other_image(self, roots: moves.InputRoots, joined: Sequence[Joined]) -> Match | None:
        """Another input may use the same ids for other images."""
        output = self._spec.output
        samples = [match for part in joined for match in part.samples]
        samples = samples[:: max(1, len(samples) // anti_join.SAMPLES)]
        calls = ((roots, self.reader, self._chunk_of(one.row), one, output) for one in samples)
        results = self._tasks.map(moves.has_other_images, calls, is_local=True)
        return next(itertools.compress(samples, results), None)

    def _chunk_of(self, row: int) -> Chunk:
        return self._chunks[bisect.bisect(self._chunks, row, key=lambda chunk: chunk.first) - 1]

    def _check_columns(self, stored: pa.Schema) -> None:
        """Parquet changes some types, so ours take the same way before they are compared."""
        content = pa.BufferOutputStream()
        pq.write_table(self.schema.empty_table(), content)
        own = pq.read_schema(pa.BufferReader(content.getvalue()))
        old, new = ({f"{field.name} ({field.type})" for field in one} for one in (stored, own))
        if old != new:
            cause = f"its columns differ in {', '.join(sorted(old ^ new))}"
            raise record.refusal(self._spec.output, cause)


def _scan(
    reader: Reader, unit: Unit, limit: int | None, model: str, warns: bool
) -> Iterator[tuple[_Scanned, pa.Table | None]]:
    """An error comes after the rows before it, which may be all that `limit` asks for."""
    rows = 0
    try:
        for table in reader.tables(unit):
            is_damaged = PLACE not in table.column_names
            has_size = reader.is_numbered and not (rows or is_damaged)
            size = unit.file.info().size if has_size and unit.file else None
            warnings = reader.unused_column_warnings(table, model) if warns and not rows else ()
            yield _Scanned(len(table), is_damaged, size, warnings), table
            rows += len(table)
            if limit and rows >= limit:
                return
    except ValueError as error:
        yield _Scanned(error=ValueError(str(error))), None


def _matches(joined: Sequence[Joined]) -> int:
    return sum(part.matches for part in joined)


def _place(chunk: Chunk, row: int) -> int | None:
    table = load(chunk.table)
    return table[PLACE][row - chunk.first].as_py() if PLACE in table.column_names else None
