"""Hosts made of Linux namespaces, with separate names, mounts and networks and no route out."""

import contextlib
import pickle
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ray import cloudpickle

from tests.support.clusters import NODE_VARIABLES, wait_until, without_hub_settings

_TOKEN = secrets.token_hex(32)
_CALL = """
import os, pickle, sys
replies = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
pickle.dump(pickle.load(sys.stdin.buffer)(), replies)
replies.flush()
"""


def need_namespaces(*tools):
    present = all(map(shutil.which, ("unshare", "ip", *tools)))
    if not present or subprocess.run(["unshare", "-num", "ip", "link"]).returncode:
        pytest.skip(f"needs {', '.join(('iproute2', *tools))} and the right to make namespaces")


class Host(contextlib.ExitStack):
    """The host name resolves to loopback, as in many containers."""

    def __init__(self, name, folder):
        super().__init__()
        self.name = name
        self._home = folder / name
        self._home.mkdir()
        # With this file and these variables, `ray start` sends no usage report.
        (self._home / "ray_bootstrap_config.yaml").write_text("{}")
        self._environment = without_hub_settings() | {
            "HOME": str(self._home),
            **NODE_VARIABLES,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled:",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": _TOKEN,
        }
        self._environment.pop("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", None)
        self.pid = self._start_process(["unshare", "-num", "sleep", "3600"]).pid
        wait_until(lambda: Path(f"/proc/{self.pid}/comm").read_text() == "sleep\n")
        (self._home / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        self.run("mount", "--bind", self._home / "hosts", "/etc/hosts")
        self.run("hostname", name)
        self.run("ip", "link", "set", "lo", "up")

    def link(self, other, interface, network):
        """This host becomes `network`.1, and the other `network`.2."""
        peer = ("peer", "name", interface, "netns", other.pid)
        self.run("ip", "link", "add", interface, "type", "veth", *peer)
        for number, host in enumerate((self, other), 1):
            host.run("ip", "address", "add", f"{network}.{number}/24", "dev", interface)
            host.run("ip", "link", "set", interface, "up")

    def start_ray(self, address, *flags):
        sizes = ("--num-cpus=1", "--num-gpus=1", f"--object-store-memory={2**27}")
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *sizes, *flags]
        log = self._home / "ray.log"
        with log.open("w") as file:
            self._start_process(self._inside(*command, f"--node-ip-address={address}"), stdout=file)
        wait_until(lambda: "Ray runtime started" in log.read_text(), 120)

    def run(self, *command, **options):
        done = subprocess.run(
            self._inside(*command), env=self._environment, capture_output=True, **options
        )
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    def call(self, function):
        """Runs the function in a new process on this host."""
        return pickle.loads(
            self.run(sys.executable, "-c", _CALL, input=cloudpickle.dumps(function))
        )

    def _inside(self, *command):
        return ["nsenter", "-t", str(self.pid), "-n", "-u", "-m", *map(str, command)]

    def _start_process(self, command, **options):
        environment = self._environment | {"PYTHONUNBUFFERED": "1"}
        process = self.enter_context(subprocess.Popen(command, env=environment, **options))
        self.callback(process.terminate)
        return process
