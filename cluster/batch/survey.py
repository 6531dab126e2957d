"""Compares a job's input with its output folder. It changes nothing, and needs no weights."""

import logging
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from foveate.cluster.batch import record, summary
from foveate.cluster.batch.inputs import Source
from foveate.cluster.batch.ledger import ChangedPrompt, Ledger, RepeatedId
from foveate.cluster.batch.output import OutputFolder
from foveate.cluster.batch.rows import Sheet
from foveate.cluster.batch.spec import JobModel, JobSpec
from foveate.cluster.batch.typed import AnswerColumns
from foveate.cluster.data.row_settings import settings_by_row
from foveate.cluster.terminal import shortened

logger = logging.getLogger(__name__)


class Survey:
    """Making one checks the input's columns and the kind of folder. Then call `read_output`."""

    def __init__(self, spec: JobSpec) -> None:
        self._spec, self.folder = spec, OutputFolder(spec.output)
        self.columns = AnswerColumns(spec.json_schema, spec.choices)
        self.source = Source(spec.input, spec.output, self.columns.schema.names)
        self.schema = pa.schema([*self.source.schema, *self.columns.schema])
        self.ledger, self.summary = Ledger(), summary.Summary()
        self.input_rows = 0
        self.parts_with_errors: list[int] = []

    def read_output(self) -> None:
        spec, folder = self._spec, self.folder
        folder.refresh()
        stored = folder.record() if folder.has_record and not spec.overwrite else None
        self.model = JobModel(spec, stored)
        self.record = self.model.record()
        self._numbered = dict((stored or {}).get("numbered_files") or {})
        if stored is None or not folder.parts:
            return
        record.check_same(stored, self.record, spec.output)
        self._check_columns(folder.read_part(folder.parts[0]).schema)
        template = self.source.template
        settings = self.source.setting_columns
        columns = [*dict.fromkeys(["id", *summary.COLUMNS, *template.columns, *settings.values()])]
        for number, table in folder.tables(columns):
            self.ledger.add_finished(
                table, template.render(table), settings_by_row(table, settings)
            )
            self.summary.count(table)
            self.parts_with_errors += [number] * (table["error"].null_count < len(table))

    def unanswered(self) -> Iterator[Sheet]:
        spec, source = self._spec, self.source
        for sheet in source.sheets():
            if not self.input_rows:
                self._warn_about_columns(sheet)
            self.input_rows += len(sheet.rows)
            if wanted := self._admit(sheet):
                yield sheet.take(wanted)
        if not self.input_rows:
            raise ValueError(f"{spec.input.inputs[0]} has columns but no rows: add some.")
        self.ledger.mark_seen(source.whole_files)  # so a mended file's error row can be dropped
        record.check_same_files(self._numbered, source.numbered_files, spec.output)
        self.record["numbered_files"] = self._numbered | source.numbered_files
        if (
            strangers := self.summary.rows - self.ledger.finished_and_seen
        ) and not spec.input.limit:
            if not self.ledger.finished_and_seen and self.summary.rows > self.summary.errors:
                raise record.refusal(spec.output, "none of its ids is in this input")
            logger.warning("The output has %d rows whose ids are not in this input.", strangers)

    def _warn_about_columns(self, first: Sheet) -> None:
        for warning in self.source.unused_column_warnings(first):
            logger.warning("%s", warning)
        if self._spec.choices and "sampling_params" in self.source.setting_columns:
            logger.warning("--choices scores every label, so sampling_params has no effect.")

    def _admit(self, sheet: Sheet) -> list[int]:
        try:
            return self.ledger.admit(sheet.rows, self._spec.retry_errors)
        except RepeatedId as error:
            (number,) = error.args
            raise ValueError(
                f"The id {shortened(sheet.rows[number].id)!r} is repeated in "
                f"{self.source.where(sheet, number)}. Remove the repeat, or name a unique column "
                "with --id-column; given more than once, it joins several."
            ) from None
        except ChangedPrompt as error:
            cause = f"the prompt of {shortened(sheet.rows[error.args[0]].id)!r} has changed"
            if self.source.setting_columns:
                cause += f", or its {' or '.join(self.source.setting_columns)}"
            raise record.refusal(self._spec.output, cause) from None

    def _check_columns(self, stored: pa.Schema) -> None:
        """Parquet changes some types, so ours take the same way before they are compared."""
        content = pa.BufferOutputStream()
        pq.write_table(self.schema.empty_table(), content)
        own = pq.read_schema(pa.BufferReader(content.getvalue()))
        old, new = ({f"{field.name} ({field.type})" for field in one} for one in (stored, own))
        if old != new:
            cause = f"its columns differ in {', '.join(sorted(old ^ new))}"
            raise record.refusal(self._spec.output, cause)
