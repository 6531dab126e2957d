"""What stays on the ranks, and the interpreter's settings, under async scheduling."""

import gc
import itertools
import pickle
import re
import sys
import weakref

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from foveate import SamplingParams
from foveate.workers.executor import OutOfMemory, RanksLost
from foveate.workers.runner.block_tables import BlockTables
from foveate.workers.sampling.sampler import Sampler
from tests.support.clusters import wait_until
from tests.support.gpu import overlapping_llm, runner_of

PROMPTS = [[20 + n, 31, 42 + n] * (1 + n) for n in range(5)]
PENALISED = SamplingParams(temperature=0, repetition_penalty=1.6, max_tokens=24, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny):
    options = {"block_size": 4, "kv_cache_memory_bytes": 2**20}
    with overlapping_llm(tiny, dtype="float32", **options) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected(tiny_reference):
    """transformers' greedy answers with its repetition penalty."""
    penalty = RepetitionPenaltyLogitsProcessor(PENALISED.repetition_penalty)
    answers = []
    for prompt in PROMPTS:
        token_ids = torch.tensor([prompt])
        for _ in range(PENALISED.max_tokens):
            with torch.no_grad():
                scores = penalty(token_ids, tiny_reference.model(token_ids).logits[:, -1])
            token_ids = torch.cat([token_ids, scores.argmax(1, keepdim=True)], 1)
        answers.append(token_ids[0, len(prompt) :].tolist())
    return answers


def generate(llm, prompts, params):
    outputs = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params)
    return [output.outputs[0] for output in outputs]


def watch(monkeypatch, runner, name, before):
    method = getattr(runner, name)
    monkeypatch.setattr(runner, name, lambda *given: (before(*given), method(*given))[1])


@pytest.mark.parametrize("stage", ["launch", "sample"])
@pytest.mark.parametrize("fault", [RuntimeError, OutOfMemory, RanksLost, "preemption"])
def test_penalties_survive(llm, expected, monkeypatch, stage, fault):
    core = llm._engine.core
    runner = runner_of(llm)
    calls = itertools.count()
    faults = []

    def fail(*_):
        # A request that is alone in a failed step is at fault.
        if next(calls) % 9 < 8 or len(faults) == 2 or len(core.scheduler.running) < 4:
            return
        faults.append(fault)
        if fault is RanksLost:
            runner._launched.clear()
            runner._sampler = Sampler(runner._kernels)
            runner._tables = BlockTables(runner._device, 4, runner._tables._spare_block)
        raise fault("as planned")

    def preempt():
        if next(calls) % 5 == 4 and len(core.scheduler.running) > (stage == "sample"):
            faults.append(fault)
            core.scheduler._requeue(next(iter(core.scheduler.running)))

    if fault == "preemption":
        watch(monkeypatch, core.scheduler, "schedule", preempt)
    else:
        watch(monkeypatch, runner, stage, fail)
    answers = generate(llm, PROMPTS, PENALISED)
    core.scheduler.token_limit.restore()
    assert faults
    assert [answer.token_ids for answer in answers] == expected


def test_a_grammar_and_bad_words_leave_the_overlap_on(llm, expected, monkeypatch):
    runner = runner_of(llm)
    overlapped = []
    watch(monkeypatch, runner, "launch", lambda _: overlapped.append(bool(runner._launched)))
    pattern = "([a-c][0-3]){12}"
    long = {"temperature": 0, "max_tokens": 40}
    params = [
        PENALISED,
        SamplingParams(structured_outputs={"regex": pattern}, **long),
        SamplingParams(bad_words=["a b"], ignore_eos=True, **long),
    ]
    penalised, structured, _ = generate(llm, PROMPTS[:3], params)
    assert penalised.token_ids == expected[0]
    assert re.fullmatch(pattern, structured.text)
    assert overlapped.count(True) >= 39
    assert overlapped.count(False) <= 3  # each request may find the engine idle


def test_a_message_does_not_grow_with_the_answer(llm, monkeypatch):
    sizes = {"launch": [], "sample": []}
    for name, own in sizes.items():
        record = lambda message, own=own: own.append(len(pickle.dumps(message)))  # noqa: E731
        watch(monkeypatch, runner_of(llm), name, record)
    params = SamplingParams(frequency_penalty=1, top_p=0.9, max_tokens=200, ignore_eos=True)
    generate(llm, PROMPTS[:1], params)
    for own in sizes.values():
        assert len(own) >= 199
        assert max(own[-8:]) <= max(own[2:10]) + 8  # larger numbers take a byte more


def test_the_interpreters_settings_change_only_while_a_gpu_has_work(llm, monkeypatch, request):
    class Cycle:
        pass

    def settings():
        return gc.get_threshold(), sys.getswitchinterval()

    def look(_):
        garbage = Cycle()
        garbage.itself = garbage
        reference = weakref.ref(garbage)
        del garbage
        gc.collect(0)
        seen.append((*settings(), reference()))

    # The tests' sitecustomize has a callback that sets the thresholds too.
    callbacks = gc.callbacks.copy()
    gc.callbacks.clear()
    request.addfinalizer(lambda: gc.callbacks.extend(callbacks))
    wait_until(lambda: gc.get_threshold()[2] < 2**20 and sys.getswitchinterval() > 2e-4)
    before = settings()
    seen = []
    watch(monkeypatch, runner_of(llm), "launch", look)
    generate(llm, PROMPTS[:1], SamplingParams(max_tokens=2, ignore_eos=True))
    (young, middle, oldest), interval, garbage = seen[-1]
    assert (young, middle) == before[0][:2] and oldest > 2**20
    assert interval < 2e-4 and garbage is None
    wait_until(lambda: settings() == before)
