"""Large bodies and bursts, on the gateway's own parts and without a server."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.requests import Request

from foveate.deploy.gateway.bodies import read_body
from foveate.deploy.gateway.json_size import JsonSizeCheck
from foveate.deploy.gateway.pacing import BurstPacer, answer_pings
from foveate.deploy.protocol.errors import ApiError
from foveate.deploy.protocol.requests import ChatRequest


def read(fields, kind=ChatRequest, received=None):
    content = json.dumps(fields).encode()
    parts = [content[n : n + 2**16] for n in range(0, len(content), 2**16)]

    async def receive():
        return {"type": "http.request", "body": parts.pop(0), "more_body": bool(parts)}

    request = Request(
        {"type": "http", "headers": [(b"content-type", b"application/json")]}, receive
    )
    with ThreadPoolExecutor(1) as thread:
        charge = ([] if received is None else received).append
        return asyncio.run(read_body(request, kind, 2**27, charge, thread))[0]


@pytest.mark.parametrize("part", [{"type": "text", "text": ""}, ""])
def test_a_body_of_empty_parts_is_refused_before_most_of_it_is_read(part):
    message = {"role": "user", "content": [part] * 4000}
    received = []
    with pytest.raises(ApiError, match="fewer messages and parts"):
        read({"messages": [message] * 80}, received=received)
    assert sum(received) < 1_200_000


def test_the_longest_conversation_is_admitted_and_validated_off_the_loop():
    class Watched(ChatRequest):
        def model_post_init(self, _):
            threads.append(threading.current_thread())

    threads = []
    text = json.dumps([{"a": '\\"'}] * 20) + "," * 150  # punctuation in text does not count
    message = {"role": "user", "content": [{"type": "text", "text": text}] * 2}
    assert len(read({"messages": [message] * 4096}, Watched).messages) == 4096
    assert threads and threading.current_thread() not in threads


def test_validation_stops_at_the_first_bad_part():
    with pytest.raises(ValueError, match=r"^1 validation error"):
        ChatRequest.model_validate({"messages": [{"role": "user", "content": [1] * 50}] * 50})


@pytest.mark.parametrize("step", [1, 2, 3, 1000])
def test_fields_are_counted_wherever_a_body_is_cut(step):
    texts = ['"', "\\", '\\"', '":', "\\\\", "a:{", "\n:", "é:"]
    content = json.dumps(dict(zip(texts, reversed(texts), strict=True))).encode()
    check = JsonSizeCheck()
    for start in range(0, len(content), step):
        check.feed(content[start : start + step])
    assert (check._fields, check._objects, check._values) == (len(texts), 1, len(texts) - 1)


class Client:
    def __init__(self, app, method="POST"):
        self.sent = []
        self.messages = asyncio.Queue()
        self.messages.put_nowait({"type": "http.request", "body": b""})
        scope = {"type": "http", "method": method, "client": self}
        self.task = asyncio.create_task(app(scope, self.messages.get, self._send))

    async def _send(self, message):
        self.sent.append(message)


def test_in_a_burst_health_and_refusals_overtake_the_waiting_requests():
    async def run():
        started = []
        ended = []
        refusals = []

        async def routes(scope, receive, send):
            started.append(scope["client"])
            if scope["method"] == "POST":
                while (await receive())["type"] != "http.disconnect":
                    pass
                ended.append(scope["client"])

        async def gateway(scope, receive, send):
            await asyncio.sleep(0.001)
            await answer_pings(routes, 1280, refusals.append)(scope, receive, send)

        pacer = BurstPacer(gateway)
        clients = [Client(pacer) for _ in range(1500)]
        await Client(pacer, "GET").task
        await asyncio.gather(*(client.task for client in clients[1280:]))
        assert len(started) < 100
        assert {client.sent[0]["status"] for client in clients[1280:]} == {429}
        while len(started) < 1281:
            await asyncio.sleep(0.01)
        assert [client for client in started if client in clients] == clients[:1280]
        assert sum(refusals) == 220

        for client in clients[:1280]:
            client.messages.put_nowait({"type": "http.disconnect"})
        await Client(pacer, "GET").task
        assert len(ended) < 100
        late = Client(pacer)
        while late not in started:
            await asyncio.sleep(0.01)
        assert len(ended) == 1280 and ended.index(clients[1279]) <= 16

    asyncio.run(asyncio.wait_for(run(), 60))


def test_a_request_that_serve_leaves_unanswered_gets_an_api_error():
    async def dead_gateway(scope, receive, send):
        pass

    async def run():
        client = Client(BurstPacer(dead_gateway))
        await client.task
        return client.sent

    start, body = asyncio.run(run())
    assert start["status"] == 503 and json.loads(body["body"])["error"]["code"] == "gateway_lost"
