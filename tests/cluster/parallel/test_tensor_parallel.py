"""Tensor parallelism across nodes gives the same answers as a single rank."""

import itertools
import os
import pickle
import re
import shutil
import signal
from unittest import mock

import pytest

from foveate import LLM, ModelError, SamplingParams
from tests.support.answers import assert_same_answer, check_together, check_with_drafts, greedy
from tests.support.checkpoints.idefics3 import Case
from tests.support.checkpoints.lora import check_interleaved
from tests.support.checkpoints.recipes import CARRIED, NAMES, load_cases
from tests.support.clusters import pids_of, worker_group_of
from tests.support.gpu import overlapping_llm
from tests.support.pictures import photograph

QUICK = {"deepseek_vl2_small": 3, "phi35_vision": 2}


@pytest.fixture(scope="module", autouse=True)
def job(nodes):
    with nodes.job():
        yield


@pytest.mark.parametrize(
    ("name", "size"),
    [  # the default tier has latent attention, experts and dense layers
        pytest.param(name, size, marks=[pytest.mark.slow] * (QUICK.get(name) != size))
        for name in NAMES
        for size in (2, 3)
    ],
)
def test_the_reference_cases(checkpoint_of, name, size):
    with LLM(checkpoint_of(name), dtype="float32", tensor_parallel_size=size) as llm:
        check_together(llm, load_cases(CARRIED / name))
        check_with_drafts(llm, load_cases(CARRIED / name)[:1])


@pytest.mark.slow
def test_lora_adapters_on_two_ranks_and_after_they_restart(tiny, tiny_cases, adapters):
    with LLM(tiny, dtype="float32", tensor_parallel_size=2, enable_lora=True) as llm:
        check_interleaved(llm, tiny_cases, adapters)
        os.kill(pids_of(worker_group_of(llm))[1], signal.SIGKILL)
        check_interleaved(llm, tiny_cases, adapters)


@pytest.mark.slow
def test_real_smolvlm_gives_the_same_tokens_on_one_rank_and_two(smolvlm):
    images = [photograph("chelsea.png"), photograph("coffee.png")]
    conversations = [Case("How do these differ?", images).messages, Case("Name a river.").messages]
    answers = []
    for size in (1, 2):
        with LLM(smolvlm, dtype="float32", tensor_parallel_size=size, detail="low") as llm:
            answers.append(llm.chat(conversations, greedy(24, logprobs=2)))
    for single, sharded in zip(*answers, strict=True):
        assert_same_answer(sharded, single)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_vl2_small", "phi3_vision"])
def test_int8_gives_the_same_answers_on_one_rank_and_three(checkpoint_of, name):
    prompts, answers = [case.prompt for case in load_cases(CARRIED / name)[:2]], []
    for size in (1, 3):
        options = {"dtype": "float32", "quantization": "int8", "tensor_parallel_size": size}
        with LLM(checkpoint_of(name), **options) as llm:
            answers.append(llm.generate(prompts, greedy(8, logprobs=2)))
    for single, sharded in zip(*answers, strict=True):
        assert_same_answer(sharded, single)


def test_ranks_share_the_tiles_and_a_decode_step_is_small(tiny, tiny_cases):
    with LLM(tiny, dtype="float32", tensor_parallel_size=3) as llm:
        assert len({name.partition(" on ")[2] for name in worker_group_of(llm).names}) == 3
        sent = [[], [], []]
        for channel, log in zip(llm._engine.core.executor._channels, sent, strict=True):
            send = channel.send_bytes
            channel.send_bytes = lambda data, log=log, send=send: (log.append(data), send(data))
        check_together(llm, tiny_cases[:1])
    sent = [[data for data in log if pickle.loads(data)[0] == "launch"] for log in sent]
    encoded = [[slot for data in log for slot in pickle.loads(data)[1].encode] for log in sent]
    assert sorted(sum(encoded, [])) == list(range(7))  # noqa: RUF017
    assert sorted(map(len, encoded)) == [2, 2, 3]
    assert max(len(log[-1]) for log in sent) < 1000


@pytest.mark.slow
def test_sampling_that_follows_an_overlapped_launch_across_ranks(tiny, tiny_llm, tiny_cases):
    pattern = "([a-c][0-3]){6}"
    prompts = [tiny_cases[0].prompt] * 3
    params = [
        SamplingParams(temperature=0, max_tokens=20, structured_outputs={"regex": pattern}),
        greedy(16, frequency_penalty=1.0),
        greedy(24),
    ]
    with overlapping_llm(tiny, dtype="float32", tensor_parallel_size=2) as llm:
        executor = llm._engine.core.executor
        with mock.patch.object(executor, "sample", wraps=executor.sample) as deferred:
            answers = [output.outputs[0] for output in llm.generate(prompts, params)]
    assert deferred.call_count >= 10
    assert re.fullmatch(pattern, answers[0].text)
    expected = [output.outputs[0].token_ids for output in tiny_llm.generate(prompts, params)]
    assert [answer.token_ids for answer in answers] == expected


@pytest.mark.slow
def test_overlapped_steps_across_ranks_and_across_the_loss_of_one(tiny, tiny_cases):
    with overlapping_llm(tiny, dtype="float32", tensor_parallel_size=2) as llm:
        check_together(llm, tiny_cases)
        executor, pids, calls = (
            llm._engine.core.executor,
            pids_of(worker_group_of(llm)),
            itertools.count(),
        )
        collect = executor.collect

        def collect_after_a_death():
            if next(calls) == 8:
                os.kill(pids[1], signal.SIGKILL)
            return collect()

        executor.collect = collect_after_a_death
        check_together(llm, tiny_cases)
        assert not set(pids) & set(pids_of(worker_group_of(llm)))


@pytest.mark.slow
def test_cpu_ranks_pack_onto_one_node_and_a_sampling_error_causes_no_restart(tiny, tiny_cases):
    with LLM(tiny, dtype="float32", tensor_parallel_size=2, device="cpu") as llm:
        worker_group, good = worker_group_of(llm), tiny_cases[0]
        assert len({name.partition(" on ")[2] for name in worker_group.names}) == 1
        no_token = greedy(3, min_tokens=3, stop_token_ids=list(range(320)))
        failed, output = llm.generate([good.prompt] * 2, [no_token, good.params])
        assert "no token has a finite score" in failed.error
        good.check(output)
        assert worker_group_of(llm) is worker_group


@pytest.mark.slow
def test_the_transformers_backend_shards_by_the_tp_plan(tiny, toy, tiny_cases, toy_cases):
    options = {"dtype": "float32", "tensor_parallel_size": 2, "model_impl": "transformers"}
    with LLM(tiny, **options) as llm:
        check_together(llm, tiny_cases)
    with LLM(toy, trust_remote_code=True, **options) as llm:
        check_together(llm, toy_cases)


@pytest.mark.slow
def test_a_model_with_no_plan_is_refused(toy, tmp_path):
    code = shutil.copytree(toy, tmp_path / "model") / "modeling_toy.py"
    without = "self.decoder._tp_plan = {}; self.post_init()"
    code.write_text(code.read_text().replace("self.post_init()", without))
    with pytest.raises(ModelError, match="no tensor-parallel plan for ToyModel"):
        LLM(code.parent, trust_remote_code=True, tensor_parallel_size=2)


def test_more_ranks_than_heads(tiny):
    with pytest.raises(ModelError, match="none of this model's 6 attention heads"):
        LLM(tiny, tensor_parallel_size=7)
