"""`foveate serve` starts although one of Ray's processes stalls or dies, or says why not."""

import contextlib
import socket
import time

import psutil
import pytest
from ray import serve

from tests.support.clusters import is_running, wait_until
from tests.support.server import Server

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
FLAGS = ("--served-model-name", "tiny", "--num-threads", 1)
RAYLET = "raylet/raylet"


def first_process(server, title):
    """Polls quickly, to catch the process before it is ready. A raylet's flags name the others."""
    deadline = time.monotonic() + 200
    while time.monotonic() < deadline and server.process.poll() is None:
        for process in psutil.Process(server.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if title in "".join(process.cmdline()[:3]) and is_running(process.pid):
                    return process
        time.sleep(0.01)
    raise AssertionError(server.log)


def assert_fails_in_one_line(server, cause):
    try:
        assert server.process.wait(300) == 1
    finally:
        server.process.kill()
    last_line = server.log.splitlines()[-1]
    assert last_line.startswith("Error: ") and cause in last_line, server.log
    return last_line


@pytest.mark.parametrize(
    ("title", "seconds"), [("ray::ProxyActor", 25), (RAYLET, 40), ("dashboard/agent.py", 20)]
)
def test_it_starts_although_a_process_is_paused(tmp_path, tiny, title, seconds):
    server = Server(tmp_path, tiny, *FLAGS)
    process = first_process(server, title)
    process.suspend()
    time.sleep(seconds)
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()
    with server:
        assert server.chat("tiny", HELLO).choices
    assert "Trying again" not in server.log


def test_it_starts_although_the_first_raylet_dies(tmp_path, tiny):
    server = Server(tmp_path, tiny, *FLAGS)
    first_process(server, RAYLET).kill()
    with server:
        assert server.chat("tiny", HELLO).choices
        assert len(server.processes("gcs/gcs_server")) == 1


def test_a_proxy_that_stays_paused_is_reported_in_one_line(tmp_path, tiny):
    server = Server(tmp_path, tiny, *FLAGS)
    proxy = first_process(server, "ray::ProxyActor")
    proxy.suspend()
    try:
        assert_fails_in_one_line(server, "Ray Serve could not start")
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            proxy.kill()
    assert "Traceback" not in server.log


def test_a_taken_port_on_a_cluster_is_reported_and_leaves_no_serve(cpu_node, tmp_path, tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        server = Server(tmp_path, tiny, *FLAGS, "--address", cpu_node.address, "--port", port)
        assert_fails_in_one_line(server, f"could not start at http://127.0.0.1:{port}")
    with cpu_node.job():
        wait_until(lambda: not serve.status().proxies)
