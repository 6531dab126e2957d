"""A Serve replica that runs one engine."""

import asyncio
import contextlib
import copy
import logging
import secrets
import sys
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future, InvalidStateError
from dataclasses import replace
from typing import cast

from foveate.cluster.node.env_vars import ForwardedEnv
from foveate.deploy.messages import (
    GIL_SWITCH_SECONDS,
    REPLICA_LOST,
    OutputDelta,
    ReplicaRequest,
    RequestId,
)
from foveate.deploy.metrics.reports import EngineReport, report_forever
from foveate.deploy.protocol.errors import ApiError
from foveate.deploy.relay import DeltaSender, broadcast_to_gateways
from foveate.deploy.replica.orphans import abort_orphans_forever
from foveate.deploy.replica.streaming import StreamPacer, stream_deltas
from foveate.processors.errors import ErrorCode, RequestError, preprocessing_failure
from foveate.processors.layout import PromptSize
from foveate.processors.prompts import Chat
from foveate.workers.config.options import EngineOptions
from foveate.workers.config.sampling_params import with_overrides
from foveate.workers.engine.input_threads import InputThreads
from foveate.workers.engine.request_handle import RequestHandle
from foveate.workers.executor import EngineStopped

logger = logging.getLogger(__name__)


class ModelReplica:
    """The methods yield an `ApiError` instead of raising it, or Serve would log the request."""

    def __init__(
        self,
        name: str,
        options: EngineOptions,
        is_seeded: bool,
        trusts_mm_kwargs: bool,
        env: ForwardedEnv | None,
    ) -> None:
        if env is not None:
            env.apply()
        # Imported after `apply`, since huggingface_hub reads its variables on import.
        from foveate.cluster.launch import start_engine

        if not is_seeded:  # or all replicas would sample the same random numbers
            options = replace(options, seed=secrets.randbits(63))
        sys.setswitchinterval(GIL_SWITCH_SECONDS)
        self._name = name
        self._engine = start_engine(options)
        self._allows_mm_kwargs = trusts_mm_kwargs or self._engine.is_native
        self._measure_threads = InputThreads(1)  # not the engine's, which wait while it is full
        self._pacer = StreamPacer(DeltaSender(broadcast_to_gateways()))
        self._handles: dict[RequestId, list[RequestHandle]] = {}
        self._report_task = asyncio.ensure_future(report_forever(self._make_report, self._abort))
        self._orphan_task = asyncio.ensure_future(abort_orphans_forever(self._handles, self._abort))

    async def check_health(self) -> None:
        self._engine.check()

    def __del__(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.close()

    async def generate(self, request: ReplicaRequest) -> AsyncIterator[OutputDelta | ApiError]:
        waited = max(0.0, time.time() - request.arrival_time)
        handles: list[RequestHandle] = []
        self._handles[request.id] = handles
        self._pacer.num_streams += request.stream
        try:
            self._check_mm_kwargs(request)
            try:
                params = with_overrides(self._engine.default_params, request.sampling)
            except ValueError as error:
                raise RequestError(str(error)) from None
            for prompt in request.prompts:
                handles.append(
                    self._engine.submit(prompt, params, waited, len(request.prompts), request.lora)
                )
            deltas = stream_deltas(
                handles, request, params.n, self._engine.token_bytes, self._pacer
            )
            async with contextlib.aclosing(deltas):
                async for delta in deltas:
                    yield delta
        except (RequestError, RuntimeError) as error:
            yield _to_api_error(error)
        finally:  # also when the client disconnects
            self._pacer.num_streams -= request.stream
            self._abort(request.id)

    async def measure(
        self, request: ReplicaRequest
    ) -> AsyncIterator[tuple[PromptSize, int] | ApiError]:
        size: Future[PromptSize] = Future()

        def run() -> None:
            measure = self._engine.processor.measure
            max_tokens = request.sampling.get("max_tokens", self._engine.default_params.max_tokens)
            with contextlib.suppress(InvalidStateError):  # the client has gone
                try:
                    size.set_result(
                        measure(request.prompts[0], request.return_previews, max_tokens)
                    )
                except Exception as error:
                    size.set_exception(copy.copy(preprocessing_failure(error)))

        try:
            self._check_mm_kwargs(request)
            self._measure_threads.add(size, run)
            yield await asyncio.wrap_future(size), self._engine.max_model_len
        except (RequestError, RuntimeError) as error:
            yield _to_api_error(error)
        finally:
            size.cancel()

    async def detokenize(self, request: ReplicaRequest) -> AsyncIterator[str | ApiError]:
        token_ids = cast(dict[str, list[int]], request.prompts[0])["prompt_token_ids"]
        try:
            yield await asyncio.to_thread(self._engine.detokenize, token_ids)
        except RequestError as error:
            yield _to_api_error(error)

    def _abort(self, request_id: RequestId) -> None:
        for handle in self._handles.pop(request_id, ()):
            if not handle.output.finished:
                self._engine.abort(handle)

    def _check_mm_kwargs(self, request: ReplicaRequest) -> None:
        chat = request.prompts[0]
        if isinstance(chat, Chat) and chat.mm_processor_kwargs and not self._allows_mm_kwargs:
            raise RequestError(
                "This model's own processor sets no limits on mm_processor_kwargs: leave them "
                "out, or start the server with --trust-request-mm-kwargs."
            )

    def _make_report(self) -> EngineReport:
        return EngineReport(
            self._name, self._engine.max_model_len, self._engine.stats(), list(self._handles)
        )


def _to_api_error(error: Exception) -> ApiError:
    if isinstance(error, RequestError):
        too_long = error.code is ErrorCode.PROMPT_TOO_LONG
        return ApiError(400, str(error), code="context_length_exceeded" if too_long else None)
    if isinstance(error, EngineStopped):
        return ApiError(
            503, f"{error} Its replica is being replaced: try again.", code=REPLICA_LOST
        )
    logger.error("A request failed: %s", error)
    return ApiError(500, str(error))
