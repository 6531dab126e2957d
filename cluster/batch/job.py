"""The batch job: answers the rows that its output folder lacks, and commits them as it goes."""

import contextlib
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Self

import ray
from ray.exceptions import RayError

from foveate.cluster.batch.export.table import export
from foveate.cluster.batch.first_rows import Blocks, FirstRows
from foveate.cluster.batch.output.committer import Committer
from foveate.cluster.batch.output.lease import exclusive
from foveate.cluster.batch.output.writer import sole_writer
from foveate.cluster.batch.planning.plan import Plan
from foveate.cluster.batch.progress import Progress
from foveate.cluster.batch.spec import JobSpec
from foveate.cluster.batch.summary import Summary
from foveate.cluster.batch.tasks import TableRef, Tasks, unwrapping_errors
from foveate.cluster.data.pools import ActorPools, ScalingConfig
from foveate.cluster.data.stages import JobContext
from foveate.cluster.embedded import check_embedded_gpus, reduce_background_load, shared_ray
from foveate.cluster.node.env_vars import ForwardedEnv
from foveate.cluster.ray_compat import silence_core_worker_log
from foveate.cluster.ray_utils import error_message
from foveate.cluster.storage import SourceUnavailable, storage_settings
from foveate.models.errors import ModelError
from foveate.workers.config.options import EngineOptions

logger = logging.getLogger(__name__)

_SMALL_OBJECT_STORE_BYTES = 2**28
_SMALL_JOB_ROWS = 10**5
_WARN_AFTER_SECONDS = 120


class BatchJob(contextlib.ExitStack):
    """Entering it takes the folder and checks all that it can, before any model loads."""

    def __init__(
        self,
        spec: JobSpec,
        scale: ScalingConfig,
        address: str | None = None,
        progress: Progress | None = None,
    ) -> None:
        super().__init__()
        if (address or os.environ.get("RAY_ADDRESS", "")).startswith("ray://"):
            raise ValueError(
                "A job runs on a node of its cluster, not over ray://: use `ray job submit -- "
                "foveate batch ... --address auto`."
            )
        self.spec = spec
        self._scale = scale
        self._address = address
        self._progress = progress or Progress()
        self._is_embedded = shared_ray.would_embed(address)
        self.tasks = Tasks()
        self._has_begun = False
        self.written = Summary()  # by this run

    def __enter__(self) -> Self:
        spec = self.spec
        try:
            self.plan = Plan(spec, self.tasks, self._connect, may_defer=self._is_embedded)
            if self.tasks.on_ray:
                self._progress.phase("Reading the input, in Ray tasks")
            self._check_lease = self.enter_context(exclusive(spec.output))
            self._make_plan(spec.overwrite, spec.retry_errors)
        except BaseException:
            self.close()
            raise
        return self

    def run(self) -> None:
        """Ray Data retries lost actors and nodes. If it gives up, the job is planned again."""
        plan = self.plan
        while plan.unanswered:
            before = self.written.rows
            cause = "Ray Data returned too few rows."
            try:
                with unwrapping_errors():
                    self._answer()
            except RayError as error:
                cause = error_message(error)
            except SourceUnavailable as error:
                error.add_note("The other rows are left undone: the same command finishes them.")
                raise
            if self.written.rows - before == plan.unanswered:
                break
            if self.written.rows == before:
                raise ModelError(f"The job cannot go on. {cause}")
            logger.warning("The pipeline failed, and starts again. %s", cause)
            self._make_plan(overwrite=False, retry_errors=False)
        if not self._has_begun and (plan.retried or not (plan.is_recorded or plan.scan.is_limited)):
            self._begin()
        if self.spec.export_to:
            self._progress.phase(f"Writing {self.spec.export_to}")
            export(self.spec.output, self.spec.export_to)

    def verdict(self) -> str | None:
        """Why the job has failed although each row is written, if it has."""
        most = self.spec.max_error_rate
        if most is None:
            return "Every row failed." if self.total.errors == self.total.rows else None
        if (rate := self.total.errors / self.total.rows) > most:
            return f"{rate:.2%} of the rows have an error, over --max-error-rate {most:g}."
        return None

    def _make_plan(self, overwrite: bool, retry_errors: bool) -> None:
        self._check_lease()
        self._writer = self.enter_context(sole_writer(self.spec.output))
        self.plan.compute(overwrite, retry_errors)
        self.total = self.plan.summary  # of the folder

    def _answer(self) -> None:
        plan = self.plan
        spec = self.spec
        expects_errors = spec.max_error_rate == 1 or (
            spec.retry_errors and self.total.rows > self.total.errors
        )
        may_stop = not (expects_errors or self._has_begun)
        first_rows = FirstRows(self.tasks, self._progress, plan.unanswered if may_stop else 0)
        committer = None
        left = plan.unanswered
        with contextlib.closing(self._blocks()) as answered, contextlib.ExitStack() as stack:
            for blocks, rows in first_rows.check(answered):
                if committer is None:  # only now, so a model that cannot start deletes nothing
                    if not self._has_begun:
                        self._begin()
                    number = max(plan.folder.parts, default=-1) + 1
                    committer = stack.enter_context(Committer(self._write, number, self._count))
                committer.add(blocks, rows)
                self._progress.advance(rows)
                if not (left := left - rows):
                    stack.close()  # while the replicas can still recompute a lost block

    def _write(self, number: int, blocks: Sequence[TableRef]) -> "Future[Summary]":
        arguments = (number, blocks, self.plan.schema)
        is_local = not self.spec.output.scheme
        return self.tasks.submit(self._writer.write_blocks, *arguments, is_local=is_local)

    def _count(self, part: Summary) -> None:
        self.written += part
        self.total += part

    def _begin(self) -> None:
        """Prepares the folder for new parts. It can be resumed if a kill interrupts any step."""
        plan = self.plan
        self._check_lease()
        plan.folder.remove(parts=self.spec.overwrite)
        plan.folder.write_record(plan.record)
        is_local = not self.spec.output.scheme
        for dropped in self.tasks.map(self._writer.drop_rows, plan.retried.items(), is_local):
            self.total -= dropped
        self._has_begun = True

    def _connect(self, is_small: bool = False) -> None:
        if self.tasks.on_ray:
            return
        self._progress.phase("Starting Ray" if self._is_embedded else "Joining the Ray cluster")
        if self._is_embedded:
            reduce_background_load()
        store = {"object_store_memory": _SMALL_OBJECT_STORE_BYTES} if is_small else {}
        self.enter_context(silence_core_worker_log())
        self.enter_context(shared_ray.use(self._address, **store))  # type: ignore[arg-type]
        self.tasks.on_ray = True

    def _blocks(self) -> Blocks:
        from foveate.cluster.batch.pipeline import answer_blocks  # Ray Data is slow to import

        plan = self.plan
        scale = self._scale
        options = self._on_this_machine() if self._is_embedded else plan.model.options
        moves_images = plan.reader.has_contents or scale.preprocessors.max_size
        self._connect(is_small=not moves_images and plan.scan.rows <= _SMALL_JOB_ROWS)
        plan.model.pin_for_workers()
        pools = ActorPools(options, scale, plan.unanswered)
        if self._is_embedded:
            check_embedded_gpus(pools.gpus_per_replica * scale.replicas.min_size)
        answers = replace(plan.answers, sampling_params=plan.model.sampling)
        job = JobContext(
            id=uuid.uuid4().hex,
            on_gpus=pools.gpus_per_replica > 0,
            hub=ForwardedEnv.capture({}),
            storage=storage_settings(),
        )
        self._progress.phase(f"Loading the model, for {plan.unanswered:,} rows")
        with self._watching_start(job):
            yield from answer_blocks(plan, pools, answers, job)

    def _on_this_machine(self) -> EngineOptions:
        """Fetches the weights here, where a download has a terminal for its progress."""
        model = self.plan.model
        files = model.files
        if not files.has_weights:
            from foveate.workers.startup import fetch_if_it_fits

            self._progress.phase("Fetching the model")
            files = fetch_if_it_fits(model.options, model.resolve).files
        return replace(model.options, model=str(files.adapter or files.folder), revision=None)

    @contextlib.contextmanager
    def _watching_start(self, job: JobContext) -> Iterator[None]:
        """Starts the progress bar when a replica is ready, so that its rate is the model's."""
        plan = self.plan
        ended = threading.Event()

        def watch() -> None:
            deadline = time.monotonic() + _WARN_AFTER_SECONDS
            while not job.is_ready():
                if ended.wait(0.2):
                    return
                if time.monotonic() > deadline:
                    deadline = float("inf")
                    free = ray.available_resources()
                    logger.warning(
                        "No answers yet: the model is still downloading or loading, or waits for "
                        "the cluster, which has %g GPUs and %g CPUs free.",
                        *(free.get(name, 0) for name in ("GPU", "CPU")),
                    )
            self._progress.start(plan.scan.rows - plan.unanswered, plan.scan.rows)
            while not ended.wait(1):
                self._progress.advance(0)

        thread = threading.Thread(target=watch, name="foveate-progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
