"""The private parts of Ray that starting a node needs. The rules of `ray_compat.py` apply."""

import contextlib
import inspect
import os
import secrets
import socket
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

from foveate.cluster.ray_compat import (
    find,
    patch_if_present,
    require,
    set_variables,
    unsupported_ray,
)

_CONSTANTS = "ray._private.ray_constants"
_START_API_SERVER = "ray._private.node.Node.start_api_server"
_START_PROCESS = "ray._private.services.start_ray_process"
_FIND_LAN_ADDRESS = "ray._private.services.node_ip_address_from_perspective"
_GET_NODE = "ray._private.services.get_node"
_OFFLINE_PROCESSES = ("gcs_server", "log_monitor", "monitor", "raylet", "reaper")
_START_RAYLET = "ray._private.services.start_raylet"
_UNUSED_PORTS = ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN")  # with no dashboard
_AGENT_PORTS = range(20_000, 32_000)


@contextlib.contextmanager
def block_outside_requests() -> Iterator[None]:
    """Keeps nodes that start in this context on loopback, and without Ray's API server.

    Raises if a name is missing. A name could also remain and lose its effect, so the two
    operations that would then follow are replaced by ones that raise.
    """
    for name in (f"{_CONSTANTS}.ENABLE_RAY_CLUSTER", _START_API_SERVER, _FIND_LAN_ADDRESS):
        require(name)
    start_process = require(_START_PROCESS)

    def start_if_offline(command: list[str], process_type: str, *args: Any, **kwargs: Any) -> Any:
        if process_type not in _OFFLINE_PROCESSES:
            raise unsupported_ray(f"starts a {process_type} process that may use the network")
        return start_process(command, process_type, *args, **kwargs)

    # The variable is named for Windows and macOS, but works on Linux too. Without it, Ray listens
    # on the LAN address. Ray has already read it in this process, so the constant is set as well.
    cluster_variable = require(f"{_CONSTANTS}.ENABLE_RAY_CLUSTERS_ENV_VAR")
    with (
        set_variables({cluster_variable: "0", "RAY_USAGE_STATS_ENABLED": "0"}),
        mock.patch(f"{_CONSTANTS}.ENABLE_RAY_CLUSTER", False),
        # The API server queries the clouds' metadata addresses before it reads the usage-stats
        # opt-out, even without a dashboard. Core, Data and Serve all work without it.
        mock.patch(_START_API_SERVER),
        mock.patch(_START_PROCESS, start_if_offline),
        # Ray finds the LAN address by connecting a socket to a public DNS server.
        mock.patch(_FIND_LAN_ADDRESS, side_effect=unsupported_ray("looks for the LAN address")),
    ):
        yield


@contextlib.contextmanager
def disable_init_hooks() -> Iterator[None]:
    """Keeps `ray.init` from changing `breakpoint()`, and from reacting to `uv run`.

    Under `uv run`, Ray would upload the working directory and build a second environment. Ray
    reads that variable on import. Without the constant, only the variable is set.
    """
    name = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
    variables = {name: "0", "PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT")}
    with patch_if_present(f"{_CONSTANTS}.{name}", False), set_variables(variables):
        yield


@contextlib.contextmanager
def supervise_start(seconds: float) -> Iterator[None]:
    """Waits longer than Ray's fixed 30 s for a raylet, and leaves no process after a failed start.

    Without the look-up's name, Ray's own limit applies.
    """
    start_process = require(_START_PROCESS)
    get_node = find(_GET_NODE)
    deadline = time.monotonic() + seconds
    processes: dict[str, Any] = {}  # by type

    def start_and_record(command: list[str], process_type: str, *args: Any, **kwargs: Any) -> Any:
        started = start_process(command, process_type, *args, **kwargs)
        processes[process_type] = started.process
        return started

    def wait_for_node(*args: Any, **kwargs: Any) -> Any:
        while True:
            with contextlib.suppress(RuntimeError):  # the node has not registered yet
                return get_node(*args, **kwargs)
            for name in ("gcs_server", "raylet"):
                if name in processes and (status := processes[name].poll()) is not None:
                    raise ChildProcessError(f"its {name} ended with status {status}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"its raylet was not ready after {seconds:g} s")
            time.sleep(0.1)

    timeouts = {
        "RAY_agent_register_timeout_ms": str(int(seconds * 1000)),
        "RAY_worker_register_timeout_seconds": str(int(seconds)),
    }
    try:
        with (
            set_variables({name: os.environ.get(name, value) for name, value in timeouts.items()}),
            mock.patch(_START_PROCESS, start_and_record),
            patch_if_present(_GET_NODE, wait_for_node),
        ):
            yield
    except BaseException:
        for process in processes.values():
            process.kill()
            process.wait()
        raise


def skip_agent_waits() -> contextlib.AbstractContextManager[Any]:
    """Starts raylets that do not wait for their agents' ports. Without the names, they wait.

    A raylet exits if an agent has not reported its port after 15 s, which on a busy machine is too
    short to import Python modules.
    """
    start_raylet = find(_START_RAYLET)
    persist_port = find("ray._raylet.persist_port")
    port_names = [find(f"ray._raylet.{name}_PORT_NAME") for name in _UNUSED_PORTS]
    if not (start_raylet and persist_port and all(port_names)):
        return contextlib.nullcontext()

    def start_without_waiting(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(start_raylet).bind(*args, **kwargs).arguments
        if {"session_dir", "node_id"} <= given.keys():
            for name in port_names:
                persist_port(given["session_dir"], given["node_id"], name, -1)  # "not in use"
        if kwargs.get("runtime_env_agent_port") == 0:
            kwargs["runtime_env_agent_port"] = _free_port()
        return start_raylet(*args, **kwargs)

    return mock.patch(_START_RAYLET, start_without_waiting)


def _free_port() -> int:
    """From below the ephemeral range, so that no connection takes it before the agent starts."""
    for _ in range(100):
        port = _AGENT_PORTS.start + secrets.randbelow(len(_AGENT_PORTS))
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    return 0  # the agent chooses


def skip_log_monitor() -> contextlib.AbstractContextManager[Any]:
    """Starts nodes without the process that polls log files. Without the name, it runs."""
    return patch_if_present("ray._private.node.Node.start_log_monitor", mock.Mock())
