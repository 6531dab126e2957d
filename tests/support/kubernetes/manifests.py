"""The Kubernetes manifests, as kustomize renders them."""

import functools
import subprocess
from dataclasses import dataclass
from pathlib import Path

import yaml

from tests.support.clusters import ROOT
from tests.support.programs import need_programs

MANIFESTS = ROOT / "deploy/kubernetes"
HARDWARE = sorted(path.name for path in (MANIFESTS / "overlays").iterdir())
OVERLAYS = sorted(f"{path.parent.name}/{path.name}" for path in MANIFESTS.glob("overlays/*/*"))


@functools.cache
def _text(folder):
    need_programs("kubectl")
    done = subprocess.run(["kubectl", "kustomize", folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def render(folder: Path):
    """The rendered objects, keyed by kind."""
    objects = list(yaml.load_all(_text(folder), yaml.CSafeLoader))
    by_kind = {resource["kind"]: resource for resource in objects}
    assert len(by_kind) == len(objects)
    return by_kind


@dataclass
class Workload:
    resource: dict  # the RayCluster, RayService or RayJob
    policy: dict

    @classmethod
    def of(cls, overlay):
        """Takes a name such as gpu/service, or the absolute path of another overlay."""
        objects = render(MANIFESTS / "overlays" / overlay)
        policy = objects.pop("NetworkPolicy")
        (resource,) = objects.values()
        return cls(resource, policy)

    @property
    def spec(self):
        return self.resource["spec"]

    @property
    def cluster(self):
        return self.spec.get("rayClusterConfig") or self.spec.get("rayClusterSpec") or self.spec

    @property
    def head(self):
        return self.cluster["headGroupSpec"]

    @property
    def workers(self):
        (group,) = self.cluster["workerGroupSpecs"]
        return group

    @property
    def templates(self):
        """The pod templates, keyed by role."""
        found = {"head": self.head["template"], "worker": self.workers["template"]}
        submitter = self.spec.get("submitterPodTemplate")
        return found | ({"submitter": submitter} if submitter else {})

    @property
    def pods(self):
        return [
            {"apiVersion": "v1", "kind": "Pod", "spec": template["spec"]}
            | {"metadata": template["metadata"] | {"name": name}}
            for name, template in self.templates.items()
        ]

    @property
    def serve_config(self):
        return yaml.safe_load(self.spec["serveConfigV2"])


def container_of(group):
    (container,) = group["template"]["spec"]["containers"]
    return container


def variables_of(group):
    """Each environment variable's `value`, or else its `valueFrom`."""
    return {
        entry["name"]: entry.get("value") or entry["valueFrom"]
        for entry in container_of(group)["env"]
    }


def selects(selector, labels):
    assert selector.keys() == {"matchLabels"}
    return selector["matchLabels"].items() <= labels.items()
