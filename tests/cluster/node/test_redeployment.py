"""Which commit a Serve replica gets after the model's branch has moved."""

import shutil

import pytest
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema

from foveate.cluster.node.client import NodeClient
from foveate.cluster.node.env_vars import ForwardedEnv
from foveate.cluster.node.resolution import resolve_on_local_node
from foveate.models.files import FileRequest
from tests.support.clusters import wait_until

pytestmark = pytest.mark.slow


@serve.deployment(name="model", ray_actor_options={"num_cpus": 0})
class Resolver:
    def __init__(self, hub_url):
        ForwardedEnv({"HF_ENDPOINT": hub_url, "HF_HUB_OFFLINE": "0"}, {}).apply()
        with NodeClient() as nodes:
            files = resolve_on_local_node(nodes, FileRequest(model="acme/moving"))
        self._commit = files.commits["acme/moving"]

    def commit(self):
        return self._commit


def build(args):
    return Resolver.bind(args["hub_url"])


def commits(replicas):
    def is_ready():
        application = serve.status().applications["app"]
        assert application.status != "DEPLOY_FAILED", application
        states = [deployment.replica_states for deployment in application.deployments.values()]
        return application.status == "RUNNING" and states == [{"RUNNING": replicas}]

    wait_until(is_ready, 300)
    handle = serve.get_deployment_handle("model", "app")
    wait_until(lambda: len(handle.broadcast("commit").results()) == replicas)
    return handle.broadcast("commit").results()


def apply_config(hub, replicas):
    """What `serve deploy` and KubeRay do, through the dashboard."""
    application = {
        "name": "app",
        "import_path": f"{__name__}:build",
        "args": {"hub_url": hub.url},
        "deployments": [{"name": "model", "num_replicas": replicas}],
    }
    _get_global_client().deploy_apps(ServeDeploySchema(applications=[application]))


def test_a_new_deployment_gets_the_new_commit(cpu_node, hub, tiny, tmp_path):
    def move_branch(name):
        return hub.publish("acme/moving", shutil.copytree(tiny, tmp_path / name))

    with cpu_node.job():
        serve.start(proxy_location="Disabled")
        try:
            for name in ("first", "second"):
                commit = move_branch(name)
                serve.run(build({"hub_url": hub.url}), name="app")
                assert commits(1) == [commit]

            third = move_branch("third")
            apply_config(hub, 1)
            assert commits(1) == [third]
            fourth = move_branch("fourth")
            apply_config(hub, 2)  # Serve keeps the running replica
            assert commits(2) == [third, third]
            serve.delete("app")
            apply_config(hub, 1)
            assert commits(1) == [fourth]
        finally:
            serve.shutdown()
