"""Each deployment's state, derived from Ray Serve's status."""

import asyncio
import contextlib
import time
from typing import Any, Literal, NamedTuple

from ray import serve

from foveate.cluster.ray_compat import SERVE_START_FAILED, SERVE_UNSCHEDULABLE, message_in_traceback
from foveate.models.errors import ModelError

_CACHE_SECONDS = 0.5
_WAIT_SECONDS = 0.5  # so that `/health` answers within a second
_FIRST_WAIT_SECONDS = 2


class DeploymentState(NamedTuple):
    """A model that is `asleep` has scaled to zero, and a request scales it up."""

    name: Literal["ready", "asleep", "waking", "starting", "failed"] = "starting"
    replicas: int = 0
    cause: str = ""

    @property
    def can_answer(self) -> bool:
        return self.name in ("ready", "asleep", "waking")


def read_states(application: str) -> dict[str, DeploymentState]:
    """Returns the states by deployment name."""
    status = serve.status().applications.get(application)
    deployments = status.deployments if status else {}
    return {name: _state_of(deployment) for name, deployment in deployments.items()}


def _state_of(deployment: Any) -> DeploymentState:
    if running := deployment.replica_states.get("RUNNING"):
        return DeploymentState("ready", running)
    if deployment.status == "DEPLOY_FAILED" or SERVE_START_FAILED in deployment.message:
        cause = message_in_traceback(deployment.message, ModelError, ValueError)
        return DeploymentState("failed", cause=cause or "Serve gives no cause.")
    is_starting = deployment.replica_states.get("STARTING")
    if deployment.status in ("HEALTHY", "DOWNSCALING") and not is_starting:
        return DeploymentState("asleep")
    if SERVE_UNSCHEDULABLE in deployment.message:
        return DeploymentState("starting", cause=deployment.message)
    return DeploymentState("waking" if deployment.status == "UPSCALING" else "starting")


class DeploymentStateCache:
    """Lets the callers on one event loop share a single query to Serve's controller."""

    def __init__(self) -> None:
        self._states: dict[str, DeploymentState] = {}
        self._expiry = 0.0
        self._query: asyncio.Task[None] | None = None
        self._deadline = 0.0  # of waiting for that query

    async def get(self, deployment: str) -> DeploymentState:
        """Returns the last known state while the controller is down, as replicas keep serving."""
        now = time.monotonic()
        if self._query is None and now > self._expiry:
            self._query = asyncio.create_task(self._refresh())
            self._deadline = now + (_WAIT_SECONDS if self._states else _FIRST_WAIT_SECONDS)
        if self._query is not None and now < self._deadline:
            await asyncio.wait([self._query], timeout=self._deadline - now)
        return self._states.get(deployment, DeploymentState())

    async def _refresh(self) -> None:
        with contextlib.suppress(Exception):
            application = serve.get_replica_context().app_name
            self._states = await asyncio.to_thread(read_states, application)
        self._expiry = time.monotonic() + _CACHE_SECONDS
        self._query = None
