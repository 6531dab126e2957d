"""Requests that outlast `shutdown_timeout` end with an error in OpenAI's format."""

import json
import signal

import openai
import pytest
from openai.types.responses import ResponseErrorEvent
from ray import serve

from tests.support.clusters import wait_until
from tests.support.server import Server

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"max_tokens": 60_000, "ignore_eos": True}
FLAGS = ("--served-model-name", "tiny", "--num-threads", 1, "--max-num-seqs", 3)


@pytest.mark.parametrize(("timeout", "second_signal"), [(1, None), (600, signal.SIGINT)])
def test_requests_in_every_stage_get_an_error(tmp_path, long_context, timeout, second_signal):
    with Server(tmp_path, long_context, *FLAGS, "--shutdown-timeout", timeout) as server:
        stream = server.chat("tiny", HELLO, 60_000, {"ignore_eos": True}, stream=True)
        raw_stream = server.begin("tiny", HELLO, stream=True, **ENDLESS).getresponse()
        body = {"input": "Hello", "logit_bias": {"70": 100}, "stream": True}
        events = server.post("/v1/responses", body, stream=True)
        waiting = [server.begin("tiny", HELLO, stream=kind, **ENDLESS) for kind in (True, False)]
        server.wait_for("tiny", queued_requests=5)
        server.process.terminate()
        if second_signal:
            wait_until(lambda: "Finishing 5 requests" in server.log)
            server.process.send_signal(second_signal)

        with pytest.raises(openai.APIError, match="shut down before this answer") as caught:
            list(stream)
        assert caught.value.code == "shutting_down"
        assert raw_stream.read().endswith(b'"shutting_down"}}\n\ndata: [DONE]\n\n')
        name, data = events.text.split("\n\n")[-3].split("\ndata: ")
        assert name == "event: error"
        assert ResponseErrorEvent.model_validate_json(data).code == "shutting_down"
        for response in (connection.getresponse() for connection in waiting):
            assert response.status == 503
            assert json.load(response)["error"]["code"] == "shutting_down"
        assert server.process.wait(60) == 0
    assert "5 requests are cut off" in server.log and "Traceback" not in server.log


def test_a_stream_gets_an_error_when_serve_deletes_the_application(
    cpu_node, tmp_path, long_context
):
    flags = (*FLAGS, "--shutdown-timeout", 1, "--address", cpu_node.address)
    with Server(tmp_path, long_context, *flags) as server, cpu_node.job():
        stream = server.chat("tiny", HELLO, 60_000, {"ignore_eos": True}, stream=True)
        serve.delete("foveate")
        with pytest.raises(openai.APIError, match="try again"):
            list(stream)
