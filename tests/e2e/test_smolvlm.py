"""The real weights, in float32, against transformers with its Pillow processor."""

from pathlib import Path

import pytest

from foveate import LLM
from tests.support.answers import Expected, check_alone, check_together
from tests.support.checkpoints.idefics3 import Case, Reference
from tests.support.checkpoints.recipes import read
from tests.support.pictures import photograph

ONE_TILE = {"do_image_splitting": False}
KV_BYTES_A_TOKEN = 30 * 2 * 3 * 64 * 4
# transformers' answer for the case of 13 tiles, which takes it a minute of CPU time.
RECORDED = Path(__file__).with_name("smolvlm_default_tiling.json")


@pytest.fixture(scope="module")
def reference(smolvlm):
    return Reference(smolvlm)


@pytest.fixture(scope="module")
def rocket():
    return Case("Describe this image in detail.", [photograph("rocket.jpg")])


@pytest.fixture(scope="module")
def cases(reference, rocket):
    two = [photograph("chelsea.png"), photograph("coffee.png")]
    asked = {
        "one tile": Case("Describe this image in detail.", [photograph("astronaut.png")], ONE_TILE),
        "two images": Case("How do these differ?", two, ONE_TILE),
        "text only": Case("Name three rivers of Europe, and say where each one ends."),
    }
    expected = {name: reference.answer(case, 24) for name, case in asked.items()}
    prompt_ids = reference.inputs(rocket)["input_ids"][0].tolist()
    expected["default tiling"] = Expected(reference.prompt(rocket), prompt_ids, **read(RECORDED))
    return expected


@pytest.mark.slow
def test_the_recorded_answer_matches_transformers(reference, rocket):
    answer = reference.answer(rocket, 24)
    recorded = read(RECORDED)
    assert recorded["token_ids"] == answer.token_ids
    assert recorded["logprobs"] == pytest.approx(answer.logprobs, abs=2e-4)


def light(cases):
    """Without the case of 13 tiles."""
    return [case for name, case in cases.items() if name != "default tiling"]


def test_together_then_alone_on_warm_caches(smolvlm, cases):
    with LLM(smolvlm, dtype="float32") as llm:
        check_together(llm, cases.values())
        outputs = check_alone(llm, cases.values())
    assert all(output.num_cached_tokens for output in outputs)


@pytest.mark.parametrize(
    "budget", [17, *(pytest.param(n, marks=pytest.mark.slow) for n in (64, 80, 81, 82))]
)
def test_any_step_budget(smolvlm, cases, budget):
    assert len(cases["one tile"].prompt_token_ids) == 81
    options = {"max_num_batched_tokens": budget, "enable_prefix_caching": False}
    with LLM(smolvlm, dtype="float32", **options) as llm:
        check_alone(llm, [cases["one tile"]])
        check_together(llm, light(cases))


@pytest.mark.parametrize("caches", [True, False])
def test_preemption(smolvlm, cases, caches):
    options = {"enable_prefix_caching": caches, "mm_processor_cache_gb": int(caches)}
    # Room for two prompts, in 6 and 10 blocks, but not for their answers.
    memory = 16 * 16 * KV_BYTES_A_TOKEN
    with LLM(smolvlm, dtype="float32", kv_cache_memory_bytes=memory, **options) as llm:
        check_together(llm, light(cases)[:2])
        assert llm._engine.stats().values["num_preemptions"]


@pytest.mark.slow
@pytest.mark.parametrize("budget", [17, 64, 875, 877])
def test_default_tiling_at_any_step_budget_without_caches(smolvlm, cases, budget):
    assert len(cases["default tiling"].prompt_token_ids) == 876
    options = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}
    with LLM(
        smolvlm, dtype="float32", max_num_batched_tokens=budget, max_num_batched_tiles=13, **options
    ) as llm:
        check_alone(llm, [cases["default tiling"]])
