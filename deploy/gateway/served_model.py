"""The gateway's side of one model: its queue, its state, and calls to its replicas."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from foveate.deploy.config import ModelConfig, ServerConfig
from foveate.deploy.gateway.admission import AdmissionQueue
from foveate.deploy.gateway.deployment_states import DeploymentState, DeploymentStateCache
from foveate.deploy.messages import ReplicaRequest
from foveate.deploy.protocol.errors import ApiError

_LOOK_SECONDS = 3  # between looks at whether a silent model has any replica
_ATTEMPTS = 2  # a request that kills its replica must not kill them all


class ServedModel:
    def __init__(
        self,
        config: ModelConfig,
        server: ServerConfig,
        handle: DeploymentHandle[Any],
        states: DeploymentStateCache,
    ) -> None:
        self.config, self.name = config, config.names[0]
        self.queue = AdmissionQueue(self.name, config.max_requests, server.max_queued_bytes)
        self._handle, self._states, self._start_timeout = handle, states, server.start_timeout

    async def state(self) -> DeploymentState:
        return await self._states.of(self._handle.deployment_name)

    async def ask(
        self, method: str, job: ReplicaRequest, key: str | None
    ) -> AsyncGenerator[Any, None]:
        """Yields the replica's replies. If it dies before the first, another is asked."""
        handle = self._handle.options(method_name=method, stream=True, session_id=key or "")
        for attempts_left in reversed(range(_ATTEMPTS)):
            has_replied = False
            try:
                async with contextlib.aclosing(self._replies(handle.remote(job))) as replies:
                    async for reply in replies:
                        has_replied = True
                        yield reply
                return
            except _ReplicaLost as error:
                if has_replied or not attempts_left:
                    raise ApiError(503, str(error), code="replica_lost") from None

    async def _replies(self, response: Any) -> AsyncGenerator[Any, None]:
        try:
            reply = await self._first(response)
            while reply is not None:
                if isinstance(reply, ApiError):
                    raise _ReplicaLost(reply.message) if reply.status == 503 else reply
                yield reply
                reply = await anext(response, None)
        except RayActorError:
            raise _ReplicaLost(f"A replica of {self.name} died: try again.") from None
        except DeploymentUnavailableError:
            raise self._unavailable(await self.state()) from None
        finally:
            response.cancel()

    async def _first(self, response: Any) -> Any:
        """Serve would hold a request for ever, for a model that has no replica."""
        first, last_seen = asyncio.ensure_future(anext(response, None)), time.monotonic()
        try:
            while not (await asyncio.wait([first], timeout=_LOOK_SECONDS))[0]:
                state = await self.state()
                last_seen = time.monotonic() if state.replicas else last_seen
                if state.name == "failed" or time.monotonic() - last_seen > self._start_timeout:
                    raise self._unavailable(state)
            return first.result()
        finally:
            first.cancel()
            # Serve turns that into an error of its own, which asyncio would log if left unread.
            first.add_done_callback(lambda done: done.cancelled() or done.exception())

    def _unavailable(self, state: DeploymentState) -> ApiError:
        what = "could not start" if state.name == "failed" else "has no replica yet"
        message = f"The model {self.name} {what}. {state.cause or 'Try again later.'}"
        return ApiError(503, message, "model", "model_unavailable")


class _ReplicaLost(Exception):
    pass
