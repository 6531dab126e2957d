"""Validates the manifests against a real kube-apiserver."""

import json
import re
import shutil

import pytest
import yaml

from tests.support.clusters import ROOT, wait_until
from tests.support.kubernetes.control_plane import ControlPlane
from tests.support.kubernetes.manifests import MANIFESTS, OVERLAYS, Workload, container_of

DRY_RUN = ("apply", "--namespace=foveate", "--dry-run=server", "--validate=strict")


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        plane.install_kuberay_crds()
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": "foveate", "labels": labels}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        plane.kubectl("create", "-f-", objects=[namespace])
        yield plane


def assert_is_accepted(plane, workload):
    """A CRD checks only a pod template's schema, so each template is also submitted as a Pod."""
    objects = [workload.resource, workload.policy, *workload.pods]
    printed = plane.kubectl(*DRY_RUN, "--warnings-as-errors", "-f-", objects=objects)
    assert printed.count("created (server dry run)") == len(objects)


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_an_overlay_passes_a_strict_dry_run(plane, overlay):
    assert_is_accepted(plane, Workload.of(overlay))


@pytest.mark.parametrize(
    ("overlay", "file", "right", "wrong"),
    [
        ("cpu/cluster", "base/cluster/cluster.yaml", "maxReplicas", "maxReplica"),
        ("gpu/service", "base/cluster/cluster.yaml", "sizeLimit", "sizelimit"),
        ("tensor-parallel/job", "base/job/job.yaml", "backoffLimit", "backOffLimit"),
    ],
)
def test_a_planted_typo_fails_it(plane, tmp_path, overlay, file, right, wrong):
    copy = shutil.copytree(MANIFESTS, tmp_path / "copy")
    (copy / file).write_text((copy / file).read_text().replace(right, wrong))
    done = plane.attempt(*DRY_RUN, "-k", copy / "overlays" / overlay)
    assert done.returncode and re.search(rf'unknown field "spec\S*\.{wrong}"', done.stderr)


def test_a_pod_that_may_be_root_fails_it(plane):
    workload = Workload.of("cpu/job")
    workload.spec["submitterPodTemplate"]["spec"]["securityContext"]["runAsNonRoot"] = False
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        assert_is_accepted(plane, workload)


def test_the_manuals_overlay_passes_it(plane, tmp_path):
    (text,) = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text())
    shutil.copytree(MANIFESTS, tmp_path / "deploy/kubernetes")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/kustomization.yaml").write_text(text)
    workload = Workload.of(tmp_path / "mine")
    assert_is_accepted(plane, workload)
    (image,) = yaml.safe_load(text)["images"]
    for group in (workload.head, workload.workers):
        assert container_of(group)["image"] == f"{image['newName']}:cuda"
    volumes = {volume["name"]: volume for volume in workload.templates["worker"]["spec"]["volumes"]}
    assert "persistentVolumeClaim" in volumes["models"]


def test_requests_go_only_to_the_pod_that_has_a_proxy(plane):
    """KubeRay selects every pod, and all are ready. The EndpointSlice controller then decides."""
    workload, addresses = Workload.of("gpu/service"), {"head": "10.0.0.1", "worker": "10.0.0.2"}
    spec = workload.spec["serveService"]["spec"] | {"selector": {"foveate/workload": "service"}}
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "serve"}, "spec": spec}

    def ports_by_address():
        selector = "--selector=kubernetes.io/service-name=serve"
        slices = json.loads(plane.kubectl("get", "endpointslices", selector, "-ojson"))["items"]
        found = {
            endpoint["addresses"][0]: [port["port"] for port in endpoint_slice["ports"] or ()]
            for endpoint_slice in slices
            for endpoint in endpoint_slice["endpoints"] or ()
            if endpoint["conditions"]["ready"]
        }
        return found if len(found) == len(addresses) else None

    with plane.controller("endpointslice-controller") as is_alive:
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node"}}
        pods = [pod | {"spec": pod["spec"] | {"nodeName": "node"}} for pod in workload.pods]
        plane.kubectl("create", "-f-", objects=[node, service, *pods])
        for name, address in addresses.items():
            status = {"podIP": address, "conditions": [{"type": "Ready", "status": "True"}]}
            patch = json.dumps({"status": status})
            plane.kubectl("patch", "pod", name, "--subresource=status", "--patch", patch)
        found = wait_until(lambda: is_alive() and ports_by_address())
    assert found == {addresses["head"]: [8000], addresses["worker"]: []}
