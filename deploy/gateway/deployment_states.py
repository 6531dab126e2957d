"""What Ray Serve says about each model's replicas."""

import asyncio
import re
import time
from typing import Literal, NamedTuple

from ray import serve

_FRESH_SECONDS = 0.5


class DeploymentState(NamedTuple):
    """A model that is `asleep` has scaled to zero, and a request wakes it."""

    name: Literal["ready", "asleep", "waking", "starting", "failed"] = "starting"
    replicas: int = 0
    cause: str = ""

    @property
    def can_answer(self) -> bool:
        return self.name in ("ready", "asleep", "waking")


def read_states(application: str) -> dict[str, DeploymentState]:
    """By deployment."""
    own = serve.status().applications.get(application)
    states = {}
    for name, deployment in own.deployments.items() if own else ():
        counts = {str(getattr(k, "value", k)): n for k, n in deployment.replica_states.items()}
        running = counts.get("RUNNING", 0)
        if running:
            states[name] = DeploymentState("ready", running)
        elif deployment.status == "DEPLOY_FAILED" or "failed to start" in deployment.message:
            states[name] = DeploymentState("failed", cause=_cause(deployment.message))
        elif deployment.status in ("HEALTHY", "DOWNSCALING") and not counts.get("STARTING"):
            states[name] = DeploymentState("asleep")
        else:
            is_stuck = "to be scheduled" in deployment.message
            is_waking = deployment.status == "UPSCALING" and not is_stuck
            states[name] = DeploymentState(
                "waking" if is_waking else "starting", 0, deployment.message * is_stuck
            )
    return states


def _cause(message: str) -> str:
    """Serve puts the error after its traceback."""
    last = re.sub(r"\x1b\[\d+m", "", message).strip().splitlines() or ["Serve gives no cause."]
    return re.sub(r"^[\w.]*\b(Model|Value)Error: ", "", last[-1].strip())


class DeploymentStateCache:
    """For an event loop. Many callers share one question to Serve's controller."""

    def __init__(self, application: str) -> None:
        self._application, self._lock = application, asyncio.Lock()
        self._known: dict[str, DeploymentState] = {}
        self._due = 0.0
        self._reading: asyncio.Future[dict[str, DeploymentState]] | None = None

    async def of(self, deployment: str) -> DeploymentState:
        """While the controller is away, replicas go on serving, so the last answer stands."""
        async with self._lock:
            if time.monotonic() > self._due:
                self._reading = self._reading or asyncio.ensure_future(
                    asyncio.to_thread(read_states, self._application)
                )
                if (await asyncio.wait([self._reading], timeout=2))[0]:
                    if self._reading.exception() is None:
                        self._known = self._reading.result()
                    self._reading = None
                self._due = time.monotonic() + _FRESH_SECONDS
        return self._known.get(deployment, DeploymentState())
