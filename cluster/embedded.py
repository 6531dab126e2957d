"""A Ray of our own, for a user who named no cluster: on loopback, and contacting nothing."""

import contextlib
import logging
import os
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import psutil

from foveate.models.errors import ModelError

_CONNECT_SECONDS = 10
_QUIET_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name this works on Linux too. Without it Ray listens on the LAN address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Under `uv run`, Ray would upload the working directory and build a second environment.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# With its defaults, which suit a cluster that changes, Ray's housekeeping takes a fifth of a core.
_FRUGAL_ENVIRONMENT = {
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_worker_niceness": "0",  # or the models would give way to every other program
    # With no dashboard, nothing reads Ray's own metrics and events.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Ray's, about itself
}


def reduce_background_load() -> None:
    """For a command whose embedded Ray shares its cores with the models."""
    for name, value in _FRUGAL_ENVIRONMENT.items():
        os.environ.setdefault(name, value)


@contextlib.contextmanager
def quiet_ray() -> Iterator[None]:
    """Ray nodes that are started within this stay on loopback and make no outside request."""
    os.environ.update(_QUIET_ENVIRONMENT)
    from ray._private import node, ray_constants

    # Ray reads these on import, which may have happened already.
    ray_constants.ENABLE_RAY_CLUSTER = False
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    # The API server asks the clouds' metadata addresses where it runs, before it looks at the
    # opt-out, and even with no dashboard. Core, Data and Serve all work without it.
    with mock.patch.object(node.Node, "start_api_server"):
        yield


@contextlib.contextmanager
def silence_core_worker_log() -> Iterator[None]:
    """Ray Data makes the C++ client log an error, which needs no action, for every actor pool."""
    from ray._private import worker

    def connect(*arguments: Any, _connect: Any = worker.connect, **options: Any) -> Any:
        # Only now, or an embedded Ray's other processes would inherit it.
        with mock.patch.dict(os.environ, {"RAY_BACKEND_LOG_LEVEL": "fatal", **os.environ}):
            return _connect(*arguments, **options)

    with mock.patch.object(worker, "connect", connect):
        yield


def start_embedded_ray(show_logs: bool = False, **resources: Any) -> None:
    with quiet_ray(), contextlib.ExitStack() as stack:
        import ray
        from ray._private import node

        if not show_logs:  # it would poll the log files for nobody
            stack.enter_context(mock.patch.object(node.Node, "start_log_monitor"))
        ray.init(
            address="local",
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=show_logs,
            **resources,
        )


def check_embedded_gpus(needed: float) -> None:
    """An embedded Ray gains no nodes, so a replica that does not fit would wait for ever."""
    import ray

    if round(needed, 4) > (present := ray.cluster_resources().get("GPU", 0)):
        raise ModelError(
            f"The models need {needed:g} GPUs, and this machine has {present:g}: let them share "
            "with --gpu-share, start fewer replicas, or use --device cpu."
        )


class _SharedRay:
    """A process has one Ray. If it was started for engines, it ends with the last of them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._started: str | None = None  # its node's id

    def would_embed(self, address: str | None = None) -> bool:
        is_running = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        return not is_running and (address or os.environ.get("RAY_ADDRESS") or "local") == "local"

    @contextlib.contextmanager
    def use(
        self, address: str | None = None, show_logs: bool = False, **resources: Any
    ) -> Iterator[None]:
        """`resources` are for an embedded Ray."""
        import ray

        with self._lock:
            if not ray.is_initialized():
                if self.would_embed(address):
                    start_embedded_ray(show_logs, **resources)
                else:
                    _connect(address, show_logs)
                self._started = ray.get_runtime_context().get_node_id()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users and ray.is_initialized():
                    if self._started == ray.get_runtime_context().get_node_id():
                        ray.shutdown()
                    self._started = None


def _connect(address: str | None, show_logs: bool) -> None:
    with contextlib.ExitStack() as stack:
        if _is_only_on_loopback(address or os.environ.get("RAY_ADDRESS", "")):
            stack.enter_context(quiet_ray())  # or Ray would look for it at the LAN address
        import ray
        from ray._private import ray_constants

        ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
        ray.init(address, logging_level=logging.ERROR, log_to_driver=show_logs)


def _is_only_on_loopback(address: str) -> bool:
    """Raises where nothing listens, since Ray would go on trying for many minutes."""
    host, _, port = address.rpartition(":")
    if not port.isdecimal() or "://" in address:
        return False
    if not _listens(host.strip("[]"), port):
        raise ConnectionError(
            f"No Ray cluster answers at {address}: give the head's address and port, usually 6379."
        )
    interfaces = psutil.net_if_addrs().values()
    own = {entry.address for one in interfaces for entry in one if entry.family == socket.AF_INET}
    others = own - {"127.0.0.1"}
    return host in ("127.0.0.1", "localhost") and not any(_listens(ip, port) for ip in others)


def _listens(host: str, port: str) -> bool:
    try:
        socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
    except (OSError, OverflowError):
        return False
    return True


shared_ray = _SharedRay()
