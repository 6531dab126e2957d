"""The rows of a job's input, in the one form that every kind of input takes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import pyarrow as pa

from foveate.cluster.batch.formats.base import Container
from foveate.cluster.data.inference import RowRequest, failed_request
from foveate.cluster.data.row_settings import Settings, request_with
from foveate.cluster.storage import Location
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.prompts import ask_about


class Row(NamedTuple):
    id: str
    images: Any  # paths and URLs, or their place in the sheet's container
    prompt: str
    error: str | None = None
    error_code: ErrorCode = ErrorCode.EMPTY_CELL  # for `error`, or for a row with no image
    settings: Settings | None = None


@dataclass(frozen=True, slots=True)
class Sheet:
    """Neighbouring rows. Rows that have a container are all from one file."""

    rows: list[Row]
    kept: pa.Table  # what goes into the output as it is, from `id` on
    container: Container | None = None
    file: Location | None = None
    places: Sequence[int] = ()  # in that file, for messages

    def take(self, numbers: Sequence[int]) -> Self:
        if len(numbers) == len(self.rows):
            return self
        kept = self.kept.take(pa.array(numbers, pa.int64()))
        places = [self.places[number] for number in numbers] if self.places else ()
        rows = [self.rows[number] for number in numbers]
        return type(self)(rows, kept, self.container, self.file, places)


def with_images(rows: Iterable[Row], container: Container | None) -> Iterator[Row]:
    """Reads the images that lie inside a file, one row at a time and in one pass."""
    if container is None:
        yield from rows
        return
    current: list[Row] = []

    def places() -> Iterator[Any]:
        for row in rows:
            current[:] = [row]
            yield row.images

    for images in container.images(places()):
        if isinstance(images, str):
            yield current[0]._replace(images=[], error=images, error_code=ErrorCode.UNREADABLE_FILE)
        else:
            yield current[0]._replace(images=images)


def question_of(row: Row, system_prompt: str | None) -> RowRequest:
    if row.error or not row.images:
        message = row.error or "The row has no image: fill in its image column."
        return failed_request(RequestError(message, code=row.error_code))
    messages = ask_about(row.images, row.prompt).messages
    return replace(request_with(messages, row.settings or {}, system_prompt), wants_digest=True)
