"""Every family against its publisher's outputs, on the Triton kernels and with overlapped steps.

On a GPU every case runs, with the self-check and CUDA graphs.
"""

import sys
from dataclasses import replace
from unittest import mock

import pytest

from foveate import LLM
from tests.support.answers import assert_same_answer, check_together, check_with_drafts, greedy
from tests.support.checkpoints.built import BUILDERS
from tests.support.checkpoints.lora import check_interleaved
from tests.support.checkpoints.recipes import CARRIED, NAMES, load_cases
from tests.support.gpu import (
    HAS_GPU,
    EagerCapturer,
    gpu_llm,
    needs_triton,
    runner_of,
    slow_without_gpu,
)

pytestmark = needs_triton
QUICK = ["deepseek_vl2_tiny", "h2ovl_800m", "llava_next", "phi35_vision"]  # one of each family


def shortest_with_an_image(name):
    cases = (c for c in load_cases(CARRIED / name) if c.prompt["multi_modal_data"]["image"])
    return min(cases, key=lambda case: len(case.prompt_token_ids))


def first_tokens(case, count):
    return replace(case, token_ids=case.token_ids[:count], logprobs=case.logprobs[:count])


@pytest.mark.skipif(HAS_GPU, reason="the whole cases run")
@pytest.mark.parametrize("name", QUICK)
def test_the_start_of_a_reference_case(checkpoint_of, name):
    with gpu_llm(checkpoint_of(name)) as llm:
        check_together(llm, [first_tokens(shortest_with_an_image(name), 3)])


@pytest.mark.skipif(HAS_GPU, reason="the whole cases run")
def test_latent_attention_and_a_biased_choice_of_experts(checkpoint_of):
    with gpu_llm(checkpoint_of("deepseek_vl2")) as llm:
        check_together(llm, [first_tokens(load_cases(CARRIED / "deepseek_vl2")[0], 3)])


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow_without_gpu) for name in NAMES])
def test_whole_reference_cases_in_mixed_steps(checkpoint_of, name):
    cases = load_cases(CARRIED / name)
    with gpu_llm(checkpoint_of(name), max_num_batched_tokens=300) as llm:
        check_together(llm, cases if HAS_GPU else [cases[0], shortest_with_an_image(name)])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=slow_without_gpu) for name in ("h2ovl_800m", "phi35_vision")]
)
def test_float16_stays_near_the_reference(checkpoint_of, name):
    """The publishers' answers are in float32. The float16 reference kernels are within 0.004."""
    with gpu_llm(checkpoint_of(name), "float16") as llm:
        check_together(
            llm, [replace(first_tokens(shortest_with_an_image(name), 3), tolerance=0.02)]
        )


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=slow_without_gpu * (n != "qwen3_vl")) for n in BUILDERS]
)
def test_a_built_family(built, name):
    """They have the KV cache groups, the recurrent layers and the towers for whole images."""
    family = built(name)
    with gpu_llm(family.folder) as llm:
        check_together(llm, family.expected if HAS_GPU else [first_tokens(family.expected[1], 2)])
        if HAS_GPU:
            llm._engine.core.async_scheduling = False  # or so few tokens would all be overlapped
            check_with_drafts(llm, family.expected[:2])


def test_idefics3_through_graphs(tiny, tiny_cases):
    with gpu_llm(tiny) as llm:
        if not HAS_GPU:
            runner_of(llm).capture_graphs(1, 512, EagerCapturer())
        assert runner_of(llm).graphs.sizes
        check_together(llm, tiny_cases if HAS_GPU else [first_tokens(tiny_cases[0], 3)])


def test_drafts_are_verified_through_graphs(tiny, tiny_cases):
    with gpu_llm(tiny) as llm:
        graphs = runner_of(llm).graphs
        if not HAS_GPU:  # the interpreter is slow, and the graphs' own check has other tests
            with mock.patch.object(graphs, "_check"):
                runner_of(llm).capture_graphs(4, 512, EagerCapturer())
        llm._engine.core.async_scheduling = HAS_GPU  # or so few tokens would all be overlapped
        case = min(tiny_cases, key=lambda case: len(case.prompt_token_ids))
        with mock.patch.object(graphs, "replay", wraps=graphs.replay) as replay:
            check_with_drafts(llm, [case if HAS_GPU else first_tokens(case, 5)])
        assert max(len(call.args[1]["lengths"]) for call in replay.call_args_list) > 1


@pytest.mark.parametrize("slots", [pytest.param(2, marks=slow_without_gpu)])
def test_lora_adapters_in_one_batch(tiny, tiny_cases, adapters, slots):
    with gpu_llm(tiny, enable_lora=True, max_loras=slots) as llm:
        check_interleaved(llm, tiny_cases if HAS_GPU else tiny_cases[:1], adapters)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=slow_without_gpu) for name in ("deepseek_vl2", "phi3_vision")]
)
def test_int8_matches_the_reference_kernels(checkpoint_of, name, monkeypatch):
    prompt, params = load_cases(CARRIED / name)[0].prompt, greedy(4, logprobs=2)
    with gpu_llm(checkpoint_of(name), quantization="int8") as llm:
        (output,) = llm.generate(prompt, params)
    for kernels in ("cpu", "gpu"):
        monkeypatch.setitem(sys.modules, f"foveate.models.kernels.{kernels}.ops", None)
    options = {"dtype": "float32", "quantization": "int8", "kv_cache_memory_bytes": 2**24}
    with LLM(checkpoint_of(name), **options) as llm:
        assert_same_answer(output, llm.generate(prompt, params)[0])
