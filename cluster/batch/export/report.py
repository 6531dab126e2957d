"""One HTML page of an output folder: thumbnails beside answers, and the errors."""

from collections import Counter
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import jinja2
import pyarrow as pa
import pyarrow.compute as pc

from foveate.cluster.batch.export.thumbnails import ShownRow, Thumbnails
from foveate.cluster.batch.output.folder import RECORD, OutputFolder, open_folder, part_file
from foveate.cluster.batch.output.record import with_defaults
from foveate.cluster.batch.sources.options import RequestParser
from foveate.cluster.batch.summary import Summary
from foveate.cluster.data.columns import ERROR_CODE_COLUMN, IMAGE_DIGEST_COLUMN, OUTPUT_SCHEMA
from foveate.cluster.storage import Location

_COPY_SECONDS = 60


def render(location: Location, limit: int, parse_request: RequestParser) -> str:
    """`limit` answers from all over the folder, and as many errors of each cause."""
    folder = open_folder(location)
    record = with_defaults(folder.record())
    if "sink_id_column" in record:
        raise ValueError(f"A ResumableSink wrote {location}, so its input is not known.")
    summary, shown = _sample(folder, limit)
    pictures = Thumbnails(record, location, shown, parse_request).by_id()
    rows = [shown[row_id].columns for row_id in sorted(shown)]
    errors = [row for row in rows if row["error"] is not None]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = environment.from_string((files(__package__) / "report.html").read_text("utf-8"))
    return page.render(
        folder=str(location),
        record=record,
        summary=summary,
        status=_status(record, summary.rows),
        answers=[row for row in rows if row["error"] is None],
        errors=sorted(errors, key=lambda row: row[ERROR_CODE_COLUMN]),
        pictures=pictures,
        picture_problems=Counter(own.problem for own in pictures.values() if own.problem),
        cause_column=ERROR_CODE_COLUMN,
        shown_anyway={"id", ERROR_CODE_COLUMN, IMAGE_DIGEST_COLUMN, *OUTPUT_SCHEMA.names},
    )


def _sample(folder: OutputFolder, limit: int) -> tuple[Summary, dict[str, ShownRow]]:
    summary = Summary()
    total = sum(table["error"].null_count for _, table in folder.tables(["id", "error"]))
    wanted = sorted({n * total // min(limit, total) for n in range(min(limit, total))})
    record_time = ((folder.location / RECORD).info().mtime_ns or 0) / 1e9
    shown: dict[str, ShownRow] = {}
    errors_by_cause = Counter[str]()
    passed = 0
    for number, table in folder.tables():
        summary += Summary.of(table)
        good = table.filter(pc.is_null(table["error"]))
        own = [n - passed for n in wanted if 0 <= n - passed < len(good)]
        rows = good.take(pa.array(own, pa.int64())).to_pylist()
        passed += len(good)
        for row in table.filter(pc.is_valid(table["error"])).to_pylist():
            cause = row[ERROR_CODE_COLUMN]
            errors_by_cause[cause] += 1
            if errors_by_cause[cause] <= limit:
                rows.append(row)
        if rows:
            # A copy gives files their times in any order, so a slightly later record counts too.
            part_time = (part_file(folder.location, number).info().mtime_ns or 0) / 1e9
            written = max(part_time, min(record_time, part_time + _COPY_SECONDS))
            shown |= {row["id"]: ShownRow(row, written) for row in rows}
    return summary, shown


def _status(record: Mapping[str, Any], rows: int) -> str:
    if (expected := record["expected_rows"]) is None:
        return "Not recorded. Run the job's command again, which finishes it and records that."
    if rows < expected:
        return f"Incomplete: {expected - rows:,} rows to go. The job's command resumes it."
    return f"Complete up to --limit {record['limit']}." if record["limit"] else "Complete."
