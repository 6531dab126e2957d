"""The private Ray names: present in the installed Ray, guarded if absent, and used in two modules.

No test here starts Ray. Process creation and the LAN address look-up are replaced by mocks, so a
guard that fails cannot contact anything.
"""

import ast
import contextlib
import inspect
import os
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import ray
from ray import serve
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._private import ray_constants, services, worker
from ray._private.node import Node
from ray._private.state import GlobalState
from ray.core.generated import autoscaler_pb2
from ray.data._internal.execution import backpressure_policy
from ray.data._internal.execution.interfaces import RefBundle
from ray.data._internal.execution.operators.map_operator import MapOperator
from ray.data._internal.execution.streaming_executor_state import OpState
from ray.exceptions import ActorDiedError, RayTaskError
from ray.experimental import internal_kv
from ray.serve._private import client as serve_client
from ray.serve._private import deployment_state
from ray.serve.request_router import PendingRequest

from foveate import ModelError
from foveate.cluster import ray_compat
from foveate.cluster.autoscaler import scaling_limits
from foveate.cluster.embedded import _SharedRay, quiet_ray, start_embedded_ray
from foveate.cluster.ray_utils import error_message

ROOT = Path(__file__).parents[2]
RAY = Path(ray.__file__).parent
CURE = r"does not support Ray \d.*pip install 'ray=="


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Fails the test if it reaches process creation or the real address look-up."""
    blocked = mock.Mock(side_effect=AssertionError("a guard let this call through"))
    monkeypatch.setattr(services, "ConsolePopen", blocked)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", blocked)
    monkeypatch.setattr(worker, "_global_node", None)
    monkeypatch.setattr(ray, "init", mock.Mock())
    monkeypatch.setattr(ray, "shutdown", mock.Mock())
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    for name in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
        monkeypatch.setattr(ray_constants, name, True)
    with mock.patch.dict(os.environ):
        yield
    blocked.assert_not_called()


def test_an_embedded_ray_starts_on_loopback_without_the_api_server():
    def init(**_):
        assert services.get_node_ip_address() == "127.0.0.1"
        assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        assert not ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
        Node.start_api_server(None, include_dashboard=False, raise_on_failure=False)
        Node.start_log_monitor(None)

    ray.init.side_effect = init
    start_embedded_ray()
    ray.init.assert_called_once()


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (ray_constants, "ENABLE_RAY_CLUSTER"),
        (ray_constants, "ENABLE_RAY_CLUSTERS_ENV_VAR"),
        (Node, "start_api_server"),
        (services, "start_ray_process"),
        (services, "node_ip_address_from_perspective"),
    ],
)
def test_an_embedded_ray_does_not_start_without_a_name_that_keeps_it_offline(
    monkeypatch, owner, name
):
    monkeypatch.delattr(owner, name)
    with pytest.raises(ModelError, match=CURE) as caught:
        start_embedded_ray()
    assert name in str(caught.value)
    ray.init.assert_not_called()


def test_an_api_server_that_bypasses_the_patch_is_not_started(tmp_path):
    folders = [str(tmp_path)] * 3
    ray.init.side_effect = lambda **_: services.start_api_server(
        False, True, "127.0.0.1", "127.0.0.1:1", "0" * 56, "127.0.0.1", *folders
    )
    with pytest.raises(ModelError, match="starts a dashboard process"):
        start_embedded_ray()


def test_a_ray_that_ignores_the_constant_does_not_look_for_the_lan_address():
    assert "node_ip_address_from_perspective" in services.get_node_ip_address.__code__.co_names
    with quiet_ray(), pytest.raises(ModelError, match="looks for the LAN address"):
        ray_constants.ENABLE_RAY_CLUSTER = True
        services.get_node_ip_address()


def test_an_embedded_ray_that_is_not_on_loopback_is_shut_down(monkeypatch):
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "192.0.2.1")
    with pytest.raises(ModelError, match=r"listens on 192\.0\.2\.1"):
        start_embedded_ray()
    ray.shutdown.assert_called_once()


def test_an_embedded_ray_starts_without_the_optional_names(monkeypatch):
    monkeypatch.delattr(Node, "start_log_monitor")
    monkeypatch.delattr(worker, "connect")
    monkeypatch.delattr(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV")
    monkeypatch.delattr(services, "get_node")
    monkeypatch.delattr(services, "start_raylet")
    seen = {}
    ray.init.side_effect = lambda **_: seen.update(os.environ)
    with ray_compat.silence_core_worker_log():
        start_embedded_ray()
    ray.init.assert_called_once()
    assert seen["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] == "0"


@pytest.mark.parametrize("address", ["local", "auto"])
@pytest.mark.parametrize("failure", [None, Exception("The node timed out\nduring startup.")])
def test_starting_ray_leaves_the_environment_as_it_was(monkeypatch, address, failure):
    def init(*_, **__):
        os.environ["PYTHONBREAKPOINT"] = "as Ray sets it"
        os.environ["SET_BY_ANOTHER_THREAD"] = "1"
        if failure:
            raise failure

    ray.init.side_effect = init
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "get_runtime_context", mock.Mock())
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.delenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", raising=False)
    before = dict(os.environ)
    one_line = pytest.raises((ModelError, ConnectionError), match="timed out during startup")
    with one_line if failure else contextlib.nullcontext(), _SharedRay().use(address):
        pass
    assert dict(os.environ) == before | {"SET_BY_ANOTHER_THREAD": "1"}
    assert ray_constants.ENABLE_RAY_CLUSTER and ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV


def test_the_log_level_is_set_only_while_the_core_worker_connects(monkeypatch):
    monkeypatch.delenv("RAY_BACKEND_LOG_LEVEL", raising=False)
    monkeypatch.setattr(worker, "connect", lambda: os.environ["RAY_BACKEND_LOG_LEVEL"])
    with ray_compat.silence_core_worker_log():
        assert worker.connect() == "fatal"
        assert "RAY_BACKEND_LOG_LEVEL" not in os.environ


def test_the_installed_ray_reads_the_variables():
    sources = ["serve/_private/constants.py", "dashboard/modules/reporter/reporter_consts.py"]
    python = "".join((RAY / name).read_text() for name in sources)
    raylet = (RAY / "core/src/ray/raylet/raylet").read_bytes()
    serve_env = ray_compat.SERVE_CONTROLLER_ENV | ray_compat.SERVE_WORKER_ENV
    for name in ray_compat.LOW_OVERHEAD_ENV | serve_env:
        is_python = name.isupper()
        assert name in python if is_python else name.removeprefix("RAY_").encode() in raylet, name


def test_the_installed_serve_uses_the_wording():
    source = inspect.getsource(deployment_state)
    assert f"A replica {ray_compat.SERVE_START_FAILED} with exception" in source
    assert f"s {ray_compat.SERVE_UNSCHEDULABLE}. " in source


@pytest.mark.parametrize(("mode", "expected"), [(ray.SCRIPT_MODE, False), (ray.WORKER_MODE, True)])
def test_in_worker(monkeypatch, mode, expected):
    context = ray.runtime_context.RuntimeContext(SimpleNamespace(mode=mode))
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    assert ray_compat.in_worker() is expected


@pytest.mark.parametrize(
    ("actor", "task", "expected"), [(None, None, False), ("a", None, True), (None, "t", True)]
)
def test_in_worker_falls_back_on_the_public_ids(monkeypatch, actor, task, expected):
    context = SimpleNamespace(get_actor_id=lambda: actor, get_task_id=lambda: task)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    assert ray_compat.in_worker() is expected


def test_a_managed_platform_publishes_its_node_types(monkeypatch):
    config = autoscaler_pb2.ClusterConfig()
    config.node_group_configs.add(resources={"GPU": 2}, max_count=4)
    config.node_group_configs.add(resources={"CPU": 8}, max_count=-1)
    monkeypatch.setattr(GlobalState, "get_cluster_config", lambda _: config)
    head = {"NodeID": "head", "Alive": True, "Resources": {HEAD_NODE_RESOURCE_NAME: 1}}
    monkeypatch.setattr(ray, "nodes", lambda: [head])
    by_ray = GlobalState().get_max_resources_from_cluster_config()
    assert scaling_limits().capacity("GPU") == by_ray["GPU"]
    assert scaling_limits().capacity("CPU") >= by_ray["CPU"]
    monkeypatch.delattr(GlobalState, "get_cluster_config")
    assert ray_compat.published_autoscaling_config() is None


def test_the_first_value_of_a_key_is_kept(monkeypatch):
    store = {}

    def put(key, value, overwrite, namespace):
        assert not overwrite
        store.setdefault((namespace, key), value.encode())

    fakes = {"put": put, "get": lambda key, namespace: store.get((namespace, key))}
    for name, fake in fakes.items():
        real = getattr(internal_kv, f"_internal_kv_{name}")
        monkeypatch.setattr(
            internal_kv, real.__name__, mock.create_autospec(real, side_effect=fake)
        )
    values = [ray_compat.kv_setdefault("n", b"key", value) for value in (None, "a", "b", None)]
    assert values == [None, "a", "a", "a"]


@pytest.mark.parametrize("name", ["_internal_kv_get", "_internal_kv_put"])
def test_commits_are_never_left_unpinned(monkeypatch, name):
    monkeypatch.delattr(internal_kv, name)
    with pytest.raises(ModelError, match=f"{name}.*between replicas"):
        ray_compat.kv_setdefault("n", b"key", "value")


def test_blocks_come_from_batches_without_the_bundles(monkeypatch):
    dataset = mock.create_autospec(ray.data.Dataset, instance=True)
    bundle = SimpleNamespace(block_refs=["ref"], num_rows=lambda: 3)
    dataset.iter_internal_ref_bundles.return_value = [bundle]
    dataset.iter_batches.return_value = ["batch"]
    monkeypatch.setattr(ray, "put", str.upper)
    assert list(ray_compat.iter_block_refs(dataset)) == [(["ref"], 3)]
    monkeypatch.delattr(RefBundle, "block_refs")
    assert list(ray_compat.iter_block_refs(dataset)) == [(["BATCH"], 5)]


def test_ray_data_has_the_names_that_bound_the_drivers_memory(monkeypatch):
    context = ray.data.DataContext.get_current().copy()
    ray_compat.bound_driver_memory(context, max_blocks=4, max_tasks=2)
    kind = context.get_config(backpressure_policy.ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY)[-1]
    op = mock.create_autospec(MapOperator, instance=True)
    state = mock.create_autospec(OpState, instance=True)
    op.get_stats.return_value = {"name": (statistics := [1, 2, 3])}
    op.get_autoscaling_actor_pools.return_value = []
    for queued, running, expected in [(3, 1, True), (4, 1, False), (3, 2, False)]:
        state.total_enqueued_output_blocks.return_value = queued
        op.num_active_tasks.return_value = running
        assert kind(context, {op: state}, None).can_add_input(op) is expected
    assert statistics == [1]
    del op.get_stats
    assert kind(context, {op: state}, None).can_add_input(op)
    monkeypatch.delattr(backpressure_policy, "ENABLED_BACKPRESSURE_POLICIES")
    ray_compat.bound_driver_memory(context, 4, 2)


def test_serve_http_options(monkeypatch):
    assert hasattr(serve_client.ServeControllerClient, "http_config")
    get_client = mock.create_autospec(serve.context._get_global_client, return_value=None)
    monkeypatch.setattr(serve.context, "_get_global_client", get_client)
    assert ray_compat.serve_http_options() is None
    get_client.return_value = SimpleNamespace(http_config="options")
    assert ray_compat.serve_http_options() == "options"


def test_a_running_serve_with_unknown_http_options_is_refused(monkeypatch):
    status = serve.schema.ServeStatus()
    monkeypatch.delattr(serve.context, "_get_global_client")
    monkeypatch.setattr(serve, "status", lambda: status)
    assert ray_compat.serve_http_options() is None
    status.proxies["node"] = "HEALTHY"
    with pytest.raises(ModelError, match=CURE):
        ray_compat.serve_http_options()


def test_routing_backoff():
    request = PendingRequest(args=[], kwargs={}, metadata=None, future=None)
    assert request.routing_context.should_backoff is False
    ray_compat.enable_routing_backoff(request)
    assert request.routing_context.should_backoff is True
    ray_compat.enable_routing_backoff(object())


@pytest.mark.parametrize(
    ("cause", "last_line", "expected"),
    [
        (ModelError("No such model."), "foveate.models.errors.ModelError: ", "No such model."),
        (OSError("Disk full."), "OSError: ", "OSError: Disk full."),
        (OSError("Disk full.\n  Free some."), "OSError: ", "OSError: Disk full. Free some."),
    ],
)
def test_the_message_of_a_failed_task_or_constructor(cause, last_line, expected):
    trace = f'Traceback (most recent call last):\n  File "x.py", line 1\n{last_line}{cause}\n'
    in_task = RayTaskError("f", trace, cause, proctitle="worker", ip="127.0.0.1")
    assert error_message(in_task.as_instanceof_cause()) == expected
    assert error_message(ActorDiedError(in_task)) == expected


def test_a_model_error_from_a_task_is_recognised_by_its_type():
    error = RayTaskError("f", "other text", ModelError("Two\nlines."), "worker", ip="127.0.0.1")
    assert error_message(error) == "Two\nlines."


PRIVATE_PARTS = re.compile(r"(^|\.)(_(?!_)\w+|experimental|internal|cluster_utils|core)(\.|$)")
# Undocumented attributes of public objects. Their owner's type cannot be seen in the syntax tree.
PRIVATE_ATTRIBUTES = {
    "block_refs",
    "http_config",
    "iter_internal_ref_bundles",
    "routing_context",
    "worker",
}
DOCUMENTED_VARIABLES = {"RAY_ADDRESS", "RAY_USAGE_STATS_ENABLED"}


def private_uses(source):
    """The private Ray names, patches and undocumented variables in a module's source."""
    tree = ast.parse(source)
    imported = {}  # local name: full name
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    from_ray = {local: full for local, full in imported.items() if full.split(".")[0] == "ray"}
    roots = {local.split(".")[0] for local in from_ray}
    found = [full for full in from_ray.values() if PRIVATE_PARTS.search(full)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and roots:
            owner = ast.unparse(node.value)
            is_private = node.attr in PRIVATE_ATTRIBUTES or re.match("_[^_]", node.attr)
            if re.match(r"\w*", owner)[0] in roots:
                is_patched = isinstance(node.ctx, ast.Store)
                if is_private or is_patched or PRIVATE_PARTS.search(node.attr):
                    found.append(ast.unparse(node))
            elif is_private and owner not in ("self", "cls", *imported):
                found.append(ast.unparse(node))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            is_variable = re.fullmatch(r"RAY_\w+", node.value)
            is_path = re.fullmatch(r"ray\.[\w.]+", node.value) and PRIVATE_PARTS.search(node.value)
            if is_path or (is_variable and node.value not in DOCUMENTED_VARIABLES):
                found.append(node.value)
    if roots:
        found += [full for full in imported.values() if full.startswith("unittest.mock")]
    return found


@pytest.mark.parametrize(
    "source",
    [
        "from ray._private import node",
        "import ray.data._internal.plan",
        "from ray.experimental import internal_kv",
        "from ray.serve.context import _get_global_client as get",
        "from ray import serve\nserve.context._get_global_client()",
        "import ray\nray.get_runtime_context().worker.mode",
        "import ray\nhandle._actor_id",
        "import ray\nray.init = None",
        "import ray\nfrom unittest import mock",
        "resolve_name('ray._private.worker')",
        "os.environ['RAY_event_stats'] = '0'",
    ],
)
def test_the_scan_finds_a_private_use(source):
    assert private_uses(source)


def test_no_other_source_file_uses_a_private_ray_name():
    folders = [
        "foveate",
        "deploy",
        "cluster",
        "workers",
        "processors",
        "models",
        "benchmarks",
        "examples",
    ]
    paths = {path.resolve() for folder in folders for path in (ROOT / folder).rglob("*.py")}
    found = {path.name: uses for path in paths if (uses := private_uses(path.read_text()))}
    assert found.pop("ray_compat.py") and found.pop("ray_startup.py")
    assert not found
