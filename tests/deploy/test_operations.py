"""Queues, replicas, failures and shutdown, on a private server. The last test stops it."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from foveate import SamplingParams
from tests.support.clusters import is_running, wait_until
from tests.support.pictures import picture
from tests.support.server import Server, about, data_url

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"max_tokens": 60_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_context):
    folder = tmp_path_factory.mktemp("operations")
    for name in ("narrow", "broken"):
        shutil.copytree(long_context, folder / "models" / name)
    (folder / "models/broken/model.safetensors").write_bytes(b"junk")
    asleep = {"min_replicas": 0, "max_replicas": 1, "downscale_delay_s": 4}
    models = [
        {"model": "models/narrow", "max_num_seqs": 2, "max_num_queued_reqs": 14},
        {"model": str(long_context), "served_model_name": "pair", "replicas": 2},
        {"model": str(long_context), "served_model_name": "sleepy", "autoscaling": asleep},
        {"model": "models/broken", "served_model_name": "broken"},
    ]
    models[0]["max_num_batched_tokens"] = 2  # so that a prefill takes a while
    models[2]["model_impl"] = "transformers"
    flags = ("--max-queued-bytes", 3_000_000, "--num-threads", 1, "--dtype", "float32")
    with Server(folder, *flags, settings={"models": models}) as server:
        yield server


def test_a_model_that_fails_leaves_the_others_serving(server):
    assert server.chat("models/narrow", HELLO).model == "models/narrow"
    with pytest.raises(
        openai.InternalServerError, match=r"could not start.*model\.safetensors"
    ) as e:
        server.chat("broken", HELLO)
    assert e.value.status_code == 503
    assert "broken: failed. " in server.log
    assert server.get("/health").status_code == 503
    assert server.get("/health?model=pair").status_code == 200
    assert "model.safetensors" in server.state("broken")["cause"]
    assert "model.safetensors" not in server.get("/health", headers={}).text


def test_a_full_queue_gives_429_and_a_disconnect_frees_a_slot_in_any_state(server):
    model = "models/narrow"
    aborted = server.metric("request_success_total", model, finished_reason="abort")
    rejected = server.metric("admission_rejections_total", model)
    clients = [server.begin(model, HELLO, stream=True, **ENDLESS)]
    assert clients[0].getresponse().status == 200
    clients.append(server.begin(model, about(question="a" * 60_000), **ENDLESS))
    server.wait_for(model, num_requests_running=2)
    # Eight wait in the engine, and four in Serve.
    clients += [server.begin(model, HELLO, stream=n % 2 == 0, **ENDLESS) for n in range(12)]
    server.wait_for(model, queued_requests=14, num_requests_waiting=8)

    with pytest.raises(openai.RateLimitError, match="max_num_queued_reqs") as caught:
        server.chat(model, HELLO)
    assert int(caught.value.response.headers["Retry-After"]) > 0
    assert server.metric("admission_rejections_total", model) == rejected + 1
    assert server.chat("pair", HELLO).choices

    for client in clients[2:]:
        client.close()
    server.wait_for(model, queued_requests=2, num_requests_waiting=0, num_requests_running=2)
    clients[1].close()
    server.wait_for(model, num_requests_running=1)
    clients[0].sock.shutdown(2)  # its response keeps the socket open
    server.wait_until_idle(model)
    assert server.metric("request_success_total", model, finished_reason="abort") >= aborted + 10
    assert server.metric("prompt_tokens_total", model) < 60_000


def test_the_queue_is_bounded_in_bytes(server):
    large = about(picture(750, 750))
    assert 1_500_000 < len(json.dumps(large)) < 3_000_000
    holder = server.begin("pair", large, **ENDLESS)
    server.wait_for("pair", num_requests_running=1)
    with pytest.raises(openai.RateLimitError, match="max_queued_bytes"):
        server.chat("pair", large)
    assert server.chat("pair", HELLO).choices
    holder.close()
    server.wait_until_idle("pair")
    assert server.chat("pair", about(data_url(picture(1100, 1100)))).choices  # alone, it fits


@pytest.mark.slow
def test_an_image_is_routed_to_the_same_replica_unless_it_is_busy(server):
    def requests_by_replica(name="request_params_n_count"):
        return {s.labels["engine"]: s.value for s in server.samples(name, model_name="pair")}

    server.wait_until_idle("pair")
    before = requests_by_replica()
    for seed in range(20):
        for turn in range(3):
            usage = server.chat("pair", about(picture(60, 60, seed), question=f"{turn}?"), 1).usage
            assert (usage.prompt_tokens_details.cached_tokens > 30) == (turn > 0)
    server.wait_until_idle("pair")
    taken = [count - before[name] for name, count in requests_by_replica().items()]
    assert sum(taken) == 60 and len(taken) == 2 and all(n and n % 3 == 0 for n in taken)

    # Serve's default would admit only five requests to a replica.
    clients = [server.begin("pair", about(picture(60, 60)), **ENDLESS) for _ in range(40)]
    server.wait_for("pair", num_requests_running=40)
    assert min(requests_by_replica("num_requests_running").values()) >= 12
    for client in clients:
        client.close()
    server.wait_until_idle("pair")


def test_a_dead_replica_is_replaced(server, long_context_llm):
    model, params = "models/narrow", {"max_tokens": 1500, "ignore_eos": True}
    stream = server.chat(model, HELLO, 60_000, {"ignore_eos": True}, stream=True)
    whole = server.begin(model, HELLO, **params)
    wait_until(lambda: server.metric("queued_requests", model) == 2)
    (replica,) = server.replicas("models-narrow")
    replica.kill()
    with pytest.raises(openai.APIError, match="died"):
        list(stream)
    wait_until(lambda: server.get(f"/health?model={model}").status_code == 503)
    # A request is retried if the client has received none of its answer.
    text = json.load(whole.getresponse())["choices"][0]["message"]["content"]
    expected = (
        long_context_llm.chat(HELLO, SamplingParams(temperature=0, **params))[0].outputs[0].text
    )
    assert text[:100] == expected[:100]
    assert server.get(f"/health?model={model}").status_code == 200


@pytest.mark.slow
def test_a_model_wakes_and_sleeps_again_while_it_is_watched(server):
    assert server.state("sleepy") == {"state": "asleep", "replicas": 0}
    assert server.get("/health?model=sleepy").status_code == 200 and not server.replicas("sleepy")
    messages = about(picture(50, 40))
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(server.chat, "sleepy", messages, stream=True)
        wait_until(lambda: server.state("sleepy")["state"] == "waking")
        assert server.get("/health?model=sleepy").status_code == 200
    chunks = pending.result()
    native = server.chat("pair", messages).choices[0].message.content
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == native
    with pytest.raises(openai.BadRequestError, match="--trust-request-mm-kwargs"):
        server.chat("sleepy", messages, extra={"mm_processor_kwargs": {"do_resize": False}})
    wait_until(lambda: server.metric("replicas", "sleepy") == 0 and not server.replicas("sleepy"))


def test_sigterm_lets_running_answers_finish(server):
    descendants = [process.pid for process in server.processes()]
    with ThreadPoolExecutor(4) as pool:  # two of them are queued
        arguments = ("models/narrow", HELLO, 3000, {"ignore_eos": True})
        answers = [pool.submit(server.chat, *arguments) for _ in range(4)]
        wait_until(lambda: server.metric("queued_requests", "models/narrow") == 4)
        server.process.terminate()
        wait_until(lambda: server.get("/health?model=pair").status_code == 503)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            server.chat("pair", HELLO)
        assert [answer.result().usage.completion_tokens for answer in answers] == [3000] * 4
    assert server.process.wait(60) == 0
    wait_until(lambda: not any(map(is_running, descendants)), 20)
