"""Queues, replicas, failures and the end, on a server of its own. The last test stops it."""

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
def fleet(tmp_path_factory, roomy):
    folder = tmp_path_factory.mktemp("fleet")
    for name in ("narrow", "broken"):
        shutil.copytree(roomy, folder / "models" / name)
    (folder / "models/broken/model.safetensors").write_bytes(b"junk")
    asleep = {"min_replicas": 0, "max_replicas": 1, "downscale_delay_s": 4}
    models = [
        {"model": "models/narrow", "max_num_seqs": 2, "max_num_queued_reqs": 14},
        {"model": str(roomy), "served_model_name": "pair", "replicas": 2},
        {"model": str(roomy), "served_model_name": "sleepy", "autoscaling": asleep},
        {"model": "models/broken", "served_model_name": "broken"},
    ]
    models[0]["max_num_batched_tokens"] = 2  # so that a prefill takes a while
    models[2]["model_impl"] = "transformers"
    flags = ("--max-queued-bytes", 3_000_000, "--num-threads", 1, "--dtype", "float32")
    with Server(folder, *flags, settings={"models": models}) as server:
        yield server


def test_a_model_that_fails_leaves_the_others_serving(fleet):
    assert fleet.chat("models/narrow", HELLO).model == "models/narrow"
    with pytest.raises(
        openai.InternalServerError, match=r"could not start.*model\.safetensors"
    ) as e:
        fleet.chat("broken", HELLO)
    assert e.value.status_code == 503
    assert "broken: failed. " in fleet.log
    assert fleet.get("/health").status_code == 503
    assert fleet.get("/health?model=pair").status_code == 200
    assert "model.safetensors" in fleet.state("broken")["cause"]
    assert "model.safetensors" not in fleet.get("/health", headers={}).text


def test_a_full_queue_gives_429_and_hanging_up_frees_a_place_in_any_state(fleet):
    model = "models/narrow"
    aborted = fleet.metric("request_success_total", model, finished_reason="abort")
    rejected = fleet.metric("admission_rejections_total", model)
    clients = [fleet.begin(model, HELLO, stream=True, **ENDLESS)]
    assert clients[0].getresponse().status == 200
    clients.append(fleet.begin(model, about(question="a" * 60_000), **ENDLESS))
    fleet.wait_for(model, num_requests_running=2)
    # Eight wait in the engine, and four in Serve.
    clients += [fleet.begin(model, HELLO, stream=n % 2 == 0, **ENDLESS) for n in range(12)]
    fleet.wait_for(model, queued_requests=14, num_requests_waiting=8)

    with pytest.raises(openai.RateLimitError, match="max_num_queued_reqs") as caught:
        fleet.chat(model, HELLO)
    assert int(caught.value.response.headers["Retry-After"]) > 0
    assert fleet.metric("admission_rejections_total", model) == rejected + 1
    assert fleet.chat("pair", HELLO).choices

    for client in clients[2:]:
        client.close()
    fleet.wait_for(model, queued_requests=2, num_requests_waiting=0, num_requests_running=2)
    clients[1].close()
    fleet.wait_for(model, num_requests_running=1)
    clients[0].sock.shutdown(2)  # its response keeps the socket open
    fleet.wait_until_idle(model)
    assert fleet.metric("request_success_total", model, finished_reason="abort") >= aborted + 10
    assert fleet.metric("prompt_tokens_total", model) < 60_000


def test_the_queue_is_bounded_in_bytes(fleet):
    large = about(picture(750, 750))
    assert 1_500_000 < len(json.dumps(large)) < 3_000_000
    holder = fleet.begin("pair", large, **ENDLESS)
    fleet.wait_for("pair", num_requests_running=1)
    with pytest.raises(openai.RateLimitError, match="max_queued_bytes"):
        fleet.chat("pair", large)
    assert fleet.chat("pair", HELLO).choices
    holder.close()
    fleet.wait_until_idle("pair")
    assert fleet.chat("pair", about(data_url(picture(1100, 1100)))).choices  # alone, it fits


@pytest.mark.slow
def test_an_image_keeps_to_its_replica_unless_that_is_busy(fleet):
    def requests_by_replica(name="request_params_n_count"):
        return {s.labels["engine"]: s.value for s in fleet.samples(name, model_name="pair")}

    fleet.wait_until_idle("pair")
    before = requests_by_replica()
    for seed in range(20):
        for turn in range(3):
            usage = fleet.chat("pair", about(picture(60, 60, seed), question=f"{turn}?"), 1).usage
            assert (usage.prompt_tokens_details.cached_tokens > 30) == (turn > 0)
    fleet.wait_until_idle("pair")
    taken = [count - before[name] for name, count in requests_by_replica().items()]
    assert sum(taken) == 60 and len(taken) == 2 and all(n and n % 3 == 0 for n in taken)

    # Serve's own default would let five into a replica.
    clients = [fleet.begin("pair", about(picture(60, 60)), **ENDLESS) for _ in range(40)]
    fleet.wait_for("pair", num_requests_running=40)
    assert min(requests_by_replica("num_requests_running").values()) >= 12
    for client in clients:
        client.close()
    fleet.wait_until_idle("pair")


def test_a_dead_replica_is_replaced(fleet, roomy_llm):
    model, params = "models/narrow", {"max_tokens": 1500, "ignore_eos": True}
    stream = fleet.chat(model, HELLO, 60_000, {"ignore_eos": True}, stream=True)
    whole = fleet.begin(model, HELLO, **params)
    wait_until(lambda: fleet.metric("queued_requests", model) == 2)
    (replica,) = fleet.replicas("models-narrow")
    replica.kill()
    with pytest.raises(openai.APIError, match="died"):
        list(stream)
    wait_until(lambda: fleet.get(f"/health?model={model}").status_code == 503)
    # An answer of which the client has seen nothing is made again.
    text = json.load(whole.getresponse())["choices"][0]["message"]["content"]
    expected = roomy_llm.chat(HELLO, SamplingParams(temperature=0, **params))[0].outputs[0].text
    assert text[:100] == expected[:100]
    assert fleet.get(f"/health?model={model}").status_code == 200


@pytest.mark.slow
def test_a_model_wakes_and_sleeps_again_while_it_is_watched(fleet):
    assert fleet.state("sleepy") == {"state": "asleep", "replicas": 0}
    assert fleet.get("/health?model=sleepy").status_code == 200 and not fleet.replicas("sleepy")
    messages = about(picture(50, 40))
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(fleet.chat, "sleepy", messages, stream=True)
        wait_until(lambda: fleet.state("sleepy")["state"] == "waking")
        assert fleet.get("/health?model=sleepy").status_code == 200
    chunks = pending.result()
    native = fleet.chat("pair", messages).choices[0].message.content
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == native
    with pytest.raises(openai.BadRequestError, match="--trust-request-mm-kwargs"):
        fleet.chat("sleepy", messages, extra={"mm_processor_kwargs": {"do_resize": False}})
    wait_until(lambda: fleet.metric("replicas", "sleepy") == 0 and not fleet.replicas("sleepy"))


def test_sigterm_lets_running_answers_finish(fleet):
    family = [process.pid for process in fleet.processes()]
    with ThreadPoolExecutor(4) as pool:  # two of them are queued
        arguments = ("models/narrow", HELLO, 3000, {"ignore_eos": True})
        answers = [pool.submit(fleet.chat, *arguments) for _ in range(4)]
        wait_until(lambda: fleet.metric("queued_requests", "models/narrow") == 4)
        fleet.process.terminate()
        wait_until(lambda: fleet.get("/health?model=pair").status_code == 503)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            fleet.chat("pair", HELLO)
        assert [answer.result().usage.completion_tokens for answer in answers] == [3000] * 4
    assert fleet.process.wait(60) == 0
    wait_until(lambda: not any(map(is_running, family)), 20)
