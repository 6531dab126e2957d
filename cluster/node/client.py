"""An engine's side of the node drivers: its leases, and what it asks of each node."""

import contextlib
import hashlib
import logging
import math
import pickle
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from foveate.cluster.node.call_result import CallResult
from foveate.cluster.node.driver import NodeDriver
from foveate.cluster.node.env_vars import ForwardedEnv
from foveate.cluster.ray_utils import describe_node, error_message, live_nodes, pinned_to
from foveate.models.errors import ModelError

logger = logging.getLogger(__name__)

NAMESPACE = "foveate"
_CONNECT_SECONDS = 30
_PATIENCE_SECONDS = 60  # after which a wait says what it is for
_RELEASE_SECONDS = 10
# A driver's workers get its packages, so jobs that bring different ones cannot share it.
_PACKAGE_FIELDS = ("conda", "image_uri", "pip", "py_executable", "py_modules", "uv", "working_dir")


class NodeLost(ModelError):
    """A node or its driver does not answer."""


class Interrupted(Exception):
    """The engine is closing."""


class NodeClient:
    """For one thread's use, but for `interrupt`."""

    def __init__(self) -> None:
        context = ray.get_runtime_context()
        self.local_node: str = context.get_node_id()
        self.logged_warnings: set[str] = set()
        self._job = context.get_job_id()
        self._stated: dict[str, str] = dict(context.runtime_env.get("env_vars") or {})
        self._settings = ForwardedEnv.capture(self._stated)
        packages = [version("foveate"), *map(context.runtime_env.get, _PACKAGE_FIELDS)]
        self._flavour = hashlib.sha256(repr(packages).encode()).hexdigest()[:8]
        self._leases: dict[str, tuple[Any, str, Any]] = {}  # driver, lease and its pending result
        self._interrupted = threading.Event()
        self._deadline = math.inf

    @property
    def connected(self) -> bool:
        """Once Ray has shut down, any call into it would start another."""
        if not ray.is_initialized():
            return False
        context = ray.get_runtime_context()
        return (context.get_node_id(), context.get_job_id()) == (self.local_node, self._job)

    def outcomes(
        self, nodes: Sequence[str], doing: str, function: Callable[..., object], *arguments: Any
    ) -> list[CallResult]:
        """Runs a function on each of the nodes at once, with the engine's settings."""
        call = pickle.dumps((function, *arguments))
        replies = self._ask(nodes, doing, "run", call)
        return [pickle.loads(reply) for reply in replies]

    def run(
        self, nodes: Sequence[str], doing: str, function: Callable[..., object], *arguments: Any
    ) -> list[Any]:
        outcomes = zip(nodes, self.outcomes(nodes, doing, function, *arguments), strict=True)
        return [
            outcome.unwrap(describe_node(node), self.logged_warnings) for node, outcome in outcomes
        ]

    def reserve(self, bundles: list[dict[str, float]]) -> Any:
        return self._ask([self.local_node], "reserve devices", "reserve", bundles)[0]

    def spawn(self, node: str, modules: Path | None, place: Mapping[str, Any]) -> Any:
        return self._ask([node], "spawn a worker", "spawn", self._stated, modules, place)[0]

    def kill_workers(self) -> None:
        """Kills every worker of this engine."""
        self._tell("kill_workers", list(self._leases))

    def release(self, keep: Collection[str] = ()) -> None:
        nodes = [node for node in self._leases if node not in keep]
        self._tell("release", nodes)
        for node in nodes:
            del self._leases[node]

    def interrupt(self) -> None:
        self._interrupted.set()

    def sleep(self, seconds: float) -> None:
        if self._interrupted.wait(seconds):
            raise Interrupted

    @contextlib.contextmanager
    def limited(self, seconds: float) -> Iterator[None]:
        self._deadline = time.monotonic() + seconds
        try:
            yield
        finally:
            self._deadline = math.inf

    def first_of(self, pending: Collection[Any], doing: str) -> Any:
        """The first result that is ready. A download may take hours, so by default it waits on."""
        due = time.monotonic() + _PATIENCE_SECONDS
        while not (ready := ray.wait(list(pending), timeout=0.2)[0]):
            self.sleep(0)
            if time.monotonic() > self._deadline:
                raise ModelError(
                    f"The cluster took too long to {doing}: let the nodes reach each other on all "
                    "TCP ports, or set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
                )
            if time.monotonic() > due:
                logger.warning("Still waiting for the cluster to %s.", doing)
                due += 5 * _PATIENCE_SECONDS
        return ready[0]

    def _ask(self, nodes: Sequence[str], doing: str, method: str, *arguments: Any) -> list[Any]:
        self._connect(nodes)
        leases = [self._leases[node] for node in nodes]
        calls = [getattr(driver, method).remote(lease, *arguments) for driver, lease, _ in leases]
        return [self._get(node, call, doing) for node, call in zip(nodes, calls, strict=True)]

    def _get(self, node: str, call: Any, doing: str) -> Any:
        try:
            return ray.get(self.first_of([call], doing))
        except (RayActorError, ray.exceptions.ActorUnschedulableError) as error:
            raise NodeLost(
                f"The driver on {describe_node(node)} could not {doing}: {error_message(error)} "
                "Check that the node is up, and that Foveate is installed on it."
            ) from None

    def _tell(self, method: str, nodes: Sequence[str]) -> None:
        """A driver that does not answer has taken its workers along."""
        if nodes and self.connected:
            with contextlib.suppress(RayError):
                leases = [self._leases[node] for node in nodes]
                calls = [getattr(driver, method).remote(lease) for driver, lease, _ in leases]
                ray.wait(calls, num_returns=len(calls), timeout=_RELEASE_SECONDS)

    def _connect(self, nodes: Sequence[str]) -> None:
        for node, (_, _, held) in list(self._leases.items()):
            if ray.wait([held], timeout=0)[0]:  # its driver died
                del self._leases[node]
        drivers = {node: self._driver(node) for node in nodes if node not in self._leases}
        for node, driver in drivers.items():
            deadline = time.monotonic() + _CONNECT_SECONDS
            while not self._open(node, driver, last_try=time.monotonic() > deadline):
                self.sleep(0.2)
                driver = self._driver(node)

    def _open(self, node: str, driver: Any, last_try: bool) -> bool:
        """The driver may be leaving at this very moment."""
        lease = uuid.uuid4().hex
        held = driver.hold.remote(lease)
        self._leases[node] = (driver, lease, held)
        try:
            if self._get(node, driver.open.remote(lease, [held], self._settings), "start"):
                return True
        except NodeLost:
            if last_try or node not in live_nodes():
                raise
        del self._leases[node]
        return False

    def _driver(self, node: str) -> Any:
        options = {"name": f"driver-{node}-{self._flavour}", "namespace": NAMESPACE, "num_cpus": 0}
        shared = {"lifetime": "detached", "get_if_exists": True}
        return ray.remote(NodeDriver).options(**options, **shared, **pinned_to(node)).remote()
