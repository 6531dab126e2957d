"""An engine's client for the node drivers: it holds the leases and makes the calls."""

import contextlib
import hashlib
import logging
import math
import pickle
import threading
import time
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import ActorUnschedulableError, RayActorError, RayError

from foveate.cluster.node.call_result import CallResult
from foveate.cluster.node.driver import NodeDriver
from foveate.cluster.node.env_vars import ForwardedEnv
from foveate.cluster.ray_utils import describe_node, error_message, live_nodes, pinned_to
from foveate.models.errors import ModelError

logger = logging.getLogger(__name__)

NAMESPACE = "foveate"
_CONNECT_SECONDS = 30
_WARN_AFTER_SECONDS = 60
_RELEASE_SECONDS = 10
# Workers inherit their driver's packages, so jobs with different packages cannot share a driver.
_PACKAGE_FIELDS = ("conda", "image_uri", "pip", "py_executable", "py_modules", "uv", "working_dir")


class NodeLost(ModelError):
    """A node or its driver does not respond."""


class Interrupted(Exception):
    """A wait ended because the engine is closing."""


class _Lease(NamedTuple):
    driver: Any
    id: str
    hold_ref: Any  # pending while the lease lasts


class NodeClient(contextlib.AbstractContextManager["NodeClient"]):
    """Only `interrupt` is thread-safe. An `action` is a verb phrase for errors and warnings."""

    def __init__(self) -> None:
        context = ray.get_runtime_context()
        self.local_node: str = context.get_node_id()
        self.logged_warnings: set[str] = set()
        self.deadline = math.inf  # for every wait, on the monotonic clock
        self._job_id = context.get_job_id()
        self._env_vars: dict[str, str] = dict(context.runtime_env.get("env_vars") or {})
        self._forwarded_env = ForwardedEnv.capture(self._env_vars)
        packages = [version("foveate"), *map(context.runtime_env.get, _PACKAGE_FIELDS)]
        self._packages_hash = hashlib.sha256(repr(packages).encode()).hexdigest()[:8]
        self._leases: dict[str, _Lease] = {}  # by node id
        self._interrupted = threading.Event()

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def connected(self) -> bool:
        """Whether the same Ray job still runs. After a shutdown, any call would start a new Ray."""
        if not ray.is_initialized():
            return False
        context = ray.get_runtime_context()
        return context.get_node_id() == self.local_node and context.get_job_id() == self._job_id

    def try_run(
        self, nodes: Sequence[str], action: str, function: Callable[..., object], *arguments: Any
    ) -> list[CallResult]:
        """Runs a function on all the nodes in parallel, with the engine's forwarded variables."""
        call = pickle.dumps((function, *arguments))
        return [pickle.loads(reply) for reply in self._call(nodes, action, "run", call)]

    def run(
        self, nodes: Sequence[str], action: str, function: Callable[..., object], *arguments: Any
    ) -> list[Any]:
        """Like `try_run`, but returns the values and raises the first error."""
        return [
            result.unwrap(describe_node(node), self.logged_warnings)
            for node, result in zip(
                nodes, self.try_run(nodes, action, function, *arguments), strict=True
            )
        ]

    def reserve(self, bundles: list[dict[str, float]]) -> Any:
        """Returns a new placement group."""
        return self._call([self.local_node], "reserve devices", "reserve", bundles)[0]

    def spawn(self, node: str, modules: Path | None, options: Mapping[str, Any]) -> Any:
        """Returns the handle of a new `Worker`, which has these actor options."""
        return self._call([node], "spawn a worker", "spawn", self._env_vars, modules, options)[0]

    def kill_workers(self) -> None:
        self._clean_up("kill_workers", self._leases.values())

    def release(self, keep: Collection[str] = ()) -> None:
        """Ends the leases, and with them the workers and the placement group."""
        nodes = [node for node in self._leases if node not in keep]
        self._clean_up("release", [self._leases.pop(node) for node in nodes])

    def interrupt(self) -> None:
        self._interrupted.set()

    def sleep(self, seconds: float) -> None:
        if self._interrupted.wait(seconds):
            raise Interrupted

    def wait_any(self, refs: list[Any], action: str) -> Any:
        """Returns the first ready ref. There is no default deadline: a download may take hours."""
        next_warning = time.monotonic() + _WARN_AFTER_SECONDS
        while not (ready := ray.wait(refs, timeout=0.2)[0]):
            self.sleep(0)
            if time.monotonic() > self.deadline:
                raise ModelError(
                    f"The cluster took too long to {action}: let the nodes reach each other on all "
                    "TCP ports, or set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
                )
            if time.monotonic() > next_warning:
                logger.warning("Still waiting for the cluster to %s.", action)
                next_warning += 5 * _WARN_AFTER_SECONDS
        return ready[0]

    def _call(self, nodes: Sequence[str], action: str, method: str, *arguments: Any) -> list[Any]:
        self._connect(nodes)
        leases = [self._leases[node] for node in nodes]
        refs = [getattr(lease.driver, method).remote(lease.id, *arguments) for lease in leases]
        return [self._get(node, ref, action) for node, ref in zip(nodes, refs, strict=True)]

    def _get(self, node: str, ref: Any, action: str) -> Any:
        try:
            return ray.get(self.wait_any([ref], action))
        except (RayActorError, ActorUnschedulableError) as error:
            raise NodeLost(
                f"The driver on {describe_node(node)} could not {action}: {error_message(error)} "
                "Check that the node is up, and that Foveate is installed on it."
            ) from None

    def _clean_up(self, method: str, leases: Collection[_Lease]) -> None:
        """Ignores errors, since the workers of a dead driver have died with it."""
        if leases and self.connected:
            with contextlib.suppress(RayError):
                refs = [getattr(lease.driver, method).remote(lease.id) for lease in leases]
                ray.wait(refs, num_returns=len(refs), timeout=_RELEASE_SECONDS)

    def _connect(self, nodes: Sequence[str]) -> None:
        self._leases = {
            node: lease
            for node, lease in self._leases.items()
            if not ray.wait([lease.hold_ref], timeout=0)[0]  # ready if the driver has died
        }
        drivers = {node: self._get_driver(node) for node in nodes if node not in self._leases}
        for node, driver in drivers.items():
            deadline = time.monotonic() + _CONNECT_SECONDS
            while not self._open_lease(node, driver, last_try=time.monotonic() > deadline):
                self.sleep(0.2)
                driver = self._get_driver(node)

    def _open_lease(self, node: str, driver: Any, last_try: bool) -> bool:
        """Returns False if the driver is exiting or has just exited."""
        lease_id = uuid.uuid4().hex
        self._leases[node] = _Lease(driver, lease_id, driver.hold.remote(lease_id))
        opened = driver.open.remote(lease_id, [self._leases[node].hold_ref], self._forwarded_env)
        try:
            if self._get(node, opened, "start"):
                return True
        except NodeLost:
            if last_try or node not in live_nodes():
                raise
        del self._leases[node]
        return False

    def _get_driver(self, node: str) -> Any:
        actor_class = ray.remote(NodeDriver).options(
            name=f"driver-{node}-{self._packages_hash}",
            namespace=NAMESPACE,
            num_cpus=0,
            lifetime="detached",
            get_if_exists=True,
            **pinned_to(node),
        )
        return actor_class.remote()
