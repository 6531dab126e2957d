"""Every use of a private or undocumented part of Ray, except those in `ray_startup.py`.

Other modules use only names that Ray marks as `PublicAPI` or `DeveloperAPI`. Each function here
says what happens on a Ray release without its name: it does without the name where that is safe,
and otherwise raises a `ModelError`. Importing this module does not import Ray.
"""

import contextlib
import os
import pkgutil
import re
import sys
from collections.abc import Iterator, Mapping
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
_PROXY_GRPC_ENV = "RAY_SERVE_PROXY_USE_GRPC"
# For an embedded Ray's proxy and replicas: a streamed chunk then takes a fraction of the CPU time.
# Set these after importing Serve, since a caller with no event loop needs its router's thread.
SERVE_WORKER_ENV = {
    _PROXY_GRPC_ENV: "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),  # logprobs can exceed 4 MiB
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
}
# By default Serve kills a proxy that is not ready after three checks of 5 s.
SERVE_CONTROLLER_ENV = {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60"}
# Names a function that returns the proxy's middleware. Serve runs without it if it is renamed.
SERVE_PROXY_CALLBACK_ENV = "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"
# Serve reports these two conditions only in a deployment's status message. If the wording changes,
# the model shows as starting until Serve gives up or the request times out.
SERVE_START_FAILED = "failed to start"
SERVE_UNSCHEDULABLE = "to be scheduled"
NODE_RESOURCES_ENV = "RAY_OVERRIDE_RESOURCES"  # JSON, for a node that starts
HEAD_RESOURCE = "node:__internal_head__"  # only the head node has it

_CONNECT = "ray._private.worker.connect"
_ENSURE_TOKEN = "ray._private.worker.ensure_token_if_auth_enabled"
_KUBERAY_CONFIG = "ray.autoscaler._private.kuberay.autoscaling_config.AutoscalingConfigProducer"
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_KV_PURPOSE = "share state between replicas"
_BACKPRESSURE = "ray.data._internal.execution.backpressure_policy"
# Ray sends a task's results to its owner if they are under 100 KB. This keeps them in the store.
_NO_INLINE_RESULTS = {"env_vars": {"RAY_max_direct_call_object_size": "0"}}


def serve_proxy_uses_grpc() -> bool:
    """Assumes that the proxy has this process's environment."""
    return os.environ.get(_PROXY_GRPC_ENV) == "1"


def unsupported_ray(problem: str) -> ModelError:
    return ModelError(
        f"Foveate does not support Ray {version('ray')}, which {problem}: upgrade Foveate, or "
        "run `pip install 'ray==2.61.*'`."
    )


def find(name: str) -> Any:
    """Returns the object with this dotted name, or None."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def require(name: str, purpose: str = "keep an embedded Ray off the network") -> Any:
    if (found := find(name)) is None:
        raise unsupported_ray(f"lacks {name}, needed to {purpose}")
    return found


def patch_if_present(name: str, replacement: Any) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if find(name) is None else mock.patch(name, replacement)


@contextlib.contextmanager
def set_variables(values: Mapping[str, str | None]) -> Iterator[None]:
    """None unsets a variable. Restores only these, since other threads may be setting others."""

    def assign(variables: Mapping[str, str | None]) -> None:
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    previous = {name: os.environ.get(name) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(previous)


@contextlib.contextmanager
def silence_core_worker_log() -> Iterator[None]:
    """Hides what Ray's C++ client logs as it starts, and its harmless error for each actor pool.

    Without the names, the lines are shown.
    """

    def silenced(function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            # Set only for this call, or an embedded Ray's other processes would inherit them.
            name = "RAY_BACKEND_LOG_LEVEL"
            with set_variables({name: os.environ.get(name, "fatal")}), _without_stderr():
                return function(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for name in (_CONNECT, _ENSURE_TOKEN):
            stack.enter_context(patch_if_present(name, silenced(find(name))))
        yield


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as null:
            os.dup2(null.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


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
    get_config = find("ray._private.state.state.get_cluster_config")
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
    return require(_KUBERAY_CONFIG, "read a RayCluster")(cluster, namespace)()


def kv_setdefault(namespace: str, key: bytes, default: str | None) -> str | None:
    """Returns a key's value in the cluster's key-value store. An absent key is set to `default`.

    Raises if a name is missing, since replicas could then load different commits of a model.
    """
    get = require("ray.experimental.internal_kv._internal_kv_get", _KV_PURPOSE)
    if default is not None:
        kv_put(namespace, key, default, overwrite=False)
    stored = get(key, namespace=namespace)
    return default if stored is None else stored.decode()


def kv_get(namespace: str, key: bytes) -> str | None:
    return kv_setdefault(namespace, key, None)


def kv_put(namespace: str, key: bytes, value: str, overwrite: bool = True) -> None:
    put = require("ray.experimental.internal_kv._internal_kv_put", _KV_PURPOSE)
    put(key, value, overwrite=overwrite, namespace=namespace)


def restarted_actor_id() -> bytes | None:
    """This actor's id, if Ray has restarted it."""
    ray = sys.modules.get("ray")
    if not (ray and ray.is_initialized() and in_worker()):
        return None
    context = ray.get_runtime_context()
    actor_id = context.get_actor_id()
    return actor_id.encode() if actor_id and context.was_current_actor_reconstructed else None


def task_options(has_images: bool) -> dict[str, Any]:
    """Options for a task that needs no CPU of its own, and may return images."""
    return {"num_cpus": 0} | ({"runtime_env": _NO_INLINE_RESULTS} if has_images else {})


def split_blocks(dataset: Any, rows: int, options: Mapping[str, Any] | None = None) -> Any:
    """Splits blocks to at most `rows`, since only separate blocks are processed concurrently.

    Without the names, the splitting tasks ignore `options`, and each needs a free CPU.
    """
    dataset = dataset.repartition(target_num_rows_per_block=rows)
    with contextlib.suppress(AttributeError):
        dataset._logical_plan.dag.ray_remote_args.update(options or {})
    return dataset


def bound_driver_memory(context: Any, max_blocks: int, max_tasks: int) -> None:
    """Limits each operator's queued blocks and running tasks, and drops its statistics.

    Ray Data applies backpressure by bytes, of which a block of paths has few, and keeps
    statistics for every block. Without the names, the driver's memory grows with the blocks.
    """
    if (module := find(_BACKPRESSURE)) is None:
        return

    class BlockCount(module.BackpressurePolicy):  # type: ignore[name-defined,misc]
        def can_add_input(self, op: Any) -> bool:
            try:
                for statistics in op.get_stats().values():
                    del statistics[1:]
                queued = self._topology[op].total_enqueued_output_blocks()
                has_room = op.get_autoscaling_actor_pools() or op.num_active_tasks() < max_tasks
            except AttributeError:
                return True
            return bool(has_room and queued < max_blocks)

    with contextlib.suppress(AttributeError):
        policies = [*module.ENABLED_BACKPRESSURE_POLICIES, BlockCount]
        context.set_config(module.ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY, policies)


def iter_block_refs(dataset: Any) -> Iterator[tuple[list[Any], int]]:
    """Yields references to a Ray dataset's blocks as soon as they are ready, with their rows.

    Without the names, the blocks pass through this process.
    """
    import ray

    if hasattr(dataset, "iter_internal_ref_bundles") and find(
        "ray.data._internal.execution.interfaces.RefBundle.block_refs"
    ):
        for bundle in dataset.iter_internal_ref_bundles():
            yield list(bundle.block_refs), bundle.num_rows()
    else:
        for block in dataset.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            yield [ray.put(block)], len(block)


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


_FRAME = re.compile(r'^  File ".*\n(?:  .*\n)*', re.MULTILINE)
# Ray Data appends this advice to every error of a task, also if it did not retry.
_RETRY_NOTE = re.compile(r"\nFailed to .* after \d+/\d+ attempts(?s:.*)")


def message_in_traceback(text: str, *expected: type[Exception]) -> str:
    """The message in one of Ray's error texts, without the type's name if it is `expected`.

    For display only. When a constructor raises, Ray Core and Serve keep only the traceback's text.
    """
    text = _RETRY_NOTE.sub("", re.sub(r"\x1b\[\d+m", "", text)).strip()
    *before, message = _FRAME.split(text)
    line = " ".join(message.split()) if before else text.rpartition("\n")[2].strip()
    names = "|".join(kind.__name__ for kind in expected)
    return re.sub(rf"^[\w.]*\b({names}): ", "", line)
