"""Connects to a Ray cluster, or starts an embedded Ray that stays on loopback."""

import contextlib
import ipaddress
import logging
import os
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

import psutil

from foveate.cluster import ray_compat, ray_startup
from foveate.models.errors import ModelError

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 10
_START_SECONDS = 120
_START_ATTEMPTS = 3


def reduce_background_load() -> None:
    """Configures an embedded Ray that shares its cores with models. Call before importing Serve."""
    for name, value in ray_compat.LOW_OVERHEAD_ENV.items():
        os.environ.setdefault(name, value)
    # Ray's processes warn about Ray's own deprecated calls.
    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")


@contextlib.contextmanager
def quiet_ray() -> Iterator[None]:
    """Ray nodes that start in this context stay on loopback and make no outside request.

    On exit, the environment and Ray's settings in this process are as they were.
    """
    with (
        ray_startup.disable_init_hooks(),
        ray_startup.block_outside_requests(),
        ray_startup.skip_agent_waits(),
    ):
        yield


def start_embedded_ray(show_logs: bool = False, **resources: Any) -> None:
    import ray

    for attempts_left in reversed(range(_START_ATTEMPTS)):
        try:
            with (
                quiet_ray(),
                contextlib.nullcontext() if show_logs else ray_startup.skip_log_monitor(),
                ray_startup.supervise_start(_START_SECONDS),
            ):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    log_to_driver=show_logs,
                    **resources,
                )
            break
        except ModelError:
            raise
        except Exception as error:  # Ray raises a bare Exception, among others
            ray.shutdown()
            if not (attempts_left and isinstance(error, ChildProcessError)):
                raise ModelError(
                    f"Ray could not start on this machine: {_one_line(error)}. If the machine is "
                    "busy or short of memory, try again with less load. Ray's logs are in "
                    "ray/session_latest/logs, in the temporary folder."
                ) from error
            logger.warning("Ray could not start, as %s. Trying again.", error)
    if not ipaddress.ip_address(host := ray.util.get_node_ip_address()).is_loopback:
        ray.shutdown()
        raise ray_compat.unsupported_ray(f"listens on {host} instead of loopback")


def check_embedded_gpus(needed: float) -> None:
    """An embedded Ray gains no nodes, so a replica that does not fit would wait forever."""
    import ray

    if round(needed, 4) > (present := ray.cluster_resources().get("GPU", 0)):
        raise ModelError(
            f"The models need {needed:g} GPUs, and this machine has {present:g}: let them share "
            "with --gpu-share, start fewer replicas, or use --device cpu."
        )


def is_ray_initialized() -> bool:
    """`ray.is_initialized()`, without importing Ray."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


class _SharedRay:
    """Counts the users of this process's Ray. If `use` started Ray, the last user shuts it down."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._started_node: str | None = None

    def would_embed(self, address: str | None = None) -> bool:
        address = address or os.environ.get("RAY_ADDRESS") or "local"
        return address == "local" and not is_ray_initialized()

    @contextlib.contextmanager
    def use(
        self, address: str | None = None, show_logs: bool = False, **resources: Any
    ) -> Iterator[None]:
        """Initializes Ray if necessary. `resources` apply only to an embedded Ray."""
        import ray

        with self._lock:
            if not ray.is_initialized():
                if self.would_embed(address):
                    start_embedded_ray(show_logs, **resources)
                else:
                    _connect(address, show_logs)
                self._started_node = ray.get_runtime_context().get_node_id()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users and ray.is_initialized():
                    if self._started_node == ray.get_runtime_context().get_node_id():
                        ray.shutdown()
                    self._started_node = None


def _connect(address: str | None, show_logs: bool) -> None:
    import ray

    # Ray would look for a loopback cluster at the LAN address.
    cluster = address or os.environ.get("RAY_ADDRESS", "")
    with quiet_ray() if _is_only_on_loopback(cluster) else ray_startup.disable_init_hooks():
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=show_logs)
        except (ValueError, OSError):
            raise
        except Exception as error:  # such as a wrong token, or another version of Ray
            raise ConnectionError(
                f"Cannot join the Ray cluster at {cluster}: {_one_line(error)}."
            ) from error


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def _is_only_on_loopback(address: str) -> bool:
    """Raises if nothing listens at the address, since Ray would retry for many minutes."""
    host, _, port = address.rpartition(":")
    if not port.isdecimal() or "://" in address:
        return False
    if not _is_listening(host.strip("[]"), port):
        raise ConnectionError(
            f"No Ray cluster answers at {address}: give the head's address and port, usually 6379."
        )
    other_ips = {
        entry.address
        for interface in psutil.net_if_addrs().values()
        for entry in interface
        if entry.family == socket.AF_INET and entry.address != "127.0.0.1"
    }
    is_local = host in ("127.0.0.1", "localhost")
    return is_local and not any(_is_listening(ip, port) for ip in other_ips)


def _is_listening(host: str, port: str) -> bool:
    try:
        socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
    except (OSError, OverflowError):
        return False
    return True


shared_ray = _SharedRay()
