"""The overlays' resource figures under Ray's autoscaler, whose fake provider stands for KubeRay.

Ray's own code turns each RayCluster into node types. Placement groups stand for the replicas.
"""

import contextlib
import os
import shlex
from unittest import mock

import pytest
import ray
import requests
import typer
from ray.autoscaler._private.kuberay import autoscaling_config, node_provider

from foveate.cli import app
from foveate.cluster import autoscaler
from foveate.cluster.data.pools import ActorPools, ScalingConfig
from foveate.deploy.app import _resource_options
from foveate.deploy.config import ServerConfig
from foveate.workers.config.options import EngineOptions
from tests.support.autoscaler import AutoscalingNodes
from tests.support.clusters import Nodes
from tests.support.kubernetes.manifests import HARDWARE, Workload

pytestmark = pytest.mark.slow


def ray_cluster(workload):
    return {"metadata": {"name": "foveate", "namespace": "team"}, "spec": workload.cluster}


def job_pools(workload):
    """The pools of the job's entry point, and the most replicas that it asks for."""
    _, command, *arguments = shlex.split(workload.spec["entrypoint"])
    batch = typer.main.get_command(app).commands[command]
    flags = batch.make_context(command, arguments).params
    names = ("device", "num_threads", "tensor_parallel_size")
    options = EngineOptions(**{name: flags[name] for name in names if flags[name] is not None})
    scale = ScalingConfig.parse(flags["replicas"], 0, None)
    return ActorPools(options, scale), scale.replicas.max_size


def job_replicas(workload):
    pools, count = job_pools(workload)
    actor = pools.for_replicas()
    size = pools.options.tensor_parallel_size
    ranks = [[{"GPU": 1}] * size] if size > 1 else []
    return [[{"CPU": actor["num_cpus"], "GPU": actor["num_gpus"]}], *ranks] * count


def service_replicas(workload):
    config = ServerConfig.parse(workload.serve_config["applications"][0]["args"])
    groups = []
    for model in config.models:
        options = _resource_options(model)
        actor = options["ray_actor_options"]
        alone = [{"CPU": actor["num_cpus"], "GPU": actor.get("num_gpus", 0)}]
        groups += [options.get("placement_group_bundles", alone)] * model.max_replicas
    return groups


@contextlib.contextmanager
def reserved(replicas):
    groups = [ray.util.placement_group(bundles) for bundles in replicas]
    for group in groups:
        assert group.wait(400), f"no room for {group.bundle_specs}"
    yield
    for group in groups:
        ray.util.remove_placement_group(group)


@pytest.mark.parametrize("hardware", HARDWARE)
def test_the_most_replicas_fit_on_the_most_workers_which_then_leave(tmp_path, hardware):
    job = Workload.of(f"{hardware}/job")
    service = Workload.of(f"{hardware}/service")
    configs = [
        autoscaling_config._derive_autoscaling_config_from_ray_cr(ray_cluster(workload))
        for workload in (job, service)
    ]
    workers, service_workers = (config["available_node_types"]["workers"] for config in configs)
    assert workers == service_workers
    version = job.cluster["autoscalerOptions"]["version"]
    with AutoscalingNodes(tmp_path, {"workers": workers}, version) as nodes, nodes.job():
        with reserved(job_replicas(job)):
            assert len(nodes.workers()) == workers["max_workers"]
        with reserved(service_replicas(service)):
            assert len(nodes.workers()) > workers["min_workers"]
        nodes.wait_for_workers(workers["min_workers"])


def test_a_kuberay_head_reads_its_limits_from_the_raycluster(tmp_path, monkeypatch, caplog):
    """The autoscaler runs in another container, so the head has no monitor process."""
    job = Workload.of("cpu/job")
    client = mock.create_autospec(node_provider.KubernetesHttpApiClient)
    get = client.return_value.get
    get.return_value = ray_cluster(job)
    monkeypatch.setattr(node_provider, "KubernetesHttpApiClient", client)
    pod = {"RAY_CLUSTER_NAME": "foveate", "RAY_CLUSTER_NAMESPACE": "team"}
    with Nodes(tmp_path) as nodes:
        nodes.add(num_cpus=0, no_monitor=True)
        with nodes.job(), mock.patch.dict(os.environ, pod):
            assert job_pools(job)[0].for_replicas()["num_cpus"] == 4
            assert autoscaler.scaling_limits().capacity("CPU") == 8 * 4
            client.assert_called_with(namespace="team")
            get.assert_called_with("rayclusters/foveate")

            get.side_effect = requests.ConnectionError("refused")
            assert autoscaler.scaling_limits() is None
            assert "Cannot read the autoscaler's limits (refused)" in caplog.text
