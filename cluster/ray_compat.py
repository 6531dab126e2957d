"""Every use of a private or undocumented part of Ray.

Other modules use only names that Ray marks as `PublicAPI` or `DeveloperAPI`. Each function here
says what happens on a Ray release without its name: it does without the name where that is safe,
and otherwise raises a `ModelError`. Importing this module does not import Ray.
"""

import contextlib
import os
import pkgutil
import re
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

from foveate.models.errors import ModelError

# Ray ignores variables that it does not know, so losing one of these only costs CPU time.
LOW_OVERHEAD_ENV = {
    # The default periods suit a cluster that scales, and take a fifth of a core.
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_worker_niceness": "0",  # by default, workers have a lower priority than other programs
    # Without a dashboard, nothing reads Ray's metrics and events.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    # Serve reads these on import. By default it expects every reply within 0.1 s, which it cannot
    # get while it shares its cores with the models.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
}
# Serve reports these two conditions only in a deployment's status message. If the wording changes,
# the model shows as starting until Serve gives up or the request times out.
SERVE_START_FAILED = "failed to start"
SERVE_UNSCHEDULABLE = "to be scheduled"
HEAD_RESOURCE = "node:__internal_head__"  # only the head node has it

_CONSTANTS = "ray._private.ray_constants"
_START_API_SERVER = "ray._private.node.Node.start_api_server"
_START_PROCESS = "ray._private.services.start_ray_process"
_FIND_LAN_ADDRESS = "ray._private.services.node_ip_address_from_perspective"
_CONNECT = "ray._private.worker.connect"
_KUBERAY_CONFIG = "ray.autoscaler._private.kuberay.autoscaling_config.AutoscalingConfigProducer"
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_OFFLINE_PROCESSES = ("gcs_server", "log_monitor", "monitor", "raylet", "reaper")


def unsupported_ray(problem: str) -> ModelError:
    return ModelError(
        f"Foveate does not support Ray {version('ray')}, which {problem}: upgrade Foveate, or "
        "run `pip install 'ray==2.61.*'`."
    )


def _find(name: str) -> Any:
    """Returns the object with this dotted name, or None."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def _require(name: str, purpose: str = "keep an embedded Ray off the network") -> Any:
    if (found := _find(name)) is None:
        raise unsupported_ray(f"lacks {name}, needed to {purpose}")
    return found


def _patch_if_present(name: str, replacement: Any) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if _find(name) is None else mock.patch(name, replacement)


@contextlib.contextmanager
def block_outside_requests() -> Iterator[None]:
    """Keeps nodes that start in this context on loopback, and without Ray's API server.

    Raises if a name is missing. A name could also remain and lose its effect, so the two
    operations that would then follow are replaced by ones that raise.
    """
    for name in (f"{_CONSTANTS}.ENABLE_RAY_CLUSTER", _START_API_SERVER, _FIND_LAN_ADDRESS):
        _require(name)
    start_process = _require(_START_PROCESS)

    def start_if_offline(command: list[str], process_type: str, *args: Any, **kwargs: Any) -> Any:
        if process_type not in _OFFLINE_PROCESSES:
            raise unsupported_ray(f"starts a {process_type} process that may use the network")
        return start_process(command, process_type, *args, **kwargs)

    # The variable is named for Windows and macOS, but works on Linux too. Without it, Ray listens
    # on the LAN address. Ray has already read it in this process, so the constant is set as well.
    os.environ[_require(f"{_CONSTANTS}.ENABLE_RAY_CLUSTERS_ENV_VAR")] = "0"
    _require(_CONSTANTS).ENABLE_RAY_CLUSTER = False
    with (
        # The API server queries the clouds' metadata addresses before it reads the usage-stats
        # opt-out, even without a dashboard. Core, Data and Serve all work without it.
        mock.patch(_START_API_SERVER),
        mock.patch(_START_PROCESS, start_if_offline),
        # Ray finds the LAN address by connecting a socket to a public DNS server.
        mock.patch(_FIND_LAN_ADDRESS, side_effect=unsupported_ray("looks for the LAN address")),
    ):
        yield


def disable_uv_run_hook() -> None:
    """Under `uv run`, Ray would upload the working directory and build a second environment.

    Ray reads the variable on import. Without the constant, only the variable is set.
    """
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    if constants := _find(_CONSTANTS):
        constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False


def skip_log_monitor() -> contextlib.AbstractContextManager[Any]:
    """Starts nodes without the process that polls log files. Without the name, it runs."""
    return _patch_if_present("ray._private.node.Node.start_log_monitor", mock.Mock())


def silence_core_worker_log() -> contextlib.AbstractContextManager[Any]:
    """Hides the harmless error that Ray's C++ client logs for every Ray Data actor pool.

    Without the name, the error is shown.
    """
    connect = _find(_CONNECT)

    def connect_silently(*args: Any, **kwargs: Any) -> Any:
        # Set only for this call, or an embedded Ray's other processes would inherit it.
        with mock.patch.dict(os.environ, {"RAY_BACKEND_LOG_LEVEL": "fatal", **os.environ}):
            return connect(*args, **kwargs)

    return _patch_if_present(_CONNECT, connect_silently)


def in_worker() -> bool:
    """Whether this process runs an actor or a task, and not a script.

    The public fallback gives the same answer, but makes Ray log a warning in a script.
    """
    import ray

    context = ray.get_runtime_context()
    try:
        return bool(context.worker.mode == ray.WORKER_MODE)
    except AttributeError:
        return bool(context.get_actor_id() or context.get_task_id())


def published_autoscaling_config() -> dict[str, Any] | None:
    """The node types that a managed Ray platform publishes. Without the name, returns None."""
    get_config = _find("ray._private.state.state.get_cluster_config")
    if not (config := get_config and get_config()):
        return None
    node_types = {
        str(index): {"resources": dict(group.resources)}
        | ({} if group.max_count == -1 else {"max_workers": group.max_count})
        for index, group in enumerate(config.node_group_configs)
    }
    return {"available_node_types": node_types}


def is_monitor_command(command: list[str], session: str) -> bool:
    """Whether a command line runs the autoscaler, v1 or v2, of the Ray session with this name."""
    return any(word.endswith("/monitor.py") for word in command) and any(
        word.startswith("--logs-dir=") and session in word for word in command
    )


def autoscaling_config_path(monitor_command: list[str]) -> Path | None:
    """Returns None for the monitor of a fixed cluster, which only reports the status."""
    flags = dict(word.split("=", 1) for word in monitor_command if "=" in word)
    return Path(path).expanduser() if (path := flags.get("--autoscaling-config")) else None


def kuberay_autoscaling_config() -> Any:
    """In a KubeRay head pod, reads its RayCluster as the autoscaler does. Elsewhere, returns None.

    Raises if the name is missing.
    """
    if not (cluster := os.environ.get("RAY_CLUSTER_NAME")):
        return None
    namespace = os.environ.get("RAY_CLUSTER_NAMESPACE") or _POD_NAMESPACE.read_text().strip()
    return _require(_KUBERAY_CONFIG, "read a RayCluster")(cluster, namespace)()


def kv_setdefault(namespace: str, key: bytes, default: str | None) -> str | None:
    """Returns a key's value in the cluster's key-value store. An absent key is set to `default`.

    Raises if a name is missing, since replicas could then load different commits of a model.
    """
    purpose = "give all replicas the same model files"
    get = _require("ray.experimental.internal_kv._internal_kv_get", purpose)
    put = _require("ray.experimental.internal_kv._internal_kv_put", purpose)
    if default is not None:
        put(key, default, overwrite=False, namespace=namespace)
    stored = get(key, namespace=namespace)
    return default if stored is None else stored.decode()


def iter_blocks(dataset: Any) -> Iterator[Any]:
    """Yields each Arrow block of a Ray dataset as soon as it is ready.

    Without the names, the blocks pass through Ray Data's batching threads.
    """
    import ray

    if hasattr(dataset, "iter_internal_ref_bundles") and _find(
        "ray.data._internal.execution.interfaces.RefBundle.block_refs"
    ):
        for bundle in dataset.iter_internal_ref_bundles():
            yield from ray.get(list(bundle.block_refs))
    else:
        yield from dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)


def serve_http_options() -> Any:
    """The `HTTPOptions` of the cluster's Serve instance, or None if Serve is not running.

    Without the names, raises if Serve is running, since it may lack the TLS that was asked for.
    """
    from ray import serve

    with contextlib.suppress(AttributeError):
        client = serve.context._get_global_client(raise_if_no_controller_running=False)
        return client and client.http_config
    status = serve.status()
    if status.proxies or status.applications:
        raise unsupported_ray("does not report the HTTP options of a running Serve instance")
    return None


def enable_routing_backoff(pending_request: Any) -> None:
    """Makes Serve sleep between attempts to route a request. Without the name, Serve decides."""
    with contextlib.suppress(AttributeError):
        pending_request.routing_context.should_backoff = True


def message_in_traceback(text: str, *expected: type[Exception]) -> str:
    """The last line of one of Ray's error texts, without the type's name if it is `expected`.

    For display only. When a constructor raises, Ray Core and Serve keep only the traceback's text.
    """
    line = re.sub(r"\x1b\[\d+m", "", text).strip().rpartition("\n")[2].strip()
    names = "|".join(kind.__name__ for kind in expected)
    return re.sub(rf"^[\w.]*\b({names}): ", "", line)
