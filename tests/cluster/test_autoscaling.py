"""Scaling up from zero workers and down again, under Ray's autoscaler. GPUs are logical."""

import subprocess
import sys
import time

import pyarrow.dataset
import pytest
import ray
import ray.data

from foveate import LLM, LLMImagePredictor, ModelError, SamplingParams
from foveate.cluster.data.pools import ActorPools, ScalingConfig
from foveate.cluster.parallel import placement
from foveate.workers.config.options import EngineOptions
from tests.support.autoscaler import AutoscalingNodes, node_type
from tests.support.clusters import wait_until
from tests.support.pictures import encoded, picture
from tests.support.server import Server, about

IMAGE = picture(60, 40)
QUESTION = "What is this?"
MIXED = {"cpu": node_type(8, CPU=4), "gpu": node_type(2, CPU=2, GPU=1)}
BOTH_VERSIONS = pytest.mark.parametrize("version", ["v1", "v2"])


@pytest.fixture
def expected(tiny_llm):
    return tiny_llm.chat(about(IMAGE), SamplingParams(temperature=0, max_tokens=12))[0].outputs[0]


def replica_resources(replicas, **options):
    pools = ActorPools(EngineOptions(**options), ScalingConfig.parse(replicas, 0, None))
    arguments = pools.for_replicas()
    return arguments["num_cpus"], arguments["num_gpus"], pools.options.num_threads


@pytest.mark.parametrize("version", [pytest.param("v1", marks=pytest.mark.slow), "v2"])
def test_pools_are_sized_for_the_nodes_that_can_be_added(tmp_path, version):
    with AutoscalingNodes(tmp_path, MIXED, version) as nodes, nodes.job():
        assert replica_resources(1) == (1, 1, None)  # device="auto"
        assert replica_resources(1, num_threads=4) == (2, 1, 4)  # a GPU node has two CPUs
        assert replica_resources("1:8", device="cpu", num_threads=4) == (4, 0, 4)
        assert replica_resources("1:8", device="cpu", num_threads=16) == (4, 0, 16)
        assert replica_resources("1:16", device="cpu") == (2, 0, 2)
        with pytest.raises(ModelError, match="needs 4 GPUs, and the cluster can scale to 2"):
            replica_resources(1, tensor_parallel_size=4)
        assert not nodes.workers()


@pytest.mark.slow
@BOTH_VERSIONS
def test_ranks_wait_for_gpu_nodes(tmp_path, tiny, tiny_cases, version, monkeypatch, caplog):
    case = tiny_cases[0]
    monkeypatch.setattr(placement, "_JOINING_SECONDS", 0)  # real nodes take minutes to start
    monkeypatch.setattr(placement, "_SILENT_SECONDS", 0.1)
    with AutoscalingNodes(tmp_path, MIXED, version) as nodes, nodes.job():
        with pytest.raises(ModelError, match=r"needs 4 GPUs.* has 0 and can scale to 2"):
            LLM(tiny, tensor_parallel_size=4)
        with LLM(tiny, tensor_parallel_size=2, dtype="float32") as llm:
            assert "while it scales up" in caplog.text
            time.sleep(10)  # longer than the idle timeout
            assert [worker["GPU"] for worker in nodes.workers()] == [1, 1]
            case.check(llm.generate(case.prompt, case.params)[0])
        nodes.wait_for_workers(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("worker", "arguments"),
    [
        ({"CPU": 2, "GPU": 1}, {"replicas": 2}),
        ({"CPU": 2}, {"replicas": 2, "num_threads": 2}),  # the read tasks still need a CPU
        ({"CPU": 2, "GPU": 1}, {"tensor_parallel_size": 2, "preprocessors": 1}),
    ],
    ids=["gpu", "cpu", "tensor-parallel"],
)
def test_the_predictor_scales_the_cluster(tmp_path, tiny, expected, worker, arguments):
    with AutoscalingNodes(tmp_path, {"worker": node_type(2, **worker)}) as nodes, nodes.job():
        image = encoded(IMAGE)
        dataset = ray.data.range(16).map(lambda _: {"image": image})
        rows = LLMImagePredictor.apply(
            dataset,
            model=str(tiny),
            dtype="float32",
            prompt=QUESTION,
            sampling_params={"temperature": 0, "max_tokens": 12},
            **arguments,
        ).take_all()
        assert [row["generated_text"] for row in rows] == [expected.text] * 16
        assert len(nodes.launched()) >= 2
        nodes.wait_for_workers(0, 400)


@pytest.mark.slow
def test_a_batch_job_takes_gpus_that_are_scaled_to_zero(tmp_path, tiny, expected):
    (tmp_path / "images").mkdir()
    for number in range(8):
        IMAGE.save(tmp_path / f"images/{number}.png")
    with AutoscalingNodes(tmp_path, MIXED) as nodes, nodes.job():
        command = [sys.executable, "-m", "foveate", "batch", "images", "answers"]
        command += ["--address", nodes.address, "--model", tiny, "--dtype", "float32"]
        command += ["--prompt", QUESTION, "--max-tokens", "12", "--temperature", "0"]
        subprocess.run(command, cwd=tmp_path, check=True, timeout=500)
        answers = pyarrow.dataset.dataset(tmp_path / "answers").to_table()["generated_text"]
        assert answers.to_pylist() == [expected.text] * 8
        assert "gpu" in nodes.launched()
        nodes.wait_for_workers(0, 400)


@pytest.mark.slow
def test_a_served_model_wakes_a_gpu_node_and_lets_it_go(tmp_path, tiny, expected):
    scaling = {"min_replicas": 0, "max_replicas": 1, "initial_replicas": 1, "downscale_delay_s": 4}
    model = {"model": str(tiny), "served_model_name": "tiny", "autoscaling": scaling}
    with AutoscalingNodes(tmp_path, MIXED) as nodes, nodes.job():
        flags = ("--address", nodes.address, "--dtype", "float32")
        with Server(tmp_path, *flags, settings={"models": [model]}) as server:
            nodes.wait_for_workers(0)
            wait_until(lambda: server.state("tiny")["state"] == "asleep")
            reply = server.chat("tiny", about(IMAGE), timeout=500)  # a node and a model must start
            assert reply.choices[0].message.content == expected.text
            assert nodes.launched() == ["gpu", "gpu"]
            nodes.wait_for_workers(0)
