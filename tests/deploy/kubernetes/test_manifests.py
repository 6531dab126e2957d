"""Consistency between the manifests, the image and Foveate that no schema checks."""

import pkgutil
import shlex

import pytest
import typer.main
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.serve.schema import ServeDeploySchema

from foveate import build_app
from foveate.cli import app
from foveate.cluster.data.pools import PoolSize
from foveate.cluster.ray_compat import SERVE_PROXY_CALLBACK_ENV, SERVE_WORKER_ENV
from foveate.deploy.config import ServerConfig
from foveate.deploy.gateway.pacing import proxy_middleware
from foveate.deploy.messages import GATEWAY
from foveate.processors.media.pixel_budget import total_bytes
from tests.support.kubernetes.dockerfile import build_arguments, texts_of
from tests.support.kubernetes.manifests import (
    HARDWARE,
    OVERLAYS,
    Workload,
    container_of,
    selects,
    variables_of,
)

DRAIN = "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"


def node_types(workload):
    """The head and a worker, as Ray's autoscaler reads them."""
    resource = {"metadata": {"name": "test", "namespace": "test"}, "spec": workload.cluster}
    types = _derive_autoscaling_config_from_ray_cr(resource)["available_node_types"]
    return types["headgroup"], types[workload.workers["groupName"]]


def room(workload, resource, limit):
    _, worker = node_types(workload)
    return worker["resources"].get(resource, 0) * worker[limit]


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_pods_suit_the_image(overlay):
    workload, has_gpus = Workload.of(overlay), not overlay.startswith("cpu/")
    assert workload.cluster["rayVersion"] == build_arguments()["RAY_VERSION"]
    for template in workload.templates.values():
        user, (container,) = template["spec"]["securityContext"], template["spec"]["containers"]
        assert ["{runAsUser}:{runAsGroup}".format(**user)] == texts_of("USER")
        assert container["image"] == ("foveate:cuda" if has_gpus else "foveate:cpu")
    for group in (workload.head, workload.workers):
        writable = {mount["mountPath"] for mount in container_of(group)["volumeMounts"]}
        home = texts_of("WORKDIR")[-1]
        assert writable == {variables_of(group)["HF_HOME"], home, "/tmp", "/dev/shm"}
        volumes = {volume["name"]: volume for volume in group["template"]["spec"]["volumes"]}
        gibibytes = int(volumes["shared-memory"]["emptyDir"]["sizeLimit"].removesuffix("Gi"))
        assert int(group["rayStartParams"]["object-store-memory"]) < gibibytes * 2**30


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_only_workers_have_room_for_a_model(overlay):
    workload, has_gpus = Workload.of(overlay), not overlay.startswith("cpu/")
    head, worker = node_types(workload)
    assert not head["resources"].get("CPU") and not head["resources"].get("GPU")
    assert worker["resources"].get("GPU", 0) == has_gpus
    tolerated = {
        toleration["key"] for toleration in workload.templates["worker"]["spec"]["tolerations"]
    }
    assert ("nvidia.com/gpu" in tolerated) == has_gpus
    assert any("spot" in key for key in tolerated) == overlay.endswith("/job")
    assert "tolerations" not in workload.templates["head"]["spec"]


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_a_network_policy_selects_only_its_workload(overlay):
    workload = Workload.of(overlay)
    policy = workload.policy["spec"]
    among_pods, from_operator, *from_anywhere = policy["ingress"]
    assert among_pods == {"from": [{"podSelector": policy["podSelector"]}]}
    assert from_operator["from"] and from_operator["ports"] == [{"port": 8265}]
    assert from_anywhere == [{"ports": [{"port": 8000}]}] * overlay.endswith("/service")
    for other in map(Workload.of, ("cpu/cluster", "cpu/service", "cpu/job")):
        is_same = other.resource["kind"] == workload.resource["kind"]
        assert (other.policy["metadata"] == workload.policy["metadata"]) == is_same
        for template in other.templates.values():
            assert selects(policy["podSelector"], template["metadata"]["labels"]) == is_same


@pytest.mark.parametrize("hardware", HARDWARE)
def test_the_service_builds_and_fits_its_workers(hardware):
    workload = Workload.of(f"{hardware}/service")
    schema = ServeDeploySchema.model_validate(workload.serve_config)
    (application,) = schema.applications
    assert application.import_path == "foveate:build_app" and build_app(application.args)
    assert [deployment.name for deployment in application.deployments] == [GATEWAY]
    port = {"name": "serve", "containerPort": schema.http_options.port}
    assert port in container_of(workload.head)["ports"]

    models = ServerConfig.parse(application.args).models
    assert len(models) == 2 and all(model.min_replicas < model.max_replicas for model in models)
    for count, limit in (("min_replicas", "min_workers"), ("max_replicas", "max_workers")):
        cpus = sum(getattr(model, count) * model.num_cpus for model in models)
        gpus = sum(
            getattr(model, count) * (model.options.gpu_share or model.options.tensor_parallel_size)
            for model in models
            if model.options.device != "cpu"
        )
        assert cpus <= room(workload, "CPU", limit) and gpus <= room(workload, "GPU", limit)


@pytest.mark.parametrize("hardware", HARDWARE)
def test_a_full_worker_has_memory_for_each_replicas_images(hardware):
    workload = Workload.of(f"{hardware}/service")
    models = ServerConfig.parse(workload.serve_config["applications"][0]["args"]).models
    limits = container_of(workload.workers)["resources"]["limits"]
    volumes = workload.workers["template"]["spec"]["volumes"]
    (shared,) = (v["emptyDir"]["sizeLimit"] for v in volumes if v["name"] == "shared-memory")
    replicas = int(limits["cpu"]) // min(model.num_cpus for model in models)
    images = max(total_bytes(model.options.image_limits.memory_bytes) for model in models) / 2**30
    # In GiB, as the manual states: 4 for the rest of a replica, and 1 for Ray.
    needed = replicas * (images + 4) + int(shared.removesuffix("Gi")) + 1
    assert needed <= int(limits["memory"].removesuffix("Gi"))


@pytest.mark.parametrize("hardware", HARDWARE)
def test_the_service_has_its_key_and_time_to_finish(hardware):
    workload = Workload.of(f"{hardware}/service")
    seconds = ServerConfig.parse(workload.serve_config["applications"][0]["args"]).shutdown_timeout
    assert seconds < workload.spec["rayClusterDeletionDelaySeconds"]
    for group in (workload.head, workload.workers):
        variables, pod = variables_of(group), group["template"]["spec"]
        assert seconds < int(variables[DRAIN]) < pod["terminationGracePeriodSeconds"]
        assert "optional" not in variables["FOVEATE_API_KEY"]["secretKeyRef"]


@pytest.mark.parametrize("hardware", HARDWARE)
def test_the_service_has_the_transport_and_the_pacing_of_an_embedded_ray(hardware):
    workload = Workload.of(f"{hardware}/service")
    transport = {name: value for name, value in SERVE_WORKER_ENV.items() if "GRPC" in name}
    for group in (workload.head, workload.workers):
        variables = variables_of(group)
        assert transport and transport.items() <= variables.items()
        assert pkgutil.resolve_name(variables[SERVE_PROXY_CALLBACK_ENV]) is proxy_middleware


@pytest.mark.parametrize("hardware", HARDWARE)
def test_the_jobs_command_parses_and_fits_its_workers(hardware):
    workload = Workload.of(f"{hardware}/job")
    assert "\n" not in workload.spec["entrypoint"]  # the submitter's shell would end it there
    program, name, *words = shlex.split(workload.spec["entrypoint"])
    flags = typer.main.get_command(app).commands[name].make_context(name, words).params
    assert (program, flags["address"], flags["overwrite"]) == ("foveate", "auto", False)
    resource, each = ("CPU", flags["num_threads"])
    if flags["device"] == "cuda":
        resource, each = "GPU", flags["tensor_parallel_size"] or 1
    replicas = PoolSize.parse("replicas", flags["replicas"], 1)
    assert replicas.min_size * each == room(workload, resource, "min_workers")
    assert replicas.max_size * each == room(workload, resource, "max_workers")
