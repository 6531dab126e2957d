"""One HTML page of an output folder: thumbnails beside answers, and the errors."""

from collections import Counter
from importlib.resources import files

import jinja2
import pyarrow as pa
import pyarrow.compute as pc

from foveate.cluster.batch.output import RECORD, OutputFolder
from foveate.cluster.batch.summary import Summary
from foveate.cluster.batch.thumbnails import ShownRow, Thumbnails
from foveate.cluster.data.columns import ERROR_CODE_COLUMN, IMAGE_DIGEST_COLUMN, OUTPUT_SCHEMA
from foveate.cluster.storage import Location

_COPY_SECONDS = 60


def render(location: Location, limit: int) -> str:
    """`limit` answers from all over the folder, and as many errors of each cause."""
    if not (location / RECORD).info().is_file:
        raise ValueError(f"{location} has no {RECORD}: give the output folder of `foveate batch`.")
    folder = OutputFolder(location)
    record = folder.record()
    summary = Summary()
    shown = _sample(folder, limit, summary)
    pictures = Thumbnails(record, location, shown).by_id()
    rows = [shown[row_id].columns for row_id in sorted(shown)]
    errors = [row for row in rows if row["error"] is not None]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = environment.from_string((files(__package__) / "report.html").read_text("utf-8"))
    return page.render(
        folder=str(location),
        record=record,
        summary=summary,
        answers=[row for row in rows if row["error"] is None],
        errors=sorted(errors, key=lambda row: row[ERROR_CODE_COLUMN]),
        pictures=pictures,
        picture_problems=Counter(own.problem for own in pictures.values() if own.problem),
        cause_column=ERROR_CODE_COLUMN,
        shown_anyway={"id", ERROR_CODE_COLUMN, IMAGE_DIGEST_COLUMN, *OUTPUT_SCHEMA.names},
    )


def _sample(folder: OutputFolder, limit: int, summary: Summary) -> dict[str, ShownRow]:
    total = sum(table["error"].null_count for _, table in folder.tables(["id", "error"]))
    wanted = sorted({n * total // min(limit, total) for n in range(min(limit, total))})
    record_time = ((folder.location / RECORD).info().mtime_ns or 0) / 1e9
    shown: dict[str, ShownRow] = {}
    errors_by_cause = Counter[str]()
    passed = 0
    for number, table in folder.tables():
        summary.count(table)
        good = table.filter(pc.is_null(table["error"]))
        own = [n - passed for n in wanted if 0 <= n - passed < len(good)]
        rows = good.take(pa.array(own, pa.int64())).to_pylist()
        passed += len(good)
        for row in table.filter(pc.is_valid(table["error"])).to_pylist():
            errors_by_cause[cause := row[ERROR_CODE_COLUMN]] += 1
            rows += [row] * (errors_by_cause[cause] <= limit)
        if rows:
            # A copy gives files their times in any order, so a slightly later record counts too.
            part_time = folder.part_time(number)
            written = max(part_time, min(record_time, part_time + _COPY_SECONDS))
            shown |= {row["id"]: ShownRow(row, written) for row in rows}
    return shown
