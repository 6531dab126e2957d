"""The gateway's view of one model: its admission queue, its state, and calls to its replicas."""

import asyncio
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
_ATTEMPTS = 2  # a request that kills its replica must not kill them all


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

    async def state(self) -> DeploymentState:
        return await self._states.get(self._handle.deployment_name)

    async def call(self, method: str, request: ReplicaRequest) -> AsyncGenerator[Any, None]:
        """Yields a replica's replies. If the replica dies before the first, retries on another."""
        handle = self._handle.options(method_name=method, stream=True)
        for attempts_left in reversed(range(_ATTEMPTS)):
            has_replied = False
            response: Any = handle.remote(request)
            try:
                reply = await self._first_reply(response)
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

    async def _first_reply(self, response: Any) -> Any:
        """Gives up if the model has no replica, since Serve would queue the request forever."""
        first = asyncio.ensure_future(anext(response, None))
        last_seen = time.monotonic()
        try:
            while not (await asyncio.wait([first], timeout=_POLL_SECONDS))[0]:
                state = await self.state()
                last_seen = time.monotonic() if state.replicas else last_seen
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
