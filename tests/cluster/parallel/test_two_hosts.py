"""Two `ray start` nodes that share no network, host name or mounts."""

import os
import shutil
import signal

import psutil
import pytest
import ray
from safetensors.torch import load_file, save_file

from foveate import LLM, ModelError
from tests.support.answers import assert_same_answer, greedy
from tests.support.clusters import at_step, pids_of, worker_group_of
from tests.support.hosts import Host, need_namespaces
from tests.support.remote import edit

RAY_NETWORK, FAST_NETWORK = "10.99.1", "10.99.2"
ADDRESS = f"{RAY_NETWORK}.1:6379"


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    need_namespaces()
    folder = tmp_path_factory.mktemp("hosts")
    with Host("first", folder) as first, Host("second", folder) as second:
        first.link(second, "fast", FAST_NETWORK)
        first.link(second, "slow", RAY_NETWORK)
        first.start_ray(f"{RAY_NETWORK}.1", "--head", "--include-dashboard=false")
        second.start_ray(f"{RAY_NETWORK}.2", f"--address={ADDRESS}")
        yield first, second


def test_ranks_find_each_other_and_a_killed_one_is_replaced(hosts, tiny, tiny_llm, tiny_cases):
    prompt, params = tiny_cases[2].prompt, greedy(60, logprobs=2)

    def answer():
        ray.init(ADDRESS)
        with LLM(tiny, tensor_parallel_size=2, dtype="float32") as llm:
            worker_group = worker_group_of(llm)
            at_step(llm, 30, lambda: os.kill(pids_of(worker_group)[1], signal.SIGKILL))
            return (
                llm.generate(prompt, params)[0],
                worker_group.names,
                worker_group_of(llm) is not worker_group,
            )

    output, names, was_rebuilt = hosts[0].call(answer)
    assert "node first" in names[0] and "node second" in names[1] and was_rebuilt
    assert_same_answer(output, tiny_llm.generate(prompt, params)[0])


@pytest.mark.slow
def test_an_interface_that_the_user_set_is_used(hosts, tiny):
    def peers_of_rank_0():
        os.environ["GLOO_SOCKET_IFNAME"] = "fast"
        ray.init(ADDRESS)
        with LLM(tiny, tensor_parallel_size=2) as llm:
            connections = psutil.Process(pids_of(worker_group_of(llm))[0]).net_connections()
            return {connection.raddr.ip for connection in connections if connection.raddr}

    assert f"{FAST_NETWORK}.2" in hosts[0].call(peers_of_rank_0)


@pytest.mark.slow
def test_a_folder_that_is_missing_or_differs_names_the_node(hosts, tiny, tmp_path):
    first, second = hosts
    here, there = tmp_path / "here", tmp_path / "there"
    for name in ("missing", "config", "weights"):
        shutil.copytree(tiny, here / name)
    for name in ("config", "weights"):
        shutil.copytree(tiny, there / name)
    edit(there / "config/config.json", image_token_id=1)
    tuned = load_file(tiny / "model.safetensors")
    tuned["lm_head.weight"] *= 2
    save_file(tuned, there / "weights/model.safetensors", {"format": "pt"})
    second.run("mount", "--bind", there, here)

    def errors():
        ray.init(ADDRESS)
        for name in ("missing", "config", "weights"):
            with pytest.raises(ModelError) as caught:
                LLM(here / name, tensor_parallel_size=2)
            yield str(caught.value)

    missing, config, weights = first.call(lambda: list(errors()))
    assert missing.startswith("On node second") and str(here / "missing") in missing
    assert "on node second" in config and "in config.json:" in config
    assert "on node second" in weights and "in model.safetensors:" in weights
