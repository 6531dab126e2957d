"""Shows a run's first answers, and stops a job whose first rows all fail before it writes any."""

from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from foveate.cluster.batch.progress import Progress
from foveate.cluster.batch.summary import Summary
from foveate.cluster.batch.tasks import TableRef, Tasks, load

Blocks = Generator[tuple[list[TableRef], int]]  # with their number of rows

POSITION = "_foveate_position"  # a row's number among those of this run
CHECKED_ROWS = 32
_SHOWN_ANSWERS = 3
_SHOWN_LENGTH = 1000


class _Preview(NamedTuple):
    first: Summary  # of the rows that are among the run's first
    answers: list[tuple[str, str]]


class FirstRows:
    """`rows` is the number in this run, or 0 if it is to go on whatever its errors."""

    def __init__(self, tasks: Tasks, progress: Progress, rows: int) -> None:
        self._tasks = tasks
        self._progress = progress
        self._is_holding = rows > CHECKED_ROWS

    def check(self, answered: Blocks) -> Iterator[tuple[list[TableRef], int]]:
        """Holds errors back until a row succeeds."""
        held = []
        first = Summary()
        shown = 0
        seen = 0
        for blocks, rows in answered:
            if not rows:
                continue
            held.append((blocks, rows))
            if self._is_holding or (shown < _SHOWN_ANSWERS and seen < CHECKED_ROWS):
                preview = self._tasks.submit(_preview, blocks).result()
                for row_id, text in preview.answers[: max(0, _SHOWN_ANSWERS - shown)]:
                    self._progress.answer(row_id, text)
                shown += len(preview.answers)
                seen += rows
                first += preview.first
                self._is_holding &= not preview.answers
                if self._is_holding and first.rows == CHECKED_ROWS:
                    raise _all_failed(first)
            if not self._is_holding:
                yield from held
                held.clear()


def _preview(blocks: Sequence[TableRef]) -> _Preview:
    table = pa.concat_tables(map(load, blocks))
    good = table.filter(table["error"].is_null()).select(["id", "generated_text"])
    rows = good[:_SHOWN_ANSWERS].to_pylist()
    # By their places in the input, since rows that fail come back sooner.
    first = Summary.of(table.filter(pc.less(table[POSITION], CHECKED_ROWS)))
    return _Preview(first, [(row["id"], row["generated_text"][:_SHOWN_LENGTH]) for row in rows])


def _all_failed(first: Summary) -> ValueError:
    error = ValueError(
        f"The first {first.rows} rows all failed, so the job stopped and wrote none:"
    )
    for line in first.error_lines():
        error.add_note(line)
    error.add_note("Fix that and run it again, or go on regardless with --max-error-rate 1.")
    return error
