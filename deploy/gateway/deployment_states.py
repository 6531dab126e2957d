"""Each deployment's state, derived from Ray Serve's status."""

import asyncio
import time
from typing import Any, Literal, NamedTuple

from ray import serve

from foveate.cluster.ray_compat import SERVE_START_FAILED, SERVE_UNSCHEDULABLE, message_in_traceback
from foveate.models.errors import ModelError

_CACHE_SECONDS = 0.5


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
        self._lock = asyncio.Lock()
        self._states: dict[str, DeploymentState] = {}
        self._expiry = 0.0
        self._query: asyncio.Future[dict[str, DeploymentState]] | None = None

    async def get(self, deployment: str) -> DeploymentState:
        """Returns the last known state while the controller is down, as replicas keep serving."""
        async with self._lock:
            if time.monotonic() > self._expiry:
                self._query = self._query or asyncio.ensure_future(
                    asyncio.to_thread(read_states, serve.get_replica_context().app_name)
                )
                if (await asyncio.wait([self._query], timeout=2))[0]:
                    if self._query.exception() is None:
                        self._states = self._query.result()
                    self._query = None
                self._expiry = time.monotonic() + _CACHE_SECONDS
        return self._states.get(deployment, DeploymentState())
