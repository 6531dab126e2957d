"""A burst of requests, and the death of the gateway or the proxy, on a private server."""

import contextlib
import json
import resource
import select

import pytest
import requests

from tests.support.clusters import wait_until
from tests.support.server import Server

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"max_tokens": 60_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_context):
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 2**16), hard_limit))
    flags = ("--served-model-name", "tiny", "--num-threads", 1, "--max-num-seqs", 8)
    with Server(tmp_path_factory.mktemp("overload"), long_context, *flags) as server:
        yield server


def aborted(server):
    return server.metric("request_success_total", "tiny", finished_reason="abort")


def test_refusals_and_metrics_overtake_a_burst(server):
    capacity = 8 + 1024
    clients = [server.begin("tiny", HELLO, **ENDLESS) for _ in range(1500)]
    answered = select.poll()
    for client in clients:
        answered.register(client.sock, select.POLLIN)
    wait_until(lambda: len(answered.poll(0)) == 1500 - capacity, 120)
    assert server.metric("queued_requests", "tiny") < capacity  # the others are still going in
    assert clients[-1].getresponse().status == 429
    wait_until(lambda: server.metric("queued_requests", "tiny") == capacity, 180)
    assert server.metric("admission_rejections_total", "tiny") == 1500 - capacity
    for client in clients:
        client.close()
    wait_until(lambda: server.metric("queued_requests", "tiny") == 0, 180)
    server.wait_until_idle("tiny")
    assert aborted(server) < 100  # those that waited never reached the engine
    assert server.chat("tiny", HELLO).choices


@pytest.mark.parametrize("title", ["ServeReplica:foveate:gateway", "ProxyActor"])
def test_answers_are_dropped_when_their_way_to_the_client_dies(server, title):
    def is_dropped():
        with contextlib.suppress(requests.RequestException, ValueError):  # while it restarts
            return aborted(server) == before + 8

    before = aborted(server)
    clients = [server.begin("tiny", HELLO, stream=n % 2 == 1, **ENDLESS) for n in range(8)]
    server.wait_for("tiny", num_requests_running=8)
    (process,) = server.processes(title)
    process.kill()
    if "gateway" in title:
        response = clients[0].getresponse()
        assert (response.status, json.load(response)["error"]["code"]) == (503, "gateway_lost")
    wait_until(is_dropped, 180)
    server.wait_until_idle("tiny")
    assert server.chat("tiny", HELLO).choices
