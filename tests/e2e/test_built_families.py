"""Each family that transformers can build, against it, with every feature of the engine."""

import json
import sys

import pytest
from typer.testing import CliRunner

from foveate import LLM
from foveate.cli import app
from tests.support.answers import assert_same_answer, check_alone, check_together, greedy
from tests.support.checkpoints import gemma3
from tests.support.checkpoints.built import BUILDERS
from tests.support.checkpoints.idefics3 import Case
from tests.support.gpu import (
    EagerCapturer,
    overlapping_llm,
    runner_of,
)
from tests.support.pictures import picture


# Qwen3.5's experts have their own tests, and run on two ranks in the default tier.
@pytest.fixture(
    params=[pytest.param(n, marks=[pytest.mark.slow] * (n == "qwen3_5_moe")) for n in BUILDERS]
)
def family(request, built):
    return built(request.param)


def plan_of(family, *arguments):
    command = ["plan", str(family.folder), *arguments, "--json"]
    return json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)


def test_alone_together_and_on_warm_caches(family, caplog):
    with LLM(family.folder, dtype="float32", max_num_batched_tiles=8) as llm:
        assert runner_of(llm).graphs is not None  # only the native runner has them
        check_together(llm, family.expected)
        assert all(output.num_cached_tokens for output in check_alone(llm, family.expected))
        chats = llm.chat([case.messages for case in family.cases], family.expected[0].params)
    for expected, output in zip(family.expected, chats, strict=True):
        expected.check(output)
    assert "does not use" not in caplog.text


def test_an_image_is_encoded_once_and_prefilled_in_chunks(family):
    options = {"max_num_batched_tokens": 7, "enable_prefix_caching": False}
    with LLM(family.folder, dtype="float32", **options) as llm:
        check_alone(llm, family.expected[1:2])
        encoded = llm._engine.core.scheduler.stats()["encoder_tiles"]
        check_alone(llm, family.expected[2:3])
        assert llm._engine.core.scheduler.stats()["encoder_tiles"] == encoded
        check_together(llm, family.expected)


def test_preemption_with_overlapped_steps_and_graphs(family):
    case = family.expected[1]
    longest = len(case.prompt_token_ids) + len(case.token_ids)
    plan = plan_of(family, "--dtype", "float32")
    # Both prompts fit, but not both answers.
    tokens = 2 * longest - 6
    options = {"block_size": 1}
    if family.name == "gemma3":  # two of its three groups keep a window of 7, and a chunk
        tokens = (tokens + 4 * 7) // 3
        options["max_num_batched_tokens"] = 9
    options["kv_cache_memory_bytes"] = tokens * plan["kv_bytes_per_token"]
    with overlapping_llm(
        family.folder, dtype="float32", enable_prefix_caching=False, **options
    ) as llm:
        runner = runner_of(llm)
        runner._kernels.capturable = True
        runner.capture_graphs(2, 2 * longest, EagerCapturer())
        assert runner.graphs.sizes == [1, 2]
        for _ in range(20):  # the second request may arrive too late to compete for blocks
            check_together(llm, [case] * 3)
            if llm._engine.core.scheduler.stats().get("num_preemptions"):
                return
    pytest.fail("nothing was preempted")


def test_the_reference_kernels_and_int8(family, monkeypatch):
    prompt = family.expected[3].prompt
    with LLM(family.folder, dtype="float32", quantization="int8") as llm:
        (tuned,) = llm.generate(prompt, greedy(6, logprobs=2))
    monkeypatch.setitem(sys.modules, "foveate.models.kernels.cpu.ops", None)
    with LLM(family.folder, dtype="float32", quantization="int8") as llm:
        assert_same_answer(tuned, llm.generate(prompt, greedy(6, logprobs=2))[0])
    with LLM(family.folder, dtype="float32") as llm:
        check_together(llm, family.expected[3:])


def test_detail_and_a_bad_image(family):
    def tokens(llm, detail):
        messages = Case("What is it?", [picture(300, 200)]).messages
        messages[0]["content"][0]["detail"] = detail
        return llm.chat(messages, greedy(1))[0]

    # Without crops, Gemma 3 has only one size.
    crops = gemma3.PAN_AND_SCAN if family.name == "gemma3" else {}
    options = {"dtype": "float32", "mm_processor_kwargs": crops}
    with LLM(family.folder, **options) as llm:
        low, high = (tokens(llm, detail) for detail in ("low", "high"))
        good = family.expected[0 if crops else 1]
        bad = {
            **family.expected[1].prompt,
            "multi_modal_data": {"image": b"\x89PNG\r\n\x1a\n cut short"},
        }
        failed, answered = llm.generate([bad, good.prompt], good.params)
    assert failed.error and low.num_image_tokens < high.num_image_tokens
    good.check(answered)
    with LLM(family.folder, max_model_len=len(high.prompt_token_ids), **options) as llm:
        reduced = tokens(llm, "auto")
    assert reduced.detail_reduced and reduced.num_image_tokens < high.num_image_tokens


def test_the_plan_counts_an_images_tokens_as_transformers_does(family):
    plan = plan_of(family, "--image", "90x50")
    with_image, without = (len(family.expected[n].prompt_token_ids) for n in (1, 0))
    text = len(family.cases[1].question) - len(family.cases[0].question)  # a token is a byte
    assert plan["fits"]
    # The chat template may add two markers and a line break.
    assert 0 <= with_image - without - text - plan["image"]["tokens"] <= 3
