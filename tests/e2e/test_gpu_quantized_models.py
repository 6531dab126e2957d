"""Whole models in 4 bits and in FP8 on the Triton kernels, against the reference kernels."""

import pytest

from benchmarks.support.simulated_fp8 import simulated_fp8
from foveate import LLM
from tests.support.answers import greedy
from tests.support.checkpoints.recipes import CARRIED, load_cases
from tests.support.gpu import HAS_GPU, gpu_llm, needs_triton, slow_without_gpu

pytestmark = needs_triton
PARAMS = greedy(3, logprobs=20)
NAMES = [pytest.param(name, marks=slow_without_gpu) for name in ("deepseek_vl2", "phi3_vision")]


def reference_answer(folder, prompt, fp8_cache=False, **options):
    with simulated_fp8(fp8_cache), LLM(folder, device="cpu", dtype="float32", **options) as llm:
        return llm.generate(prompt, PARAMS)[0]


def distance(output, other):
    """The mean difference of the logprobs that both have, while their tokens are the same."""
    ours, theirs = output.outputs[0], other.outputs[0]
    differences = []
    for n, (own, others) in enumerate(zip(ours.logprobs, theirs.logprobs, strict=True)):
        if ours.token_ids[:n] == theirs.token_ids[:n]:
            differences += [abs(own[t].logprob - others[t].logprob) for t in own.keys() & others]
    return sum(differences) / len(differences)


@pytest.mark.parametrize("name", NAMES)
def test_int4(checkpoint_of, name):
    prompt = load_cases(CARRIED / name)[0].prompt
    with gpu_llm(checkpoint_of(name), quantization="int4") as llm:
        (output,) = llm.generate(prompt, PARAMS)
    expected = reference_answer(checkpoint_of(name), prompt, quantization="int4")
    # A GPU divides by a constant in another way, so it may round a few weights differently.
    cost = distance(expected, reference_answer(checkpoint_of(name), prompt))
    assert distance(output, expected) < (cost / 10 if HAS_GPU else 1e-4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("option", ["quantization", "kv_cache_dtype"])
def test_fp8_costs_what_its_simulation_does(checkpoint_of, name, option):
    """The last bit of a sum can move a number to the next in FP8, so answers are not equal."""
    folder = checkpoint_of(name)
    prompt = load_cases(CARRIED / name)[0].prompt
    with gpu_llm(folder, capability=90, **{option: "fp8"}) as llm:
        (output,) = llm.generate(prompt, PARAMS)
    exact = reference_answer(folder, prompt)
    if option == "quantization":
        simulated = reference_answer(folder, prompt, quantization="fp8")
    else:
        simulated = reference_answer(folder, prompt, fp8_cache=True)
    cost = distance(simulated, exact)
    assert cost / 3 < distance(output, exact) < 3 * cost and cost > 1e-3
    # A GPU sums FP8 products in fewer bits, and expands a step's latents before it rounds them.
    if not HAS_GPU and name == "phi3_vision":
        assert distance(output, simulated) < cost / 10
