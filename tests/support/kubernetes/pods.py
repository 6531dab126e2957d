"""Runs a workload's Ray pods as namespace hosts, with the command that KubeRay would use."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import requests

from tests.support.clusters import wait_until
from tests.support.hosts import Host
from tests.support.kubernetes.manifests import container_of, variables_of

NETWORK = "10.99.3"
HEAD = f"{NETWORK}.1"
_CLONE_NEWNET = 0x40000000
# The pods request many more cores than the test machine has.
_LOW_CPU_SETTINGS = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_worker_niceness": "0",
}


class Pod(Host):
    """Has the container's variables and probes, and is read-only outside its volume mounts."""

    def __init__(self, name, folder, group, address, secrets):
        super().__init__(name, folder)
        self.address = address
        self._group = group
        self._container = container_of(group)
        self.models = self._home / "models"
        self._log = self._home / "ray.log"
        environment = self._environment
        environment["PATH"] = os.pathsep.join(
            [str(Path(sys.executable).parent), environment["PATH"]]
        )
        environment |= _LOW_CPU_SETTINGS
        environment["RAY_ADDRESS"] = f"{HEAD}:6379"
        for variable, value in variables_of(group).items():
            environment[variable] = (
                value if type(value) is str else secrets[value["secretKeyRef"]["key"]]
            )
        environment["HF_HOME"] = str(self.models)
        self.token = environment["RAY_AUTH_TOKEN"]
        (self._home / "ray").mkdir()
        for writable in ("/tmp", folder):
            self.run("mount", "--bind", writable, writable)
        self.run("mount", "--mkdir", "--bind", self._home / "ray", "/tmp/ray")
        self.run("mount", "-t", "tmpfs", "shared-memory", "/dev/shm")
        self.run("mount", "-o", "remount,bind,ro", "/")

    def start(self, **variables):
        limits = self._container["resources"]["limits"]
        flags = {"num-cpus": limits.get("cpu"), "num-gpus": limits.get("nvidia.com/gpu", 0)}
        flags |= self._group["rayStartParams"] | {"object-store-memory": 2**28}
        flags |= {"node-ip-address": self.address, "dashboard-agent-listen-port": 52365}
        is_head = self.address == HEAD
        role = (
            "--head --dashboard-host=0.0.0.0 --no-monitor" if is_head else f"--address={HEAD}:6379"
        )
        words = " ".join(f"--{name}={value}" for name, value in flags.items())
        self._environment |= variables
        # The shell must forward SIGTERM, so the command has KubeRay's form.
        script = f"ulimit -n $(ulimit -Hn); ray start {role} --block {words}"
        # KubeRay replaces a pod whose Ray start timed out, as it can after 30 s on a busy machine.
        for _ in range(3):
            with self._log.open("w") as log:
                command = self._inside("bash", "-c", "--", script)
                self.process = self._start_process(command, stdout=log, stderr=subprocess.STDOUT)
            self.callback(self.kill)  # before the SIGTERM, on which it would drain for minutes
            wait_until(lambda: self.process.poll() is not None or self._has_started(), 300)
            time.sleep(2)  # lets `ray start` notice a dead child
            if self.process.poll() is None:
                return
            self.kill()
        raise AssertionError(self._log.read_text())

    def _has_started(self):
        return "block forever" in self._log.read_text() and self.passes("startupProbe")

    def passes(self, kind):
        probe = self._container[kind]
        url = "http://{0}:{port}{path}".format(self.address, **probe["httpGet"])
        with contextlib.suppress(requests.RequestException):
            return requests.get(url, timeout=probe["timeoutSeconds"]).ok
        return False

    def kill(self):
        """Sends SIGKILL to every process in the pod, as when a spot node is preempted."""
        namespace = Path(f"/proc/{self.pid}/ns/uts").readlink()
        for link in Path("/proc").glob("[0-9]*/ns/uts"):
            with contextlib.suppress(OSError):
                if link.readlink() == namespace and int(link.parts[2]) != self.pid:
                    os.kill(int(link.parts[2]), signal.SIGKILL)


class Pods(contextlib.ExitStack):
    """Inside the `with`, this thread is in the head's network namespace, with no route out."""

    def __init__(self, folder, workload, secrets):
        super().__init__()
        self._folder = folder
        self._workload = workload
        self._secrets = secrets
        self.workers = []

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            head = Pod("head", self._folder, self._workload.head, HEAD, self._secrets)
            self.head = stack.enter_context(head)
            head.run("ip", "link", "add", "eth0", "type", "bridge")
            head.run("ip", "link", "set", "eth0", "address", "02:00:00:00:00:01", "up")
            head.run("ip", "address", "add", f"{HEAD}/24", "dev", "eth0")
            stack.callback(_join, stack.enter_context(Path("/proc/thread-self/ns/net").open()))
            _join(stack.enter_context(Path(f"/proc/{head.pid}/ns/net").open()))
            self.push(stack.pop_all())
        return self

    def add_worker(self, **variables):
        name = f"worker{len(self.workers)}"
        address = f"{NETWORK}.{len(self.workers) + 2}"
        pod = Pod(name, self._folder, self._workload.workers, address, self._secrets)
        self.workers.append(self.enter_context(pod))
        peer = ("peer", "name", "eth0", "netns", pod.pid)
        self.head.run("ip", "link", "add", name, "type", "veth", *peer)
        self.head.run("ip", "link", "set", name, "master", "eth0", "up")
        pod.run("ip", "address", "add", f"{address}/24", "dev", "eth0")
        pod.run("ip", "link", "set", "eth0", "up")
        pod.start(**variables)
        return pod

    def dashboard(self, method, path, **options):
        """Calls the dashboard API as the KubeRay operator does."""
        headers = {"Authorization": f"Bearer {self.head.token}"}
        url = f"http://{HEAD}:8265{path}"
        return requests.request(method, url, **{"headers": headers, "timeout": 120} | options)


def _join(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")
