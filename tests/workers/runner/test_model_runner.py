"""The runner on a real model: overlapped steps, transfers, and running out of memory."""

import re
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch

from foveate import LLM, SamplingParams
from foveate.workers.executor import EngineStopped
from foveate.workers.transfers import upload_joined
from tests.support.answers import assert_same_answer, check_together, greedy
from tests.support.gpu import DEVICE, overlapping_llm, runner_of


@pytest.fixture(scope="module")
def overlapping(tiny):
    with overlapping_llm(tiny, dtype="float32", max_num_batched_tokens=40) as llm:
        yield llm


def test_overlapped_steps_give_transformers_answers(overlapping, tiny_cases):
    check_together(overlapping, tiny_cases)


def test_what_depends_on_the_last_token_is_the_same_with_overlap(overlapping, tiny_llm):
    plain = tiny_llm.generate("Hello", greedy(24))[0].outputs[0].token_ids
    word = tiny_llm.get_tokenizer().decode([n for n in plain if n < 94][:1])
    settings = [
        {"repetition_penalty": 1.7, "frequency_penalty": 1.0},
        {"stop_token_ids": plain[5:6]},
        {"stop_token_ids": plain[5:6], "min_tokens": 9},
        {"bad_words": [word]},
        {"structured_outputs": {"regex": "[a-c]{5}-[0-9]{5}"}, "ignore_eos": False},
    ]
    answers = []
    for group in (settings[:3], settings[3:]):  # the second waits for each token
        params = [greedy(24, **fields) for fields in group]
        own, expected = (
            [output.outputs[0] for output in llm.generate(["Hello"] * len(group), params)]
            for llm in (overlapping, tiny_llm)
        )
        assert [answer.token_ids for answer in own] == [answer.token_ids for answer in expected]
        answers += own
    assert all(answer.token_ids != plain for answer in answers)
    assert re.fullmatch("[a-c]{5}-[0-9]{5}", answers[-1].text)


def test_a_seed_gives_one_answer_alone_and_in_a_batch(overlapping):
    seeded, other = (SamplingParams(seed=n, max_tokens=12, ignore_eos=True) for n in (1, 2))
    (alone,) = overlapping.generate("Hello", seeded)
    first, second = overlapping.generate(["Hello"] * 2, [other, seeded])
    assert first.outputs[0].token_ids != second.outputs[0].token_ids == alone.outputs[0].token_ids


def test_nan_fails_its_own_request_with_overlap(tiny, tiny_cases):
    with overlapping_llm(tiny, dtype="float32") as llm:
        runner_of(llm)._model.decoder._embeddings[llm.get_tokenizer().encode("~")] = torch.nan
        good = tiny_cases[0]
        bad, output = llm.generate(["a ~ b", good.prompt], good.params)
    good.check(output)
    assert "no token has a finite score" in bad.error


def exhaust_the_cpu():
    torch.empty(2**60, dtype=torch.uint8)


def exhaust_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@pytest.mark.parametrize(
    ("start", "exhaust"), [(LLM, exhaust_the_cpu), (overlapping_llm, exhaust_a_gpu)]
)
def test_answers_survive_running_out_of_memory(tiny, tiny_llm, tiny_cases, caplog, start, exhaust):
    def within(most, function):
        return lambda x, *rest: exhaust() if len(x) > most else function(x, *rest)

    prompts = [case.prompt for case in tiny_cases]
    params = greedy(6, logprobs=2)
    with start(tiny, dtype="float32", max_num_batched_tiles=16) as llm:
        model = runner_of(llm)._model
        model.encode = within(2, model.encode)
        layer = model.decoder._layers[-2].layer  # the last MLP gets only the sampled tokens
        layer._mlp = within(20, layer._mlp)
        outputs = llm.generate(prompts, params)
    for output, expected in zip(outputs, tiny_llm.generate(prompts, params), strict=True):
        assert_same_answer(output, expected)
    assert (
        "encoder rows ran out of memory" in caplog.text
        and "tokens ran out of memory" in caplog.text
    )


def test_a_gpu_that_stays_broken_stops_the_engine(tiny, monkeypatch):
    fault = RuntimeError("CUDA error: an illegal memory access was encountered")
    stream = mock.Mock(**{"synchronize.side_effect": fault})
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    with LLM(tiny, device="cpu") as llm:
        runner = runner_of(llm)
        runner._device = torch.device("cuda:0")
        runner._run_decoder = mock.Mock(side_effect=fault)
        with pytest.raises(RuntimeError, match="Its GPU failed with CUDA error"):
            llm.generate("Hi", greedy(2))
        with pytest.raises(EngineStopped):
            llm._engine.check()


def test_arrays_that_go_up_in_one_copy_arrive_whole_and_aligned():
    arrays = {
        "bytes": np.arange(15, dtype=np.uint8).reshape(3, 5),
        "none": np.empty(0, np.int64),
        "floats": np.array([0.5, -np.inf, 3], np.float32),
        "strided": (np.arange(6).reshape(2, 3) - 2**40).T,
    }
    sent = upload_joined(arrays, DEVICE)
    assert {n: t.tolist() for n, t in sent.items()} == {n: a.tolist() for n, a in arrays.items()}
    assert {tensor.data_ptr() % 16 for tensor in sent.values()} == {0}
    assert len({tensor.untyped_storage().data_ptr() for tensor in sent.values()}) == 1
