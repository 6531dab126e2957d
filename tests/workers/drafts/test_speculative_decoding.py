"""Drafts change no answer, with any sampling parameter, family or backend."""

from dataclasses import replace

import pytest

from foveate import LLM, SamplingParams
from foveate.processors.media.pages import Page
from foveate.workers.config.options import EngineOptions
from tests.support.answers import check_together, check_with_drafts, greedy, predicting
from tests.support.checkpoints.recipes import CARRIED, load_cases
from tests.support.gpu import EagerCapturer, overlapping_llm, runner_of
from tests.support.pdfs import text_pdf

PROMPT = "Tell a story."
SCHEMA = {"type": "array", "items": {"type": "integer", "maximum": 999}, "minItems": 12}


def counter(llm, name):
    return llm._engine.stats().values[f"spec_decode_num_{name}"]


def with_mistakes(token_ids):
    return [70 if index % 13 == 12 else token for index, token in enumerate(token_ids)]


def summary(answer):
    return answer.token_ids, answer.text, answer.finish_reason, answer.stop_reason


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": 3},
        {"temperature": 1.0, "seed": 5, "top_p": 0.9, "top_k": 50},
        {"temperature": 0.8, "seed": 1, "n": 3},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": -0.2},
        {"allowed_token_ids": list(range(60, 90)), "logit_bias": {61: 1.0}},
        {"logit_bias": {80: 100}, "stop_token_ids": [80], "min_tokens": 21},
        {"structured_outputs": {"json": SCHEMA}, "ignore_eos": False},
        {"structured_outputs": {"regex": "([a-f][0-9] ){9}"}, "ignore_eos": False, "min_tokens": 9},
        {
            "allowed_token_ids": [71],
            "repetition_detection": {"max_pattern_size": 2, "min_count": 9},
        },
        "stop",
        "bad_words",
    ],
    ids=str,
)
def test_drafts_give_the_answer_of_single_steps(tiny_llm, fields):
    if isinstance(fields, str):
        words = "aa bb cc dd ee ff gg hh ii jj"
        letters = tiny_llm.get_tokenizer().encode(words, add_special_tokens=False)
        base = greedy(60, temperature=1.0, seed=2, allowed_token_ids=letters)
        base = base if fields == "stop" else greedy(60)
        text = tiny_llm.generate(PROMPT, base)[0].outputs[0].text
        params = replace(base, **{fields: [text[len(text) // 2 :][:4]]})
    else:
        params = greedy(60, **fields)
    expected = tiny_llm.generate(PROMPT, params)[0].outputs
    for prediction in (expected[0].token_ids, with_mistakes(expected[0].token_ids) + [71] * 20):
        before = counter(tiny_llm, "accepted_tokens")
        with predicting(tiny_llm, prediction):
            handle = tiny_llm._engine.submit(PROMPT, replace(params, prediction="the tokens"))
            streamed = "".join(delta.text for delta in handle.stream() if delta.index == 0)
        answers = handle.result().outputs
        assert counter(tiny_llm, "accepted_tokens") > before
        assert list(map(summary, answers)) == list(map(summary, expected))
        assert streamed == expected[0].text
        for step, other in zip(answers[0].logprobs or (), expected[0].logprobs or (), strict=True):
            assert list(step) == list(other)
            assert [entry.logprob for entry in step.values()] == pytest.approx(
                [entry.logprob for entry in other.values()], abs=1e-4
            )


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("name", ["deepseek_vl2_small", "phi35_vision", "qwen3_vl"])
def test_latent_attention_long_rope_and_three_position_axes(checkpoint_of, built, name, graphs):
    if name == "qwen3_vl":
        folder = built(name).folder
        cases = built(name).expected
    else:
        folder = checkpoint_of(name)
        cases = load_cases(CARRIED / name)
    with overlapping_llm(folder, dtype="float32", block_size=4) as llm:
        llm._engine.core.async_scheduling = graphs
        if graphs:
            runner_of(llm)._kernels.capturable = True
            runner_of(llm).capture_graphs(8, llm._engine.max_model_len, EagerCapturer())
        check_with_drafts(llm, cases[:2])


def test_ngrams_are_drafted_only_when_configured(tiny, tiny_llm, tiny_cases):
    looping = greedy(40, allowed_token_ids=[70])
    before = counter(tiny_llm, "draft_tokens")
    tiny_llm.generate(PROMPT, looping)
    assert counter(tiny_llm, "draft_tokens") == before
    config = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}
    with LLM(tiny, dtype="float32", speculative_config=config) as llm:
        check_together(llm, tiny_cases)
        assert llm.generate(PROMPT, looping)[0].outputs[0].token_ids == [70] * 40
        assert 20 < counter(llm, "accepted_tokens") <= 3 * counter(llm, "drafts")


def test_a_text_layer_is_drafted_from_with_no_setting(tiny_llm):
    text = "the quick brown fox jumps over the lazy dog, and then it runs far away"
    params = greedy(200, structured_outputs={"choice": [text]}, ignore_eos=False)
    page = {"type": "image", "image": Page(text_pdf(text, size=(400, 100)), 1)}
    before = counter(tiny_llm, "accepted_tokens")
    answer = tiny_llm.chat([{"role": "user", "content": [page]}], params)[0].outputs[0]
    assert answer.text == text
    assert counter(tiny_llm, "accepted_tokens") - before > len(answer.token_ids) / 3


@pytest.mark.parametrize(
    "options",
    [{"speculative_config": {"num_speculative_tokens": 0}}, {"model_impl": "transformers"}],
    ids=str,
)
def test_without_drafts_a_prediction_is_still_accepted_and_counted(tiny, tiny_cases, options):
    case = tiny_cases[0]
    with LLM(tiny, dtype="float32", **options) as llm, predicting(llm, [*case.token_ids, 70, 71]):
        (output,) = llm.generate(case.prompt, replace(case.params, prediction="the tokens"))
        assert counter(llm, "draft_tokens") == 0
    case.check(output)
    answer = output.outputs[0]
    assert answer.accepted_prediction_tokens == len(case.token_ids)
    assert answer.rejected_prediction_tokens == 2


@pytest.mark.parametrize("text", ["", "\ud800 a", "<image><end_of_utterance>" * 9])
def test_odd_predictions_are_harmless(tiny_llm, tiny_cases, text):
    case = tiny_cases[0]
    case.check(tiny_llm.generate(case.prompt, replace(case.params, prediction=text))[0])


@pytest.mark.parametrize(
    "prediction", [5, ["a"], {"type": "content", "content": [1]}, "a" * 2**19], ids=type
)
def test_a_bad_prediction_is_refused(prediction):
    with pytest.raises(ValueError, match=r"^prediction (must be|has 524,288 characters)"):
        SamplingParams(prediction=prediction)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("ngram", "must be a dict"),
        ({"method": "eagle"}, "no draft models"),
        ({"model": "org/small", "num_speculative_tokens": 3}, "no draft models"),
        ({"num_speculative_token": 3}, "Did you mean 'num_speculative_tokens'"),
        ({"num_speculative_tokens": -1}, "from 0 to"),
        ({"prompt_lookup_max": 3}, "add method='ngram'"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 3}, "from 4 to"),
    ],
)
def test_a_bad_config_is_refused(config, message):
    with pytest.raises(ValueError, match=message):
        EngineOptions(speculative_config=config)
