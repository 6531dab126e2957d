"""The gateway's view of one model: its admission queue, its state, and calls to its replicas."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncGenerator
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from foveate.deploy.config import ServedModelConfig, ServerConfig
from foveate.deploy.gateway.admission import AdmissionQueue
from foveate.deploy.gateway.deployment_states import DeploymentState, DeploymentStateCache
from foveate.deploy.messages import REPLICA_LOST, ReplicaRequest
from foveate.deploy.protocol.errors import ApiError

_POLL_SECONDS = 3  # between checks that the model has a replica, while a request has no reply
_SPARE_CALLS = 8  # for each replica, so that a free place is filled at once
_ATTEMPTS = 2  # a request that kills its replica must not kill them all


def _max_calls(config: ServedModelConfig) -> int:
    """Further requests wait in the gateway, where waiting and cancelling cost far less.

    Serve's autoscaler sees only the calls, so there must be enough to reach `max_replicas`.
    """
    target = (config.autoscaling and config.autoscaling.target_ongoing_requests) or 0
    per_replica = max(config.max_requests_per_replica, math.ceil(2 * target))
    return config.max_replicas * (per_replica + _SPARE_CALLS)


class ServedModel:
    def __init__(
        self,
        config: ServedModelConfig,
        server: ServerConfig,
        handle: DeploymentHandle[Any],
        states: DeploymentStateCache,
    ) -> None:
        self.config = config
        self.name = config.names[0]
        self.queue = AdmissionQueue(self.name, config.max_requests, server.max_queued_bytes)
        self._handle = handle
        self._states = states
        self._start_timeout = server.start_timeout
        self._replica_seen_at = 0.0
        self._calls = asyncio.Semaphore(_max_calls(config))

    async def state(self) -> DeploymentState:
        return await self._states.get(self._handle.deployment_name)

    async def call(self, method: str, request: ReplicaRequest) -> AsyncGenerator[Any, None]:
        """Yields a replica's replies. If the replica dies before the first, retries on another."""
        arrived = time.monotonic()
        async with (
            self._calls,
            contextlib.aclosing(self._call(method, request, arrived)) as replies,
        ):
            async for reply in replies:
                yield reply

    async def _call(
        self, method: str, request: ReplicaRequest, arrived: float
    ) -> AsyncGenerator[Any, None]:
        handle = self._handle.options(method_name=method, stream=True)
        for attempts_left in reversed(range(_ATTEMPTS)):
            has_replied = False
            response: Any = handle.remote(request)
            try:
                reply = await self._first_reply(response, arrived)
                while reply is not None:
                    if isinstance(reply, ApiError):
                        raise reply
                    has_replied = True
                    yield reply
                    reply = await anext(response, None)
                return
            except RayActorError:
                if has_replied or not attempts_left:
                    raise ApiError(
                        503, f"A replica of {self.name} died: try again.", code=REPLICA_LOST
                    ) from None
            except ApiError as error:
                if has_replied or not attempts_left or error.code != REPLICA_LOST:
                    raise
            except DeploymentUnavailableError:
                raise self._unavailable(await self.state()) from None
            finally:
                response.cancel()
            arrived = time.monotonic()

    async def _first_reply(self, response: Any, arrived: float) -> Any:
        """Gives up if the model has no replica, since Serve would queue the request forever."""
        first = asyncio.ensure_future(anext(response, None))
        try:
            while not (await asyncio.wait([first], timeout=_POLL_SECONDS))[0]:
                state = await self.state()
                if state.replicas:
                    self._replica_seen_at = time.monotonic()
                last_seen = max(arrived, self._replica_seen_at)
                if state.name == "failed" or time.monotonic() - last_seen > self._start_timeout:
                    raise self._unavailable(state)
            return first.result()
        finally:
            first.cancel()
            # Serve turns the cancellation into its own error, which asyncio logs if it is unread.
            first.add_done_callback(lambda done: done.cancelled() or done.exception())

    def _unavailable(self, state: DeploymentState) -> ApiError:
        problem = "could not start" if state.name == "failed" else "has no replica yet"
        message = f"The model {self.name} {problem}. {state.cause or 'Try again later.'}"
        return ApiError(503, message, "model", "model_unavailable")
