"""Files and remote code on a cluster with a separate cache on each node."""

import os
import shutil
import subprocess
import sys
from collections import Counter
from itertools import cycle, islice

import pytest
import ray
from ray.exceptions import RayError

from foveate import LLM, LLMImagePredictor, ModelError
from foveate.cluster.node.client import NodeClient
from foveate.cluster.node.driver import worker_runtime_env
from foveate.cluster.node.resolution import resolve_on_local_node
from foveate.cluster.ray_utils import pinned_to
from foveate.models.files import FileRequest, resolve_files
from foveate.models.loading import remote_code
from tests.support.answers import check_together
from tests.support.checkpoints.idefics3 import few_cases, save_tiny_checkpoint
from tests.support.clusters import (
    assert_nothing_is_left,
    drivers,
    live_actors,
    pids_of,
    wait_until,
    without_hub_settings,
    worker_group_of,
)
from tests.support.pictures import encoded
from tests.support.remote import edit, save_witnessed

TOKEN = "hf_never_in_a_log"


@pytest.fixture(autouse=True)
def cold(nodes):
    nodes.empty_caches()


@pytest.fixture
def witnessed(tiny, tmp_path):
    return save_witnessed(tiny, tmp_path / "model", tmp_path / "witness")


def foveate(*arguments, **variables):
    command = [sys.executable, "-m", "foveate", *map(str, arguments)]
    environment = without_hub_settings() | variables
    return subprocess.run(command, capture_output=True, text=True, env=environment)


@pytest.mark.parametrize(
    "rounds", [1, pytest.param(20, marks=[pytest.mark.slow, pytest.mark.timeout(2400)])]
)
def test_four_workers_on_two_nodes_start_together_from_cold_caches(
    nodes, hub, toy, toy_cases, rounds
):
    @ray.remote(num_cpus=0, runtime_env={"env_vars": {"HF_ENDPOINT": hub.url}})
    class Replica:
        def ready(self):
            return LLM

        def answer(self, case):
            with LLM("acme/toy", trust_remote_code=True, dtype="float32") as llm:
                return llm.generate(case.prompt, case.params)[0]

    hub.publish("acme/toy", toy)
    hub.delay = 0.05
    with nodes.job():
        wait_until(lambda: not drivers())  # those of earlier tests on the shared cluster
        earlier = ray._private.state.actors().keys()
        for _ in range(rounds):
            nodes.empty_caches()
            hub.downloads.clear()
            replicas = [Replica.options(**pinned_to(n)).remote() for n in [*nodes.homes][1:] * 2]
            ray.get([replica.ready.remote() for replica in replicas])
            outputs = ray.get(
                [r.answer.remote(c) for r, c in zip(replicas, toy_cases, strict=True)]
            )
            for case, output in zip(toy_cases, outputs, strict=True):
                case.check(output)
            assert set(hub.downloads.values()) == {2}
            assert {name for _, name in hub.downloads} == {
                path.name for path in toy.iterdir() if "witness" not in path.name
            }
            # Exited drivers count too: an idle one exits while slow replicas still answer.
            started = {
                (actor["Address"]["NodeID"], actor["Name"])
                for actor_id, actor in ray._private.state.actors().items()
                if actor["ActorClassName"] == "NodeDriver" and actor_id not in earlier
            }
            assert sorted(node for node, name in started if name) == sorted([*nodes.homes][1:])


@pytest.mark.slow
def test_without_the_drivers_runtime_env_a_worker_cannot_import_the_code(nodes, witnessed):
    @ray.remote(num_cpus=0)
    class Reader:
        def side(self, config):
            return config.side

    request = FileRequest(model=str(witnessed), trust_remote_code=True)
    with nodes.job():
        engine, other = NodeClient(), [*nodes.homes][1]
        (files,) = engine.run([other], "resolve", resolve_files, request)
        assert files.modules.is_relative_to(nodes.homes[other])
        remote_code.use_modules_cache(resolve_on_local_node(engine, request).modules)
        config = remote_code.load_class(files.classes["AutoConfig"], witnessed)()
        bare = Reader.options(**pinned_to(other)).remote()
        with pytest.raises(RayError, match="No module named 'transformers_modules'"):
            ray.get(bare.side.remote(config))
        runtime_env = worker_runtime_env({}, files.modules)
        configured = Reader.options(runtime_env=runtime_env, **pinned_to(other)).remote()
        assert ray.get(configured.side.remote(config)) == 16


@pytest.mark.parametrize("runs", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_map_batches_with_two_ranks_on_two_nodes_runs_again_in_one_driver(
    nodes, hub, witnessed, tiny_cases, tiny_reference, tmp_path, runs
):
    case, expected = few_cases()[0], tiny_cases[0]
    options = {"tensor_parallel_size": 2, "trust_remote_code": True, "dtype": "float32"}

    class UserPredictor:
        def __init__(self):
            self.llm = LLM("acme/witnessed", **options)

        def __call__(self, batch):
            prompts = [expected.prompt | {"multi_modal_data": {"image": b}} for b in batch["bytes"]]
            outputs = self.llm.generate(prompts, expected.params)
            return {"generated_text": [output.outputs[0].text for output in outputs]}

    arguments = {"model": "acme/witnessed", "prompt": case.question, **options}
    arguments["sampling_params"] = expected.params.clone()
    arguments["sampling_params"].logprobs = None
    text = tiny_reference.processor.decode(expected.token_ids, skip_special_tokens=True)
    hub.publish("acme/witnessed", witnessed)
    with nodes.job():
        predictors = cycle([(LLMImagePredictor, arguments), (UserPredictor, None)])
        for predictor, given in islice(predictors, runs):
            shutil.rmtree(tmp_path / "witness")
            (tmp_path / "witness").mkdir()
            rows = (
                ray.data.from_items([{"bytes": encoded(case.images[0])}] * 6)
                .map_batches(
                    predictor,
                    fn_constructor_kwargs=given,
                    batch_format="numpy",
                    compute=ray.data.ActorPoolStrategy(size=1),
                    runtime_env={"env_vars": {"HF_ENDPOINT": hub.url}},
                )
                .take_all()
            )
            assert [row["generated_text"] for row in rows] == [text] * 6
            readers = [path.read_text() for path in (tmp_path / "witness").iterdir()]
            assert len(readers) == 3 and len(set(readers)) >= 2  # the engine and both ranks
            assert_nothing_is_left()


def test_settings_reach_the_nodes_and_the_token_no_log(nodes, hub, tiny, tiny_cases):
    hub.publish("acme/gated", tiny)
    hub.gated["acme/gated"] = TOKEN
    with (
        nodes.job(HF_ENDPOINT=hub.url, HF_TOKEN=TOKEN),
        LLM("acme/gated", tensor_parallel_size=2, dtype="float32") as llm,
    ):
        check_together(llm, tiny_cases)
    logs = [path for path in (nodes.logs / "logs").rglob("*") if path.is_file()]
    assert logs and not [path for path in logs if TOKEN.encode() in path.read_bytes()]
    nodes.empty_caches()
    with nodes.job(HF_ENDPOINT=hub.url), pytest.raises(ModelError, match="is gated"):
        LLM("acme/gated")  # the same node driver must not have kept the token


@pytest.mark.slow
def test_the_revision_is_pinned_for_a_job(nodes, hub, tiny, tiny_cases, tmp_path):
    first = hub.publish("acme/tiny", tiny)
    request = FileRequest(model="acme/tiny", weights=False)
    with nodes.job(HF_ENDPOINT=hub.url):
        assert resolve_on_local_node(NodeClient(), request).commits == {"acme/tiny": first}
        second = hub.publish("acme/tiny", save_tiny_checkpoint(tmp_path, num_hidden_layers=1))
        with LLM("acme/tiny", tensor_parallel_size=2, dtype="float32") as llm:
            check_together(llm, tiny_cases)
    with nodes.job(HF_ENDPOINT=hub.url):
        assert resolve_on_local_node(NodeClient(), request).commits == {"acme/tiny": second}


@pytest.mark.slow
def test_a_relative_download_dir_starts_at_the_engines_folder(
    nodes, hub, tiny, tiny_cases, tmp_path, monkeypatch
):
    hub.publish("acme/tiny", tiny)
    monkeypatch.chdir(tmp_path)
    with (
        nodes.job(HF_ENDPOINT=hub.url),
        LLM("acme/tiny", download_dir="downloads", dtype="float32") as llm,
    ):
        check_together(llm, tiny_cases)
    assert list(tmp_path.glob("downloads/models--acme--tiny/snapshots/*/model.safetensors"))


def test_a_truncated_download_is_never_used(nodes, hub, tiny, tiny_cases):
    hub.publish("acme/tiny", tiny)
    hub.cut.add("model.safetensors")
    with nodes.job(HF_ENDPOINT=hub.url), pytest.raises(ModelError, match="cannot be reached"):
        LLM("acme/tiny")
    with nodes.job(HF_HUB_OFFLINE="1"), pytest.raises(ModelError, match="not in the cache"):
        LLM("acme/tiny")
    hub.cut.clear()
    for settings in ({"HF_ENDPOINT": hub.url}, {"HF_HUB_OFFLINE": "1"}):
        with nodes.job(**settings), LLM("acme/tiny", dtype="float32") as llm:
            check_together(llm, tiny_cases)


@pytest.mark.slow
def test_code_from_another_repository_is_downloaded_ahead_and_used_offline(
    nodes, hub, witnessed, tiny_cases, tmp_path
):
    (code := tmp_path / "code").mkdir()
    for name in ("configuration_witness.py", "toy_sizes.py"):
        shutil.move(witnessed / name, code)
    reference = "acme/code--configuration_witness.WitnessConfig"
    edit(witnessed / "config.json", auto_map={"AutoConfig": reference})
    hub.publish("acme/borrower", witnessed)
    hub.publish("acme/code", code)
    for home in nodes.homes.values():
        done = foveate("download", "acme/borrower", HF_ENDPOINT=hub.url, HF_HOME=str(home))
        assert done.stdout.startswith(str(home)), done.stderr
    assert not list((tmp_path / "witness").iterdir())
    assert set(hub.downloads.values()) == {3}
    options = {"trust_remote_code": True, "tensor_parallel_size": 2, "dtype": "float32"}
    with nodes.job(HF_HUB_OFFLINE="1"), LLM("acme/borrower", **options) as llm:
        check_together(llm, tiny_cases)


def test_a_missing_package_is_reported_before_any_worker_starts(nodes, toy, tmp_path):
    folder = shutil.copytree(toy, tmp_path / "model")
    with (folder / "toy_sizes.py").open("a") as file:
        file.write("import cv2, absent_package\n")
    with nodes.job():
        before, home = len(ray._private.state.actors()), ray.get_runtime_context().get_node_id()
        with pytest.raises(ModelError, match=f"{home}.*pip install absent_package opencv"):
            LLM(folder, trust_remote_code=True, tensor_parallel_size=2)
        started = Counter(a["ActorClassName"] for a in ray._private.state.actors().values())
        assert sum(started.values()) - before <= 1  # at most the driver


@pytest.mark.slow
def test_a_driver_is_shared_outlives_its_creator_and_exits_when_idle(nodes, tiny, tiny_cases):
    @ray.remote(num_cpus=0)
    class Creator:
        def start(self):
            self.llm = LLM(tiny, tensor_parallel_size=2, device="cpu")
            return os.getpid()

    with nodes.job():
        wait_until(lambda: not drivers())
        home = ray.get_runtime_context().get_node_id()
        creator = Creator.options(**pinned_to(home)).remote()
        pid = ray.get(creator.start.remote())
        with LLM(tiny, tensor_parallel_size=3, dtype="float32") as llm:
            assert len(drivers()) == 3
            pids = pids_of(worker_group_of(llm))
            os.kill(pid, 9)
            wait_until(lambda: len(live_actors("Worker")) == 3)
            check_together(llm, tiny_cases)
            assert pids_of(worker_group_of(llm)) == pids
        assert_nothing_is_left()
        wait_until(lambda: not drivers())


@pytest.mark.slow
def test_doctor(nodes, hub, tiny):
    hub.publish("acme/tiny", tiny)
    # As in a user's shell, where Ray would look for a loopback cluster at the LAN address.
    variables = {"HF_ENDPOINT": hub.url, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    done = foveate("doctor", "acme/tiny", "--address", nodes.address, **variables)
    assert all(node in done.stdout for node in nodes.homes), done.stderr
    assert done.stdout.count("runs natively, acme/tiny at") == 3
    assert done.stdout.count("in torch.float32") == 3
    assert "an all-reduce among 3 ranks on 3 node(s) takes" in done.stdout
    # The logical GPUs are not there.
    assert done.stdout.count("PROBLEM: Ray counts 1 GPUs and torch 0") == 3
    assert (done.returncode, "Problems: 3." in done.stdout) == (1, True)
    assert ("acme/tiny", "model.safetensors") not in hub.downloads
