"""Finds the input rows that the output folder lacks. It changes nothing, and needs no weights."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from foveate.cluster.batch.output import record
from foveate.cluster.batch.output.folder import OutputFolder, read_part
from foveate.cluster.batch.planning import anti_join, moves
from foveate.cluster.batch.planning.anti_join import Comparison, Match
from foveate.cluster.batch.planning.scan import Chunk, scan_input
from foveate.cluster.batch.sources.base import PLACE, Unit
from foveate.cluster.batch.sources.listing import IMAGE_FILES, Listing
from foveate.cluster.batch.sources.source import Source
from foveate.cluster.batch.spec import JobModel, JobSpec, video_refusal
from foveate.cluster.batch.tasks import Tasks, load
from foveate.cluster.terminal import shortened

logger = logging.getLogger(__name__)

# Up to these sizes, one machine plans a job in less time than Ray takes to start.
_SMALL_FILES = 64
_SMALL_BYTES = 2**27
_SMALL_IMAGES = 2**20
_SMALL_DOCUMENTS = 256
_SMALL_PARTS = 2**12
_FIXED_OPTIONS = ("detects_data_sets", "detects_videos", "has_pages")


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
        self.options = replace(
            spec.input,
            model=spec.options.model,
            adapters=[*(spec.options.lora_modules or ())],
            image_limits=spec.options.image_limits,
        )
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
        roles = self.reader.roles
        self.answers = spec.answers_for(roles.is_openai_batch)
        if self.answers.choices and "sampling_params" in roles.settings:
            logger.warning("--choices scores every label, so sampling_params has no effect.")
        if self.options.adapters and not ("lora" in roles.settings or roles.is_openai_batch):
            logger.warning(
                "--lora-modules has no effect without a column lora. To use an adapter for every "
                "row, give it as --model."
            )
        self.schema = pa.schema([*roles.schema, *self.answers.columns.schema])

    def compute(self, overwrite: bool, retry_errors: bool) -> None:
        """Raises if the input is invalid, or if the folder holds another job's answers."""
        stored = self._check_settings(overwrite)
        roots = moves.InputRoots(stored, self.record, self._listing)
        found = self._compare_under_best_roots(roots, retry_errors)
        self._check_rows(found)
        sizes = (stored or {}).get("numbered_files") or {}
        record.check_same_files(sizes, self.scan.numbered_files, self._spec.output)
        if roots.have_changed and (match := self._other_image(roots, found)):
            cause = f"the id {shortened(match.id)!r} stands for another image in this input"
            raise record.refusal(self._spec.output, cause)
        if (others := found.summary.rows - found.matches) and not self.scan.is_limited:
            logger.warning("The output has %d rows whose ids are not in this input.", others)

        self._is_finished = found.is_finished
        self.summary = found.summary
        self.retried = found.retried
        self.unanswered = self.scan.rows - int(np.count_nonzero(found.is_finished))
        kept = found.summary.rows - sum(map(len, found.retried.values()))
        self.record |= {
            "id_roots": roots.recorded(self.reader.id_roots),
            "has_pages": self.reader.has_pages,
            "openai_batch": self.reader.roles.is_openai_batch,
            "numbered_files": sizes | self.scan.numbered_files,
            "limit": self.options.limit if self.scan.is_limited else None,
            "expected_rows": kept + self.unanswered,
        }
        self.is_recorded = stored is not None and all(
            stored.get(key) == value for key, value in self.record.items()
        )

    def pending(self) -> Iterator[tuple[Chunk, NDArray[np.bool_]]]:
        """The chunks that have rows to answer, each with a mask of those rows."""
        for chunk in self.scan.chunks:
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

    def _check_settings(self, overwrite: bool) -> Mapping[str, Any] | None:
        """Resolves the model. Returns the folder's record, if the folder has answers to keep."""
        output = self._spec.output
        self.folder.refresh()
        self.model = JobModel(self._spec, self._stored_record(overwrite))
        self.record = self.model.record(self.options)
        stored = self.model.stored if self.folder.parts else None
        self._parts = self.folder.parts if stored else []
        if stored:
            record.check_same(stored, self.record, output)
            self._check_columns(read_part(output, self._parts[0]).schema)
        return stored

    def _compare_under_best_roots(self, roots: moves.InputRoots, retry_errors: bool) -> Comparison:
        """An input in a new folder counts as moved, if its former ids match more answers."""
        unmoved = self._compare(roots.id_roots, retry_errors, warns=True)
        if not roots.moved_id_roots or unmoved.matches >= unmoved.summary.rows:
            return unmoved
        starts = [*roots.moved_id_roots.values()]
        moved = self._compare(roots.id_roots | roots.moved_id_roots, retry_errors, sampled=starts)
        # Beside an input that has stayed, another folder with the same names is a new input.
        if moved.matches <= unmoved.matches or (
            unmoved.matches and self._other_image(roots, moved)
        ):
            return self._compare(roots.id_roots, retry_errors)
        return moved

    def _compare(
        self,
        id_roots: dict[str, str],
        retry_errors: bool,
        warns: bool = False,
        sampled: Sequence[str] = ("",),
    ) -> Comparison:
        """Replaces `scan`, whose ids depend on `id_roots`."""
        reader = self.reader
        options = self.options
        reader.id_roots = id_roots
        # Files that hold images are readable on every node, but a manifest need not be.
        is_manifest = not (reader.has_contents or self._listing.kind == IMAGE_FILES)
        is_local = self._is_local and is_manifest
        self.scan = scan_input(self._tasks, self.source, options.limit, is_local, warns)
        if not self.scan.rows:
            cause = (
                "no such pages: change --pages"
                if options.pages
                else "columns but no rows: add some"
            )
            raise ValueError(f"{options.inputs[0]} has {cause}.")
        output = self._spec.output
        return anti_join.compare(
            self._tasks, reader.roles, self.scan, output, self._parts, retry_errors, sampled
        )

    def _check_rows(self, found: Comparison) -> None:
        output = self._spec.output
        has_answers = found.summary.rows > found.summary.errors
        if has_answers and not (found.matches or self.scan.is_limited):
            raise record.refusal(output, "none of its ids is in this input")
        if found.repeated:
            match = min(found.repeated, key=lambda match: match.row)
            chunk = self.scan.chunk_of(match.row)
            place = self._tasks.submit(_place, chunk, match.row).result()
            raise ValueError(
                f"The id {shortened(match.id)!r} is repeated in "
                f"{self.reader.where(chunk.unit, place)}. Remove the repeat, name a unique column "
                "with --id-column (given more than once, it joins several), or pass --number-rows."
            )
        if found.changed:
            cause = f"the prompt of {shortened(found.changed[0])!r} has changed"
            if settings := self.reader.roles.settings:
                cause += f", or its {' or '.join(settings)}"
            if self.reader.has_pages:
                cause += ", or its number of pages"
            raise record.refusal(output, cause)

    def _other_image(self, roots: moves.InputRoots, found: Comparison) -> Match | None:
        """Another input may use the same ids for other images."""
        output = self._spec.output
        samples = found.samples[:: max(1, len(found.samples) // anti_join.SAMPLES)]
        calls = ((roots, self.reader, self.scan.chunk_of(one.row), one, output) for one in samples)
        results = self._tasks.map(moves.has_other_images, calls, is_local=True)
        return next(itertools.compress(samples, results), None)

    def _check_columns(self, stored: pa.Schema) -> None:
        """Parquet changes some types, so our schema is written and read back before comparing."""
        content = pa.BufferOutputStream()
        pq.write_table(self.schema.empty_table(), content)
        own = pq.read_schema(pa.BufferReader(content.getvalue()))
        old, new = ({f"{field.name} ({field.type})" for field in one} for one in (stored, own))
        if old != new:
            cause = f"its columns differ in {', '.join(sorted(old ^ new))}"
            raise record.refusal(self._spec.output, cause)


def _place(chunk: Chunk, row: int) -> int | None:
    table = load(chunk.table)
    return table[PLACE][row - chunk.first].as_py() if PLACE in table.column_names else None
