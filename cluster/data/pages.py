"""Makes a row of each page of a document. The pages are only counted here, and rendered later."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from foveate.cluster.data.columns import (
    IMAGE_COLUMNS,
    append_columns,
    choose_column,
    column_values,
    plain,
)
from foveate.cluster.data.fetching import fetch, remote_url
from foveate.processors.errors import RequestError
from foveate.processors.media.images import IMAGE_EXTENSIONS
from foveate.processors.media.pages import PageRanges, count_pages, document_format
from foveate.processors.media.sources import ImageLimits, is_file, resolve_source, unwrap
from foveate.processors.media.video_formats import is_video_name

if TYPE_CHECKING:
    from ray.data import Dataset

DOCUMENT_COLUMNS = (*IMAGE_COLUMNS, "document", "pdf")
PAGE_ERROR_COLUMN = "page_error"
PAGE_SUFFIX = "#page="  # between a document's id and a page's number, as in a PDF's URL
_IMAGE_ENDINGS = tuple(IMAGE_EXTENSIONS)
_ADDED = pa.schema(
    [
        ("page", pa.int64()),
        ("pages", pa.int64()),
        ("page_id", pa.string()),
        (PAGE_ERROR_COLUMN, pa.string()),
    ]
)


class PageRow(NamedTuple):
    row: int  # of the document
    page: int | None = None
    pages: int | None = None
    error: RequestError | None = None  # why the pages cannot be counted


def is_pdf_name(reference: str) -> bool:
    return _path_of(reference).endswith(".pdf")


def is_document_name(reference: str) -> bool:
    return _path_of(reference).endswith((".pdf", ".tif", ".tiff"))


def may_have_pages(reference: str) -> bool:
    """A document's URL often has no ending."""
    is_image = reference.startswith("data:image/") or _path_of(reference).endswith(_IMAGE_ENDINGS)
    return is_document_name(reference) or not (is_image or is_video_name(reference))


def page_rows(row: int, source: Any, ranges: PageRanges, limits: ImageLimits) -> list[PageRow]:
    try:
        if not is_file(source := unwrap(source)):
            raise RequestError(f"The document is {source!r:.80}: give a path, a URL or bytes.")
        url = remote_url(source)
        file = resolve_source(fetch(url, limits.max_bytes) if url else source, limits)
        if document_format(file) is None:  # an image, or a file whose row will get an error
            return [PageRow(row, 1, 1)]
        count = count_pages(file, limits)
    except RequestError as error:
        return [PageRow(row, error=error)]
    return [PageRow(row, number, count) for number in ranges.select(count)]


def split_pages(
    dataset: "Dataset",
    column: str | None = None,
    *,
    pages: str | None = None,
    id_column: str | None = None,
    max_image_bytes: int = ImageLimits().max_bytes,
) -> "Dataset":
    """Repeats each row once for each page of its PDF or TIFF, for `page_column="page"`.

    Adds `page`, `pages`, `page_id` and `page_error`. A document that cannot be opened keeps one
    row, with the cause in `page_error`. `pages` is a range such as "1-3,7".
    """
    ranges = PageRanges() if pages is None else PageRanges.parse(pages)
    limits = ImageLimits(max_bytes=max_image_bytes)
    split = functools.partial(split_table, column, id_column, ranges, limits)
    return dataset.map_batches(split, batch_size=None, batch_format="pyarrow")


def split_table(
    column: str | None,
    id_column: str | None,
    ranges: PageRanges,
    limits: ImageLimits,
    table: pa.Table,
) -> pa.Table:
    names = table.column_names
    if clashing := [name for name in names if plain(name) in _ADDED.names]:
        raise ValueError(f"split_pages adds the column {clashing[0]}: rename yours first.")
    if (column := choose_column(names, column, "column", DOCUMENT_COLUMNS)) is None:
        raise ValueError(f"Say which of the columns {', '.join(names)} holds the documents.")
    sources = column_values(table, column)
    ids = column_values(table, choose_column(names, id_column, "id_column", ["path"]) or column)
    rows = [one for n, source in enumerate(sources) for one in page_rows(n, source, ranges, limits)]
    table = table.take(pa.array([one.row for one in rows], pa.int64()))
    added = {
        "page": [one.page for one in rows],
        "pages": [one.pages for one in rows],
        "page_id": _page_ids(ids, rows),
        PAGE_ERROR_COLUMN: [one.error and str(one.error) for one in rows],
    }
    return append_columns(table, pa.table(added, schema=_ADDED))


def _page_ids(ids: Sequence[Any], rows: Sequence[PageRow]) -> list[str | None]:
    """Null for a document that is given as bytes and has no id."""
    return [
        f"{ids[row]}{f'{PAGE_SUFFIX}{page}' if page else ''}"
        if isinstance(ids[row], str | int)
        else None
        for row, page, _, _ in rows
    ]


def _path_of(reference: str) -> str:
    return (reference.partition("?")[0] if "://" in reference[:16] else reference)[-8:].lower()
