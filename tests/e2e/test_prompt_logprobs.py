"""The logprobs of prompt tokens, against one forward pass of transformers."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from foveate import LLM, LoRARequest, RequestError
from foveate.models.kernels.reference import Kernels
from foveate.workers import loading
from tests.support.answers import greedy
from tests.support.checkpoints.idefics3 import Reference, few_cases
from tests.support.checkpoints.lora import CONFIGS, save_adapter
from tests.support.gpu import EagerCapturer, overlapping_llm, runner_of


def test_with_a_warm_prefix_cache_and_several_answers(tiny_llm, tiny_reference, tiny_cases):
    prompts = [case.prompt for case in tiny_cases]
    tiny_llm.generate(prompts, greedy(1), use_tqdm=False)
    outputs = check_prompt_logprobs(tiny_llm, tiny_reference, n=2)
    assert {output.num_cached_tokens for output in outputs} == {0}
    (plain,) = tiny_llm.generate(prompts[0], greedy(1), use_tqdm=False)
    assert plain.prompt_logprobs is None
    assert plain.num_cached_tokens


@pytest.mark.parametrize("make", [LLM, overlapping_llm])
def test_with_chunks_preemption_and_other_requests(tiny, tiny_reference, tiny_cases, make):
    options = {"max_num_batched_tokens": 7, "max_model_len": 176, "block_size": 4}
    with make(tiny, dtype="float32", kv_cache_memory_bytes=48_000, **options) as llm:
        submit = llm._engine.submit
        others = [submit(tiny_cases[3].prompt, greedy(110, n=2)), submit("a", greedy(90))]
        check_prompt_logprobs(llm, tiny_reference)
        assert others[0].result().outputs[0].token_ids[:12] == tiny_cases[3].token_ids
        assert llm._engine.stats().values["num_preemptions"]


def test_with_graphs(tiny, tiny_reference):
    kernels = Kernels(torch.device("cpu"), torch.float32, capturable=True)  # these take padding
    with mock.patch.multiple(
        loading, select_kernels=lambda *_: kernels, check_kernels=mock.DEFAULT
    ):
        llm = overlapping_llm(tiny, dtype="float32", max_num_batched_tokens=16)
    with llm:
        runner = runner_of(llm)
        runner.capture_graphs(4, 512, EagerCapturer(), max_tokens=16)
        assert runner.graphs.sizes and runner.prefill_graphs.sizes
        check_prompt_logprobs(llm, tiny_reference)


def test_with_an_adapter_beside_the_base_model(tiny, tiny_cases, tmp_path):
    tuned = Reference(tiny)
    tuned.model = save_adapter(tuned.model, tmp_path / "a", **CONFIGS["decoder"])
    with LLM(tiny, dtype="float32", enable_lora=True, max_num_batched_tokens=50) as llm:
        case = tiny_cases[3]
        base = llm._engine.submit(
            case.prompt, replace(case.params, prompt_logprobs=0, max_tokens=60)
        )
        check_prompt_logprobs(llm, tuned, lora_request=LoRARequest("a", 1, tmp_path / "a"))
        assert base.result().outputs[0].token_ids[:12] == case.token_ids


def test_one_token_and_too_many_logprobs(tiny_llm):
    (output,) = tiny_llm.generate("a", greedy(2, prompt_logprobs=0), use_tqdm=False)
    assert output.prompt_logprobs == [None]
    with pytest.raises(RequestError, match="prompt_logprobs=21 is over the limit"):
        tiny_llm.generate("a", greedy(2, prompt_logprobs=21), use_tqdm=False)


@pytest.mark.slow
def test_two_ranks(cpu_node, tiny, tiny_reference):
    options = {"tensor_parallel_size": 2, "max_num_batched_tokens": 50}
    with cpu_node.job(), LLM(tiny, dtype="float32", **options) as llm:
        check_prompt_logprobs(llm, tiny_reference)


@pytest.mark.slow
def test_the_transformers_backend_refuses(tiny):
    with LLM(tiny, model_impl="transformers") as llm, pytest.raises(RequestError, match="has no"):
        llm.generate("a", greedy(1, prompt_logprobs=0), use_tqdm=False)


def check_prompt_logprobs(llm, reference, n=1, **options):
    cases = few_cases()
    params = [greedy(4, prompt_logprobs=count, n=n) for count in range(len(cases))]
    outputs = llm.generate(list(map(reference.prompt, cases)), params, use_tqdm=False, **options)
    for count, (case, output) in enumerate(zip(cases, outputs, strict=True)):
        with torch.no_grad():
            rows = reference.model(**reference.inputs(case)).logits[0].log_softmax(-1)
        assert output.prompt_logprobs[0] is None
        assert output.outputs[0].token_ids[0] == rows[-1].argmax()
        targets = output.prompt_token_ids[1:]
        for row, token, entry in zip(rows[:-1], targets, output.prompt_logprobs[1:], strict=True):
            assert token in entry
            assert len(entry) == count + (entry[token].rank > count)
            for token_id, own in entry.items():
                assert own.logprob == pytest.approx(row[token_id].item(), abs=2e-3)
                assert (
                    (row > own.logprob + 4e-3).sum() < own.rank <= (row > own.logprob - 4e-3).sum()
                )
    return outputs
