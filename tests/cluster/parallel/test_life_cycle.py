"""Start-up, placement, failure and shutdown of ranks, with Ray's logical GPUs."""

import contextlib
import gc
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
import ray
from ray import serve
from safetensors.torch import load_file, save_file

from foveate import LLM, LLMImagePredictor, ModelError
from foveate.cluster.autoscaler import NodeType, ScalingLimits
from foveate.cluster.parallel import placement
from foveate.cluster.ray_utils import pinned_to
from tests.support.answers import assert_same_answer, check_together, greedy
from tests.support.clusters import (
    Nodes,
    assert_nothing_is_left,
    at_step,
    is_running,
    live_actors,
    pids_of,
    wait_until,
    worker_group_of,
)
from tests.support.pictures import encoded, picture

TWO = {"tensor_parallel_size": 2, "dtype": "float32"}
LONG = greedy(60, logprobs=2)


@pytest.fixture
def job(nodes):
    with nodes.job():
        yield
        assert_nothing_is_left()


@pytest.mark.parametrize(
    ("rank", "model_impl"),
    [
        (0, "native"),
        pytest.param(1, "native", marks=pytest.mark.slow),
        pytest.param(1, "transformers", marks=pytest.mark.slow),
    ],
)
def test_after_a_rank_is_killed_the_answers_are_completed(
    job, tiny, tiny_llm, tiny_cases, caplog, rank, model_impl
):
    prompts = [case.prompt for case in tiny_cases]
    sampled = greedy(60, logprobs=2, temperature=1, seed=5)
    with LLM(tiny, model_impl=model_impl, **TWO) as llm:
        pids = pids_of(worker_group_of(llm))
        at_step(llm, 25, lambda: os.kill(pids[rank], signal.SIGKILL))
        *outputs, seeded = llm.generate([*prompts, prompts[0]], [LONG] * 4 + [sampled])
        assert not set(pids) & set(pids_of(worker_group_of(llm)))
    assert f"The process of rank {rank} on node" in caplog.text
    for output, undisturbed in zip(outputs, tiny_llm.generate(prompts, LONG), strict=True):
        assert_same_answer(output, undisturbed)
    assert seeded.outputs[0].text == tiny_llm.generate(prompts[0], sampled)[0].outputs[0].text


@pytest.mark.slow
def test_a_request_that_keeps_breaking_a_rank_fails_alone(job, tiny, tiny_cases, caplog):
    with LLM(tiny, **TWO) as llm:
        executor = llm._engine.core.executor
        launch = executor.launch

        def corrupt_black_tiles(step):
            """Only the rank that encodes the tile fails, and the other waits for its rows."""
            for slot, pixels in step.encode.items():
                if not pixels.any():
                    step.encode[slot] = pixels[:5]
            return launch(step)

        executor.launch = corrupt_black_tiles
        good = tiny_cases[0]
        black = good.prompt | {"multi_modal_data": {"image": picture(9, 9).point(lambda _: 0)}}
        first, failed, last = llm.generate([good.prompt, black, good.prompt], good.params)
    assert re.search("A step failed in rank.*RuntimeError: .*shape", failed.error)
    good.check(first)
    good.check(last)


def test_a_rank_that_cannot_load_is_named_and_nothing_hangs(job, tiny_copy):
    weights = load_file(tiny_copy / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, tiny_copy / "model.safetensors")
    with pytest.raises(ModelError, match=r"On rank \d on node .*lacks the tensor lm_head"):
        LLM(tiny_copy, **TWO)


@pytest.mark.slow
def test_a_rank_that_dies_while_loading_is_replaced(job, tiny, tiny_cases, caplog, monkeypatch):
    from foveate.cluster.parallel.worker_group import WorkerGroup

    call_each, victims = WorkerGroup.call_each, []

    def kill_once(worker_group, doing, method, arguments):
        if method == "load" and not victims:
            victims.append(pids_of(worker_group)[1])
            os.kill(victims[0], signal.SIGKILL)
        return call_each(worker_group, doing, method, arguments)

    monkeypatch.setattr(WorkerGroup, "call_each", kill_once)
    with LLM(tiny, **TWO) as llm:
        check_together(llm, tiny_cases)
    assert "The process of rank 1" in caplog.text


@pytest.mark.slow
def test_ranks_that_cannot_be_rebuilt_stop_the_job_and_make_no_error_rows(job, tiny_copy):
    predictor = LLMImagePredictor(str(tiny_copy), prompt="What?", **TWO)
    (tiny_copy / "model.safetensors").unlink()
    os.kill(
        pids_of(predictor._predict._predictor.engine.core.executor.worker_group)[1], signal.SIGKILL
    )
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"could not be rebuilt.*no model\.safetensors"):
            predictor({"bytes": [encoded(picture(9, 9))]})


@pytest.mark.slow
def test_two_replicas_of_two_ranks_on_three_gpus(job, tiny, tiny_cases, caplog):
    @ray.remote(num_cpus=0)
    class Replica:
        def start(self):
            self.llm = LLM(tiny, **TWO)

        def answer(self, case):
            return self.llm.generate(case.prompt, case.params)[0]

    replicas = [Replica.remote(), Replica.remote()]
    starts = [replica.start.remote() for replica in replicas]
    (ready,), _ = ray.wait(starts)
    running, waiting = replicas[:: 1 if ready == starts[0] else -1]
    tiny_cases[0].check(ray.get(running.answer.remote(tiny_cases[0])))
    assert len(live_actors("Worker")) == 2
    with pytest.raises(ModelError, match="needs 2 GPUs, and the cluster has 3, but others use"):
        LLM(tiny, placement_timeout=4, **TWO)
    assert "Waiting for them" in caplog.text
    ray.kill(running)
    tiny_cases[0].check(ray.get(waiting.answer.remote(tiny_cases[0]), timeout=120))
    ray.kill(waiting)


@pytest.mark.parametrize(
    ("max_gpus", "message"),
    [(None, "has 3. Lower"), (3, "can scale to 3"), (8, "while it scales up")],
)
def test_more_gpus_than_there_are(job, tiny, monkeypatch, max_gpus, message):
    monkeypatch.setattr(placement, "_JOINING_SECONDS", 0)
    monkeypatch.setattr(placement, "_SCALING_SECONDS", 0)
    monkeypatch.setattr(placement, "_SILENT_SECONDS", 0.5)
    if max_gpus:
        limits = ScalingLimits({}, [NodeType({"GPU": 1}, max_gpus)], max_gpus)
        monkeypatch.setattr(placement, "scaling_limits", lambda: limits)
    with pytest.raises(ModelError, match=f"needs 4 GPUs.*{message}"):
        LLM(tiny, tensor_parallel_size=4)


@pytest.mark.slow
def test_a_num_gpus_that_does_not_suit_the_options(job, tiny):
    @ray.remote(num_cpus=0, num_gpus=1)
    def start(**options):
        try:
            LLM(tiny, **options).close()
        except ModelError as error:
            return str(error)
        return "started"

    @ray.remote(num_cpus=0)
    def start_beside_a_gpu():
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ModelError) as caught:
            patch.setattr("torch.cuda.device_count", lambda: 1)
            LLM(tiny)
        return str(caught.value)

    calls = [start.remote(), start.remote(**TWO), start.remote(device="cpu")]
    one_rank, two_ranks, on_cpu, beside = ray.get([*calls, start_beside_a_gpu.remote()])
    assert one_rank == "started"
    assert "num_gpus=0)" in two_ranks and "num_gpus=0)" in on_cpu and "num_gpus=1)" in beside


@pytest.mark.slow
def test_a_serve_replica_gives_its_own_placement_group(job, tiny, tiny_cases):
    @serve.deployment(placement_group_bundles=[{"CPU": 1}, {"GPU": 1}, {"GPU": 1}])
    class Replica:
        def __init__(self):
            self.llm = LLM(tiny, **TWO)

        def answer(self, case):
            return self.llm.generate(case.prompt, case.params)[0]

    serve.start(proxy_location="Disabled")
    try:
        handle = serve.run(Replica.bind(), route_prefix=None)
        tiny_cases[0].check(handle.answer.remote(tiny_cases[0]).result())
        groups = ray.util.placement_group_table().values()
        assert sum(group["state"] != "REMOVED" for group in groups) == 1
    finally:
        serve.shutdown()


@pytest.mark.slow
def test_del_leaves_nothing(job, tiny):
    llm = LLM(tiny, **TWO)
    pids = pids_of(worker_group_of(llm))
    del llm
    gc.collect()
    wait_until(lambda: not any(map(is_running, pids)), 10)


def _is_agent(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return "Agent" in "".join(process.cmdline()[:1])


SCRIPT = """
import sys
from foveate import LLM, SamplingParams
llm = LLM(sys.argv[1], tensor_parallel_size=2, dtype="float32")
params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
(output,) = llm.generate(sys.argv[2], params, use_tqdm=False)
print("Answer:", output.outputs[0].token_ids, flush=True)
exec(input())
"""


@pytest.mark.parametrize(
    ("on_cluster", "ending"),
    [
        (False, "exit"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(False, "close"), (False, "kill"), (True, "exit"), (True, "kill")]
        ),
    ],
)
def test_a_plain_script(nodes, tiny, tiny_cases, on_cluster, ending):
    case = tiny_cases[-1]
    script = subprocess.Popen(
        [sys.executable, "-c", SCRIPT, tiny, case.prompt["prompt"]],
        env=os.environ | {"RAY_ADDRESS": nodes.address if on_cluster else ""},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    with script:
        # Ray may forward its log messages to the script's output.
        answer = next((line for line in script.stdout if line.startswith("Answer:")), None)
        assert answer, script.stderr.read()
        assert answer == f"Answer: {case.token_ids}\n"
        # Ray's two agents try for a minute to report a killed node before they exit.
        descendants = psutil.Process(script.pid).children(recursive=True)
        children = [c.pid for c in descendants if ending != "kill" or not _is_agent(c)]
        assert (len(children) > 4) != on_cluster
        if ending == "kill":
            script.kill()
        else:
            print(
                "llm.close(); input()" if ending == "close" else "", file=script.stdin, flush=True
            )
        wait_until(lambda: not any(map(is_running, children)))
        _, errors = script.communicate("\n" * (ending == "close"), timeout=60)
    if ending != "kill":
        assert (script.returncode, errors if not on_cluster else "") == (0, "")
    if on_cluster:
        with nodes.job():
            assert_nothing_is_left()


@pytest.mark.slow
def test_ranks_come_with_a_new_node_and_move_when_one_is_lost(tmp_path, tiny, tiny_llm, tiny_cases):
    small = {"num_cpus": 1, "object_store_memory": 2**27}
    with Nodes(tmp_path) as nodes:
        head, lost = nodes.add(**small), nodes.add(num_gpus=1, **small)
        with nodes.job():

            @ray.remote(num_cpus=0)
            class Replica:
                def start(self):
                    self.llm = LLM(tiny, placement_timeout=120, **TWO)

                def answer(self, prompt):
                    return self.llm.generate(prompt, LONG)[0], worker_group_of(self.llm).names

            replica = Replica.options(**pinned_to(head)).remote()
            started = replica.start.remote()
            wait_until(ray.util.placement_group_table)
            nodes.add(num_gpus=1, **small)
            ray.get(started)
            spare = nodes.add(num_gpus=1, **small)
            nodes.kill(lost)
            output, names = ray.get(replica.answer.remote(tiny_cases[0].prompt), timeout=180)
    assert spare in " ".join(names) and lost not in " ".join(names)
    assert_same_answer(output, tiny_llm.generate(tiny_cases[0].prompt, LONG)[0])
