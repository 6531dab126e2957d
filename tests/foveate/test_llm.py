"""`LLM` on a tiny model, against transformers."""

import gc
import json
import logging
import sys
import threading

import pytest
import torch

from foveate import LLM, ModelError, RequestError, SamplingParams
from tests.support.answers import check_alone, check_together, greedy
from tests.support.checkpoints.idefics3 import Case
from tests.support.pictures import picture

CASES = [
    Case("Name a river."),
    Case("What is this?", [picture(64, 64, 1)], {"do_image_splitting": False}),
    Case("What is this?", [picture(100, 60, 2)]),
    Case("What else?", [picture(100, 60, 2)]),
    Case("Compare them.", [picture(30, 90, 3), picture(100, 60, 2)]),
]
KV_BYTES_A_TOKEN = 2 * 2 * 2 * 8 * 4  # layers, keys and values, KV heads, head size, float32


@pytest.fixture(scope="module")
def expected(tiny_reference):
    return [tiny_reference.answer(case, 40) for case in CASES]


def answer(llm, prompt, params):
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_num_batched_tokens": 1},
        {"max_num_batched_tokens": 17, "block_size": 5},
        {"max_num_batched_tiles": 64, "max_num_seqs": 2},
        {"enable_prefix_caching": False},
        {"mm_processor_cache_gb": 0},
        {"enable_prefix_caching": False, "mm_processor_cache_gb": 0, "num_threads": 1},
        {"kv_cache_memory_bytes": 208 * KV_BYTES_A_TOKEN},
    ],
    ids=str,
)
def test_answers_match_transformers(tiny, expected, options):
    threads = torch.get_num_threads()
    with LLM(tiny, dtype="float32", **options) as llm:
        check_together(llm, expected)
        check_alone(llm, reversed(expected))
    torch.set_num_threads(threads)


def test_the_reference_kernels_give_the_same_answers(tiny, expected, monkeypatch):
    monkeypatch.setitem(sys.modules, "foveate.models.kernels.cpu.ops", None)
    with LLM(tiny, device="cpu", max_num_batched_tokens=17) as llm:
        check_together(llm, expected)


@pytest.mark.parametrize("dtype", ["bfloat16", torch.float16])
def test_16_bit_arithmetic_stays_close(tiny, expected, dtype):
    with LLM(tiny, dtype=dtype) as llm:
        for case in expected:
            first = answer(llm, case.prompt, greedy(1, logprobs=5)).logprobs[0]
            assert first[case.token_ids[0]].logprob == pytest.approx(case.logprobs[0], abs=0.15)


def test_chat_takes_one_conversation_or_several(tiny_llm, expected):
    params = expected[0].params
    expected[4].check(tiny_llm.chat(CASES[4].messages, params)[0])
    outputs = tiny_llm.chat([CASES[0].messages, CASES[2].messages], params)
    expected[0].check(outputs[0])
    expected[2].check(outputs[1])


def test_the_prefix_cache_is_reported_and_salted(tiny_llm):
    prompts = ["z" * 40, "z" * 40, {"prompt": "z" * 40, "cache_salt": "other"}]
    cached = [tiny_llm.generate(prompt, greedy(1))[0].num_cached_tokens for prompt in prompts]
    assert cached == [0, 32, 0]


def test_a_seed_gives_one_answer_whatever_shares_the_batch(tiny, tiny_llm, expected):
    params = greedy(30, temperature=1.0, top_p=0.95, seed=7, n=3)
    alone = tiny_llm.generate(expected[2].prompt, params)[0].outputs
    assert [output.index for output in alone] == [0, 1, 2]
    assert len({tuple(output.token_ids) for output in alone}) == 3
    with LLM(tiny, dtype="float32", max_num_batched_tokens=17, seed=5) as llm:
        noise = greedy(30, temperature=1.0)
        outputs = llm.generate(
            [case.prompt for case in expected], [noise, noise, params, noise, noise]
        )
        assert outputs[2].outputs == alone
        assert answer(llm, "Hi", noise) != answer(llm, "Hi", noise)


def test_repetition_penalty_matches_transformers(tiny_llm, tiny_reference, expected):
    case = tiny_reference.answer(CASES[0], 40, repetition_penalty=1.8)
    assert case.token_ids != expected[0].token_ids
    case.check(tiny_llm.generate(case.prompt, greedy(40, logprobs=1, repetition_penalty=1.8))[0])


def test_stop_conditions(tiny_llm):
    tokenizer = tiny_llm.get_tokenizer()
    eos, (letter,) = tokenizer.eos_token_id, tokenizer.encode("q")

    def run(forced, **fields):
        params = SamplingParams(temperature=0, logit_bias={forced: 100}, **fields)
        result = answer(tiny_llm, "Hi", params)
        return result.text, len(result.token_ids), result.finish_reason, result.stop_reason

    assert run(eos) == ("", 1, "stop", None)
    assert run(eos, min_tokens=4)[1:] == (5, "stop", None)
    assert run(eos, ignore_eos=True, max_tokens=2) == ("", 2, "length", None)
    shown = run(eos, ignore_eos=True, max_tokens=2, skip_special_tokens=False)
    assert shown[0] == "<end_of_utterance>" * 2
    assert run(letter) == ("q" * 510, 510, "length", None)  # to the context's end
    assert run(letter, stop_token_ids=[letter]) == ("", 1, "stop", letter)
    assert run(letter, stop="qqq") == ("", 3, "stop", "qqq")
    assert run(letter, stop="qqq", include_stop_str_in_output=True)[0] == "qqq"
    assert run(letter, stop="qqq", min_tokens=5) == ("qqq", 6, "stop", "qqq")
    assert run(letter, stop="qqq", max_tokens=2) == ("qq", 2, "length", None)


def test_logprobs_add_up(tiny_llm, expected):
    case = expected[0]
    result = answer(tiny_llm, case.prompt, greedy(40, logprobs=3))
    assert result.cumulative_logprob == pytest.approx(sum(case.logprobs), abs=2e-3)
    assert [entry.rank for entry in result.logprobs[0].values()] == [1, 2, 3]
    assert answer(tiny_llm, case.prompt, greedy(2)).logprobs is None


def test_the_generation_config_gives_the_defaults(tiny_llm, tiny_copy):
    assert tiny_llm.get_default_sampling_params().temperature == 0
    config = {"do_sample": True, "temperature": 0.7, "max_new_tokens": 3}
    (tiny_copy / "generation_config.json").write_text(json.dumps(config))
    with LLM(tiny_copy) as llm:
        assert llm.get_default_sampling_params().temperature == 0.7
        assert len(answer(llm, "Hi", None).token_ids) == 3


def test_a_bad_prompt_fails_alone_in_a_list_and_raises_by_itself(tiny_llm, expected, caplog):
    bad = {"prompt": "<image>", "multi_modal_data": {"image": b"junk"}}
    good, params = expected[2], expected[2].params
    with caplog.at_level(logging.WARNING):
        outputs = tiny_llm.generate(
            [bad, good.prompt, "Hi", "Hi"],
            [params, params, greedy(1, logprobs=21), greedy(1, logit_bias={999: 1})],
        )
    good.check(outputs[1])
    for index, message in ((0, "not a JPEG"), (2, "max_logprobs"), (3, "logit_bias")):
        assert outputs[index].outputs[0].finish_reason == "error"
        assert message in outputs[index].error
        assert f"Prompt {index} failed" in caplog.text
    with pytest.raises(RequestError, match="not a JPEG"):
        tiny_llm.generate(bad)
    assert tiny_llm.generate([]) == []


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_model_length": 9}, TypeError, "Did you mean 'max_model_len'"),
        ({"max_num_seqs": 0}, ValueError, "max_num_seqs"),
        ({"dtype": "int4"}, ValueError, "dtype"),
        ({"device": "cuda:99"}, ModelError, "device='cpu'"),
        ({"limit_mm_per_prompt": {"audio": 1}}, ValueError, "limit_mm_per_prompt"),
        ({"mm_processor_kwargs": {"num_crops": 4}}, ValueError, "num_crops"),
        ({"max_model_len": 513}, ModelError, "context of 512"),
        ({"max_model_len": 512, "kv_cache_memory_bytes": 9000}, ModelError, "Lower max_model_len"),
    ],
)
def test_a_bad_option_is_explained(tiny, options, error, message):
    with pytest.raises(error, match=message):
        LLM(tiny, **options)


def test_needless_options_and_a_shortened_context_are_reported(tiny, caplog):
    with caplog.at_level(logging.WARNING):
        LLM(
            tiny, dtype="float32", swap_space=4, kv_cache_memory_bytes=64 * KV_BYTES_A_TOKEN
        ).close()
    assert "swap_space is not needed" in caplog.text
    assert "max_model_len is 64" in caplog.text


def test_del_ends_the_threads(tiny):
    before = set(threading.enumerate())
    llm = LLM(tiny)
    threads = [t for t in set(threading.enumerate()) - before if t.name.startswith("foveate")]
    del llm
    gc.collect()
    for thread in threads:
        thread.join(10)
    assert threads and not any(thread.is_alive() for thread in threads)
