"""One HTML page of an output folder: thumbnails beside answers, and the errors."""

import base64
import io
import itertools
import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Any

import jinja2
import pyarrow as pa
import pyarrow.compute as pc

from foveate.cluster.batch.inputs import InputOptions, Source
from foveate.cluster.batch.output import RECORD, OutputFolder
from foveate.cluster.batch.rows import Row, with_images
from foveate.cluster.batch.summary import Summary
from foveate.cluster.data.columns import ERROR_CODE_COLUMN, OUTPUT_SCHEMA
from foveate.cluster.data.fetching import fetch, remote_url
from foveate.cluster.storage import Location
from foveate.processors.errors import RequestError
from foveate.processors.media.images import open_image
from foveate.processors.media.sources import ImageLimits

logger = logging.getLogger(__name__)

_THUMBNAIL = (320, 320)
_IMAGES_AT_ONCE = 4

Record = Mapping[str, Any]


def render(location: Location, limit: int) -> str:
    """`limit` answers from all over the folder, and as many errors of each cause."""
    if not (location / RECORD).info().is_file:
        raise ValueError(f"{location} has no {RECORD}: give the output folder of `foveate batch`.")
    folder = OutputFolder(location)
    record, summary = folder.record(), Summary()
    answers, errors = _sample(folder, limit, summary)
    thumbnails = _thumbnails(record, location, {row["id"] for row in (*answers, *errors)})
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = environment.from_string((files(__package__) / "report.html").read_text("utf-8"))
    return page.render(
        folder=str(location),
        record=record,
        summary=summary,
        answers=sorted(answers, key=lambda row: row["id"]),
        errors=sorted(errors, key=lambda row: (row[ERROR_CODE_COLUMN], row["id"])),
        thumbnails=thumbnails,
        cause_column=ERROR_CODE_COLUMN,
        shown_anyway={"id", ERROR_CODE_COLUMN, *OUTPUT_SCHEMA.names},
    )


def _sample(folder: OutputFolder, limit: int, summary: Summary) -> tuple[list[Any], list[Any]]:
    total = sum(table["error"].null_count for _, table in folder.tables(["id", "error"]))
    wanted = sorted({n * total // min(limit, total) for n in range(min(limit, total))})
    answers, errors, shown, passed = [], [], Counter[str](), 0
    for _, table in folder.tables():
        summary.count(table)
        good = table.filter(pc.is_null(table["error"]))
        own = [n - passed for n in wanted if 0 <= n - passed < len(good)]
        answers += good.take(pa.array(own, pa.int64())).to_pylist()
        passed += len(good)
        for row in table.filter(pc.is_valid(table["error"])).to_pylist():
            shown[cause := row[ERROR_CODE_COLUMN]] += 1
            errors += [row] * (shown[cause] <= limit)
    return answers, errors


def _thumbnails(record: Record, output: Location, ids: Collection[str]) -> dict[str, list[str]]:
    made: dict[str, list[str]] = {}
    try:
        with ThreadPoolExecutor(_IMAGES_AT_ONCE) as threads:
            rows = _rows(record, output, ids)
            while some := list(itertools.islice(rows, _IMAGES_AT_ONCE)):
                made.update(threads.map(_of_row, some))
    except (ValueError, OSError) as error:
        logger.warning("Thumbnails are missing, since the job's input cannot be read. %s", error)
    return made


def _rows(record: Record, output: Location, ids: Collection[str]) -> Iterator[Row]:
    """The output holds no images, so they come from the job's input."""
    if "inputs" not in record:  # then it was a folder, and the ids are paths
        yield from (Row(row_id, [row_id], "") for row_id in ids)
        return
    names = ("inputs", "image_columns", "id_columns", "encoding")
    source = Source(InputOptions(**{n: record[n] for n in names}, prompt=""), output, ())
    for container, sheets in itertools.groupby(source.sheets(), lambda sheet: sheet.container):
        yield from with_images(
            (r for sheet in sheets for r in sheet.rows if r.id in ids), container
        )


def _of_row(row: Row) -> tuple[str, list[str]]:
    return row.id, [url for url in map(_thumbnail, row.images) if url]


def _thumbnail(source: object) -> str | None:
    limits = ImageLimits()
    try:
        url = remote_url(source)
        image = open_image(fetch(url, limits.max_bytes) if url else source, limits).decode()
    except RequestError:
        return None
    image.thumbnail(_THUMBNAIL)
    content = io.BytesIO()
    image.save(content, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
