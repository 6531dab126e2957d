"""Real multi-node Ray clusters on loopback, and checks for leaked actors and resources."""

import contextlib
import itertools
import os
import shutil
import time
from pathlib import Path
from unittest import mock

import psutil
import ray
from ray.cluster_utils import Cluster, reset_auth_token_state

from foveate.cluster.embedded import quiet_ray
from foveate.cluster.node.client import NAMESPACE
from foveate.cluster.ray_compat import SERVE_CONTROLLER_ENV
from tests.support.environment import STARTUP

ROOT = Path(__file__).parents[2]
# No test reads Ray's metrics, which cost CPU time even when idle.
NODE_VARIABLES = {
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(STARTUP)]),
    "RAY_enable_metrics_collection": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    **SERVE_CONTROLLER_ENV,  # for tests that start Serve themselves, on a busy machine
}


def without_hub_settings():
    return {name: value for name, value in os.environ.items() if not name.startswith("HF_")}


@contextlib.contextmanager
def client_environment():
    """Lets this process and its children connect to test clusters and contact nothing else."""
    with mock.patch.dict(os.environ, RAY_AUTH_MODE="token"), quiet_ray():
        reset_auth_token_state()  # Ray caches the mode, which another cluster may have changed
        yield


class Nodes:
    """By default each node has a separate `HF_HOME`, and no other hub setting."""

    def __init__(self, folder):
        self._folder = folder
        self._cluster = Cluster()
        self._nodes = {}  # by node id
        self.homes = {}  # by node id

    def add(self, separate_home=True, object_store_memory=2**27, **resources):
        home = self._folder / f"home-{len(self.homes)}"
        variables = without_hub_settings() | {"HF_HOME": str(home)} if separate_home else os.environ
        with mock.patch.dict(os.environ, variables | NODE_VARIABLES, clear=True), quiet_ray():
            os.environ["RAY_AUTH_MODE"] = "token"
            node = self._cluster.add_node(
                include_dashboard=False,
                include_log_monitor=False,  # it would poll the log files, and no test reads it
                node_ip_address="127.0.0.1",
                object_store_memory=object_store_memory,
                **resources,
            )
        self.homes[node.node_id] = home
        self._nodes[node.node_id] = node
        return node.node_id

    def kill(self, node_id):
        with quiet_ray():
            self._cluster.remove_node(self._nodes[node_id], allow_graceful=False)

    def empty_caches(self):
        for home in self.homes.values():
            shutil.rmtree(home, ignore_errors=True)

    @property
    def address(self):
        return self._cluster.address

    @property
    def logs(self):
        return Path(self._cluster.head_node.get_session_dir_path())

    @contextlib.contextmanager
    def job(self, **variables):
        """Connects this process to the head node, with the given hub settings."""
        environment = without_hub_settings() | variables
        with mock.patch.dict(os.environ, environment, clear=True), client_environment():
            ray.init(self.address, log_to_driver=False, logging_level="error")
            try:
                yield
            finally:
                ray.shutdown()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with mock.patch.dict(os.environ), quiet_ray():  # the shutdown sets RAY_AUTH_MODE
            self._cluster.shutdown()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition stayed false"
        time.sleep(0.1)
    return result


def live_actors(kind):
    actors = ray._private.state.actors().values()
    return [a for a in actors if a["ActorClassName"] == kind and a["State"] != "DEAD"]


def drivers():
    named = ray.util.list_named_actors(all_namespaces=True)
    return [entry["name"] for entry in named if entry["namespace"] == NAMESPACE]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_nothing_is_left():
    def groups():
        return [g for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"]

    wait_until(lambda: not live_actors("Worker") and not groups())
    wait_until(lambda: ray.available_resources().get("GPU") == ray.cluster_resources().get("GPU"))


def worker_group_of(llm):
    return llm._engine.core.executor.worker_group


def pids_of(worker_group):
    """The process id of each rank."""
    actors = ray._private.state.actors()
    pids = [actors[worker._actor_id.hex()]["Pid"] for worker in worker_group._workers]
    assert all(pids)  # a signal to 0 would go to the whole process group
    return pids


def at_step(llm, number, action):
    """Runs `action` just before the step with this number is sent to the ranks."""
    executor = llm._engine.core.executor
    count = itertools.count()
    launch = executor.launch
    executor.launch = lambda step: (next(count) == number and action(), launch(step))[1]
