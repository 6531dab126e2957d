"""What `foveate batch` prints: its phases, its progress, the first answers and a summary."""

import shlex
import shutil
import sys
import threading
import time
from typing import TYPE_CHECKING

from foveate.cluster.batch.progress import Progress
from foveate.cluster.terminal import MAX_NAME_LENGTH, one_line

if TYPE_CHECKING:
    from foveate.cluster.batch.job import BatchJob
    from foveate.cluster.batch.spec import JobSpec

_LOG_INTERVAL_SECONDS = 15  # between progress lines, where there is no terminal
_READING_SECONDS = 2
_REDRAW_SECONDS = 0.2
_CLEAR_LINE = "\r\x1b[K"
_ANSWER_LENGTH = 300
_SKIPPED = "Files skipped for being hidden or of another kind"


class TerminalProgress(Progress):
    """On a terminal the bar is redrawn in place. In a log, it is a line now and then."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._lock = threading.RLock()
        self._is_terminal = sys.stderr.isatty()
        self._started: float | None = None  # while the bar is shown
        self._drawn = 0.0
        self._finished = 0  # before `start`
        self._total = 0
        self._rows = 0
        # Shown only if it takes long, so that a mistake in the command is all that is printed.
        self._reading = threading.Timer(_READING_SECONDS, self.phase, ["Reading the input"])
        self._reading.daemon = True
        self._reading.start()

    def phase(self, text: str) -> None:
        self.close()
        self._print(f"[{time.monotonic() - self._began:3.0f} s] {one_line(text)}.")

    def start(self, finished: int, total: int) -> None:
        with self._lock:
            self.phase("Answering" + f", after {finished:,} finished rows" * bool(finished))
            self._started = time.monotonic()
            self._drawn = self._started
            self._finished = finished
            self._total = total

    def advance(self, rows: int) -> None:
        with self._lock:
            self._rows += rows
            interval = _REDRAW_SECONDS if self._is_terminal else _LOG_INTERVAL_SECONDS
            if time.monotonic() - self._drawn >= interval:
                self._draw(is_last=False)

    def answer(self, row_id: str, text: str) -> None:
        text = " ".join(text.split())
        shown = text if len(text) <= _ANSWER_LENGTH else f"{text[:_ANSWER_LENGTH]}..."
        self._print(f"{one_line(row_id, MAX_NAME_LENGTH)}\n  {one_line(shown)}")

    def close(self) -> None:
        self._reading.cancel()
        with self._lock:
            if self._started is not None:
                self._draw(is_last=True)
                self._started = None
                self._rows = 0

    def _draw(self, is_last: bool) -> None:
        from tqdm import tqdm

        if self._started is None:
            return
        self._drawn = time.monotonic()
        line = tqdm.format_meter(
            self._finished + self._rows,
            self._total,
            self._drawn - self._started,
            ncols=min(shutil.get_terminal_size().columns - 1, 100),
            prefix="Rows",
            unit="row",
            initial=self._finished,
        )
        self._print(line, end="" if self._is_terminal and not is_last else "\n")

    def _print(self, text: str, end: str = "\n") -> None:
        with self._lock:
            print(_CLEAR_LINE * self._is_terminal + text, end=end, file=sys.stderr, flush=True)


def print_summary(job: "BatchJob", output: str) -> None:
    written = job.written
    total = job.total
    is_resumed = total.rows != written.rows

    def both(own: int, in_all: int) -> str:
        return f"{own:,} in this run, {in_all:,} in all" if is_resumed else f"{in_all:,}"

    in_all = f" It holds {total.rows:,} in all." if is_resumed else ""
    print(f"Wrote {written.rows:,} rows to {one_line(output)}.{in_all}")
    tokens = [
        f"{s.prompt_tokens:,} in prompts, {s.generated_tokens:,} generated"
        for s in (written, total)
    ]
    print(
        f"Tokens in this run: {tokens[0]}. In all: {tokens[1]}."
        if is_resumed
        else f"Tokens: {tokens[0]}."
    )
    if total.errors:
        print(
            f"Rows with an error: {both(written.errors, total.errors)}. --retry-errors redoes them."
        )
        print(*total.error_lines(), sep="\n")
    if total.truncated:
        counts = both(written.truncated, total.truncated)
        print(f"Answers cut off by max_tokens or the context's end: {counts}.")
    if total.looped:
        print(f"Answers that began to repeat themselves: {both(written.looped, total.looped)}.")
    if total.reduced:
        print(f"Rows with fewer tiles, to fit the context: {both(written.reduced, total.reduced)}.")
    _print_counts({_SKIPPED: job.plan.source.skipped_files})
    name = one_line(shlex.quote(output))
    export = "" if job.spec.export_to else f", or `foveate export {name} answers.csv`"
    print(f"To see them all, run `foveate report {name}`{export}.")


def print_estimate(spec: "JobSpec") -> None:
    from tqdm import tqdm

    from foveate.cluster.batch.dry_run import estimate

    with tqdm(desc="Headers", unit="row", leave=False, delay=2, disable=None) as bar:
        found = estimate(spec, bar.update)
    print(f"Rows to answer: {found.rows:,}.")
    if found.fitting:
        print(
            f"Prompt tokens: {found.prompt_tokens:,} in all, "
            f"{found.prompt_tokens / found.fitting:,.0f} on average, {found.longest:,} at most."
        )
    for title, refusals in (
        (f"Rows that will not fit max_model_len={found.max_model_len}", found.too_long),
        ("Rows that cannot be read", found.unreadable),
    ):
        print(f"{title}: {refusals.count:,}.")
        for row_id, reason in refusals.first:
            print(f"  {one_line(row_id, MAX_NAME_LENGTH)}: {one_line(reason)}")
    _print_counts(
        {
            "Rows that will get fewer tiles, to fit the context": found.reduced,
            "Rows that are finished already": found.finished,
            _SKIPPED: found.skipped_files,
        }
    )


def _print_counts(counts: dict[str, int]) -> None:
    for title, count in counts.items():
        if count:
            print(f"{title}: {count:,}.")
