"""The batch job: answers the rows that its output folder lacks, and commits them as it goes."""

import contextlib
import logging
import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import ray

from foveate.cluster.batch.committer import Committer
from foveate.cluster.batch.exclusion import exclusive
from foveate.cluster.batch.pipeline import Pipeline
from foveate.cluster.batch.scratch import explaining_full_disk
from foveate.cluster.batch.spec import JobSpec
from foveate.cluster.batch.spool import Spool
from foveate.cluster.batch.stages import Orders
from foveate.cluster.batch.summary import Summary
from foveate.cluster.batch.survey import Survey
from foveate.cluster.data.columns import append_columns
from foveate.cluster.data.pools import ScalingConfig
from foveate.cluster.embedded import (
    check_embedded_gpus,
    reduce_background_load,
    shared_ray,
)
from foveate.cluster.node.env_vars import ForwardedEnv
from foveate.cluster.ray_compat import silence_core_worker_log
from foveate.cluster.storage import storage_settings
from foveate.models.files import resolve_files
from foveate.workers.config.options import EngineOptions

logger = logging.getLogger(__name__)

TRIAL_ROWS = 32
_SMALL_OBJECT_STORE_BYTES = 2**28
_PATIENCE_SECONDS = 120


class BatchJob(contextlib.ExitStack):
    """Entering it takes the folder and checks all that it can, before any model loads."""

    def __init__(self, spec: JobSpec, scale: ScalingConfig, address: str | None = None) -> None:
        super().__init__()
        if (address or "").startswith("ray://"):
            raise ValueError(
                "A job runs on a node of its cluster, not over ray://: use `ray job submit -- "
                "foveate batch ... --address auto`."
            )
        self._spec, self._scale, self._address = spec, scale, address
        self._answered = threading.Event()
        self.written = 0

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack, explaining_full_disk():
            self._survey = survey = Survey(self._spec)
            stack.callback(survey.ledger.close)
            self._check = stack.enter_context(exclusive(self._spec.output))
            survey.read_output()
            self._spool = stack.enter_context(contextlib.closing(Spool()))
            for sheet in survey.unanswered():
                self._spool.add(sheet)
            self.push(stack.pop_all())
        self.summary, self.skipped_files = survey.summary, survey.source.skipped_files
        self.input_rows, self.unanswered = survey.input_rows, sum(self._spool.sizes)
        return self

    def run(self, on_progress: Callable[[int], object]) -> None:
        """`on_progress` gets each number of rows that have been answered."""
        if not self.unanswered:
            return
        with contextlib.ExitStack() as stack:
            committer, tables = None, stack.enter_context(contextlib.closing(self._tables()))
            for table in self._after_trial(tables):
                if committer is None:  # a model that cannot start has cost no earlier answers
                    self._begin()
                    committer = stack.enter_context(Committer(self._survey.folder, self._check))
                self.written += len(table)
                committer.add(table, is_last=self.written == self.unanswered)
                self.summary.count(table)
                on_progress(len(table))

    def verdict(self) -> str | None:
        """Why the job has failed although each row is written, if it has."""
        summary, most = self.summary, self._spec.max_error_rate
        if most is None:
            return "Every row failed." if summary.errors == summary.rows else None
        if (rate := summary.errors / summary.rows) > most:
            return f"{rate:.2%} of the rows have an error, over --max-error-rate {most:g}."
        return None

    def _begin(self) -> None:
        """In an order that leaves a folder which can be resumed, wherever it is cut short."""
        survey, folder = self._survey, self._survey.folder
        self._check()
        folder.remove(parts=self._spec.overwrite)
        folder.write_record(survey.record)
        for number in survey.parts_with_errors if self._spec.retry_errors else ():
            table = folder.read_part(number)
            redone = pa.array(survey.ledger.seen_and_failed(table["id"].to_pylist()))
            folder.write_part(number, table.filter(pc.invert(redone)), self._check)
            self.summary.count(table.filter(redone), -1)
        survey.ledger.close()

    def _after_trial(self, tables: Iterator[tuple[int, pa.Table]]) -> Iterator[pa.Table]:
        """Holds errors back until a row succeeds, so a job that is set up wrongly writes none."""
        spec, summary = self._spec, self.summary
        expects_errors = spec.retry_errors and summary.rows > summary.errors
        on_trial = self.unanswered > TRIAL_ROWS and spec.max_error_rate != 1 and not expects_errors
        held: list[pa.Table] = []
        first = Summary()
        for position, table in tables:
            if on_trial and table["error"].null_count == 0:
                held.append(table)
                # By their places in the input, since rows that fail come back sooner.
                first.count(table[: max(0, TRIAL_ROWS - position)])
                if first.rows == TRIAL_ROWS:
                    raise _all_failed(first)
                continue
            on_trial = False
            yield from (*held, table)
            held.clear()

    def _tables(self) -> Generator[tuple[int, pa.Table]]:
        """Answered rows, with the first one's position among those of this run if it is early."""
        spec, model = self._spec, self._survey.model
        is_embedded = shared_ray.would_embed(self._address)
        orders = Orders(
            options=self._on_this_machine() if is_embedded else model.options,
            sampling=model.sampling,
            has_json_schema=spec.json_schema is not None,
            system_prompt=spec.system_prompt,
            choices=spec.choices,
            hub=ForwardedEnv.capture({}),
            storage=storage_settings(),
        )
        moves_images = self._survey.source.holds_images or self._scale.preprocessors.max_size
        store: dict[str, Any] = (
            {} if moves_images else {"object_store_memory": _SMALL_OBJECT_STORE_BYTES}
        )
        if is_embedded:
            reduce_background_load()
        with (
            silence_core_worker_log(),
            shared_ray.use(self._address, **store),
            self._explaining_the_wait(),
        ):
            pipeline = Pipeline(self._spool, orders, self._scale)
            if is_embedded:
                check_embedded_gpus(pipeline.pools.gpus_per_replica * self._scale.replicas.min_size)
            with contextlib.closing(pipeline.answers()) as parcels:
                for (sheet, first), kept, answers in parcels:
                    self._answered.set()
                    position = sum(self._spool.sizes[: min(sheet, TRIAL_ROWS)]) + first
                    yield position, append_columns(kept, self._survey.columns.table(answers))

    def _on_this_machine(self) -> EngineOptions:
        """Fetches the weights here, where a download has a terminal for its progress."""
        options, files = self._survey.model.options, self._survey.model.files
        if not files.has_weights:
            from foveate.workers.startup import fetch_if_it_fits

            files = fetch_if_it_fits(options, resolve_files).files
        return replace(options, model=str(files.folder), revision=None)

    @contextlib.contextmanager
    def _explaining_the_wait(self) -> Iterator[None]:
        def explain() -> None:
            if not self._answered.is_set():
                free = ray.available_resources()
                logger.warning(
                    "No answers yet: the model is still downloading or loading, or waits for the "
                    "cluster, which has %g GPUs and %g CPUs free.",
                    *(free.get(name, 0) for name in ("GPU", "CPU")),
                )

        timer = threading.Timer(_PATIENCE_SECONDS, explain)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()


def _all_failed(first: Summary) -> ValueError:
    error = ValueError(
        f"The first {first.rows} rows all failed, so the job stopped and wrote none:"
    )
    for line in first.error_lines():
        error.add_note(line)
    error.add_note("Fix that and run it again, or go on regardless with --max-error-rate 1.")
    return error
