"""A cluster under Ray's real autoscaler, whose fake node provider starts workers on loopback.

Ray's own `AutoscalingCluster` is not used: it ends every Ray process on the machine, and starts
the API server, which queries the clouds' metadata addresses.
"""

import contextlib
import os
import re
import sys
from unittest import mock

import psutil
import ray
import yaml
from ray.autoscaler._private.fake_multi_node import node_provider
from ray.autoscaler._private.kuberay import autoscaling_config

from foveate.cluster.embedded import quiet_ray
from tests.support.clusters import Nodes, wait_until

HEAD_TYPE = node_provider.FAKE_HEAD_NODE_TYPE
# A raylet starts an idle process for each of its CPUs, which are only logical here.
_VARIABLES = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_FAKE_CLUSTER": "1",
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    "AUTOSCALER_METRIC_PORT": "0",
    "RAY_OVERRIDE_NODE_ID_FOR_TESTING": node_provider.FAKE_HEAD_NODE_ID,
    "RAY_CLOUD_INSTANCE_ID": node_provider.FAKE_HEAD_NODE_ID,
    "RAY_NODE_TYPE_NAME": HEAD_TYPE,
}


class LoopbackProvider(node_provider.FakeMultiNodeProvider):
    """Runs in the autoscaler's process."""

    def __init__(self, provider_config, cluster_name):
        (flag,) = (word for word in sys.argv if word.startswith("--gcs-address="))
        super().__init__(provider_config | {"gcs_address": flag.partition("=")[2]}, cluster_name)

    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        resources = resources | {"object_store_memory": 2**27}
        resources.pop("memory", None)  # this provider would refuse it as a custom resource
        with self.lock, quiet_ray():
            super().create_node_with_resources_and_labels(
                node_config, tags, count, resources, labels
            )


def node_type(max_workers, min_workers=0, **resources):
    return {
        "resources": resources,
        "min_workers": min_workers,
        "max_workers": max_workers,
        "node_config": {},
    }


class AutoscalingNodes(Nodes):
    """A head without CPUs, and the given worker types. `version` is the autoscaler's."""

    def __init__(self, folder, worker_types, version="v2", idle_seconds=5):
        super().__init__(folder)
        config = autoscaling_config._generate_legacy_autoscaling_config_fields() | {
            "cluster_name": "test",
            "provider": {
                "type": "external",
                "module": f"{__name__}.{LoopbackProvider.__name__}",
                "launch_multiple": True,
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
            },
            "head_node_type": HEAD_TYPE,
            "available_node_types": {HEAD_TYPE: node_type(0, CPU=0), **worker_types},
            "max_workers": sum(kind["max_workers"] for kind in worker_types.values()),
            "idle_timeout_minutes": idle_seconds / 60,
            "upscaling_speed": 1000,
        }
        self._config = folder / "autoscaling.yaml"
        self._config.write_text(yaml.safe_dump(config))
        self._is_v2 = version == "v2"

    def __enter__(self):
        with mock.patch.dict(os.environ, _VARIABLES):
            self.head = self.add(
                num_cpus=0,
                autoscaling_config=str(self._config),
                _system_config={"enable_autoscaler_v2": self._is_v2},
            )
        (monitor,) = self._cluster.head_node.all_processes["monitor"]
        self._monitor = psutil.Process(monitor.process.pid)
        assert ("/v2/" in " ".join(self._monitor.cmdline())) == self._is_v2
        return self

    def __exit__(self, *_):
        """The workers are the autoscaler's children, so the head's shutdown would leave them."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._monitor.suspend()
            for process in (*self._monitor.children(recursive=True), self._monitor):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        super().__exit__()

    def workers(self):
        """The resources of each live worker."""
        nodes = (node for node in ray.nodes() if node["Alive"])
        return [node["Resources"] for node in nodes if node["NodeID"] != self.head]

    def launched(self):
        """The type of each worker that the autoscaler has asked for. Ray forgets a dead one's."""
        log = (self.logs / "logs/monitor.log").read_text()
        launches = re.findall(r"Adding (\d+) node\(s\) of type (\w+)", log)
        return [kind for count, kind in launches for _ in range(int(count))]

    def wait_for_workers(self, count, seconds=240):
        wait_until(lambda: len(self.workers()) == count, seconds)
