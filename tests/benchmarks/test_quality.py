"""The quality benchmark, and what it says of the CPU's narrower modes."""

import pytest
import torch

from benchmarks import quality
from benchmarks.support import engines
from foveate import LLM
from foveate.models.kernels.cpu.ops import CpuKernels
from tests.support.answers import greedy
from tests.support.checkpoints.recipes import CARRIED, NAMES, load_cases
from tests.support.gpu import runner_of


def test_teacher_forcing_counts_each_position(tiny, tiny_cases):
    """Against a request of its own for each position, with logprobs from the public interface."""
    prompt = tiny_cases[0].prompt
    changed = {"hf_overrides": {"text_config": {"rms_norm_eps": 0.02}}}
    with (
        quality.load(tiny, max_logprobs=10**5) as teacher,
        quality.load(tiny, max_logprobs=10**5, **changed) as student,
    ):
        exact = quality.logprobs_of(teacher, prompt, 12)
        found = quality.compare(student, [prompt], [exact])
        (output,) = teacher.generate(prompt, greedy(12, ignore_eos=False))
        answer = output.outputs[0].token_ids
        images = {"multi_modal_data": prompt["multi_modal_data"]}
        prefixes = [
            images | {"prompt_token_ids": output.prompt_token_ids + answer[:count]}
            for count in range(len(answer))
        ]
        params = greedy(1, logprobs=exact.shape[1])
        taught, learnt = (
            [own.outputs[0] for own in llm.generate(prefixes, params)] for llm in (teacher, student)
        )
    same = sum(own.token_ids == [token] for own, token in zip(learnt, answer, strict=True))
    expected, result = (
        torch.tensor(
            [[entry.logprob for _, entry in sorted(own.logprobs[0].items())] for own in run]
        )
        for run in (taught, learnt)
    )
    kl = torch.nn.functional.kl_div(result, expected, reduction="batchmean", log_target=True)
    assert 0 < same < len(answer)
    assert found == (len(answer), pytest.approx(float(kl), rel=1e-3), same)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "qwen2_5_vl" else pytest.mark.slow) for name in NAMES],
)
def test_narrower_modes_stay_near_float32(checkpoint_of, name):
    """Random weights are more sensitive than trained ones, but a wrong kernel gives a KL of 1."""
    prompt = min(load_cases(CARRIED / name), key=lambda case: len(case.prompt_token_ids)).prompt
    with quality.load(checkpoint_of(name)) as llm:
        exact = quality.logprobs_of(llm, prompt, 6)
    for mode in ("w8a8", "bfloat16"):
        with quality.load(checkpoint_of(name), mode) as llm:
            assert 0 < quality.compare(llm, [prompt], [exact]).mean_kl < 0.02, mode


def test_bfloat16_runs_on_the_tuned_kernels_with_half_the_kv_cache(tiny, caplog):
    tokens = {}
    for dtype in ("float32", "bfloat16"):
        with LLM(tiny, dtype=dtype, kv_cache_memory_bytes=2**20, max_model_len=256) as llm:
            runner = runner_of(llm)
            cache = runner._caches[0].keys
            assert isinstance(runner._kernels, CpuKernels) and cache.dtype == getattr(torch, dtype)
            tokens[dtype] = len(cache)
    assert tokens["bfloat16"] == pytest.approx(2 * tokens["float32"], abs=2)
    assert "plain torch" not in caplog.text


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_real_smolvlm_keeps_its_best_token(smolvlm):
    found = dict(quality.measure(engines.MODEL, quality.photographs(60), 64, ["int8", "w8a8"]))
    print(found)
    assert found["int8"].same >= 0.95 * found["int8"].positions
    assert found["w8a8"].same >= 0.97 * found["w8a8"].positions and found["w8a8"].mean_kl <= 0.005
