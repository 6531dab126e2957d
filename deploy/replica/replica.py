"""One copy of a model: a Serve replica around an engine."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import replace

from foveate.cluster.node.env_vars import ForwardedEnv
from foveate.deploy.messages import OutputDelta, ReplicaRequest, RequestId
from foveate.deploy.metrics.reports import EngineReport, keep_reporting
from foveate.deploy.protocol.errors import ApiError
from foveate.deploy.replica.streaming import updates_of
from foveate.processors.errors import RequestError
from foveate.processors.layout import PromptSize
from foveate.processors.prompts import Chat
from foveate.workers.config.options import EngineOptions
from foveate.workers.config.sampling_params import with_overrides
from foveate.workers.engine.request_handle import RequestHandle
from foveate.workers.executor import EngineStopped
from foveate.workers.memory.machine import usable_cores

logger = logging.getLogger(__name__)

# A chunk takes a few milliseconds of CPU on its way through Ray, so tokens travel in groups. On a
# small machine that time is the model's.
_CHUNK_SECONDS = 0.1 if usable_cores() <= 4 else 0.025
_CHUNKS_A_SECOND = 400


class ModelReplica:
    """Its methods return an `ApiError` and do not raise it, or Serve would log the request."""

    def __init__(
        self,
        name: str,
        options: EngineOptions,
        is_seeded: bool,
        trusts_mm_kwargs: bool,
        settings: ForwardedEnv | None,
    ) -> None:
        if settings is not None:
            settings.apply()
        from foveate.cluster.launch import start_engine

        if not is_seeded:  # or all replicas would draw the same numbers
            options = replace(options, seed=secrets.randbits(63))
        self._name, self._engine = name, start_engine(options)
        self._takes_mm_kwargs = trusts_mm_kwargs or self._engine.is_native
        self._streams = 0
        self._jobs: dict[RequestId, list[RequestHandle]] = {}
        self._reporting = asyncio.ensure_future(keep_reporting(self._report, self._abandon))

    async def check_health(self) -> None:
        self._engine.check()

    def __del__(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.close()

    async def generate(self, job: ReplicaRequest) -> AsyncIterator[OutputDelta | ApiError]:
        engine, waited = self._engine, max(0.0, time.time() - job.arrived)
        handles: list[RequestHandle] = []
        self._jobs[job.id] = handles
        self._streams += job.stream
        try:
            self._check(job)
            try:
                params = with_overrides(engine.default_params, job.sampling)
            except ValueError as error:
                raise RequestError(str(error)) from None
            for prompt in job.prompts:
                handles.append(engine.submit(prompt, params, waited))
            updates = updates_of(handles, job, params.n, engine.token_bytes, self._pause)
            async with contextlib.aclosing(updates):
                async for update in updates:
                    yield update
        except (RequestError, RuntimeError) as error:
            yield _for_client(error)
        finally:  # also when the client hangs up
            self._streams -= job.stream
            self._abandon(job.id)

    async def measure(
        self, job: ReplicaRequest
    ) -> AsyncIterator[tuple[PromptSize, int] | ApiError]:
        try:
            self._check(job)
            size = await asyncio.to_thread(self._engine.measure, job.prompts[0])
            yield size, self._engine.max_model_len
        except RequestError as error:
            yield _for_client(error)

    def _abandon(self, job: RequestId) -> None:
        for handle in self._jobs.pop(job, ()):
            if not handle.output.finished:
                self._engine.abort(handle)

    def _check(self, job: ReplicaRequest) -> None:
        chat = job.prompts[0]
        if isinstance(chat, Chat) and chat.mm_processor_kwargs and not self._takes_mm_kwargs:
            raise RequestError(
                "This model's own processor sets no limits on mm_processor_kwargs: leave them "
                "out, or start the server with --trust-request-mm-kwargs."
            )

    def _pause(self) -> float:
        return max(_CHUNK_SECONDS, self._streams / _CHUNKS_A_SECOND)

    def _report(self) -> EngineReport:
        engine = self._engine
        return EngineReport(self._name, engine.max_model_len, engine.stats(), list(self._jobs))


def _for_client(error: Exception) -> ApiError:
    if isinstance(error, RequestError):
        is_long = "max_model_len" in str(error)
        return ApiError(400, str(error), code="context_length_exceeded" if is_long else None)
    if isinstance(error, EngineStopped):
        return ApiError(503, f"{error} Its replica is being replaced: try again.")
    logger.error("A request failed: %s", error)
    return ApiError(500, str(error))
