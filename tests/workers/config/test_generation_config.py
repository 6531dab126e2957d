"""Every key of a generation config is applied as transformers applies it, or named in a warning."""

import json
import string
from dataclasses import replace

import pytest
import torch
import transformers

from foveate import LLM, ModelError, SamplingParams
from foveate.models.loading.checkpoint import Checkpoint
from foveate.workers.config.generation_config import (
    KNOWN_KEYS,
    default_sampling_params,
    read_generation_config,
)
from foveate.workers.config.sampling_params import with_overrides
from tests.support.answers import predicting
from tests.support.checkpoints.idefics3 import few_cases
from tests.support.checkpoints.tiny_checkpoints import byte_tokenizer, save_random_model
from tests.support.gpu import overlapping_llm
from tests.support.pictures import picture
from tests.support.remote import edit

TOKENS = 14
BACKENDS = {
    "native": lambda folder: overlapping_llm(folder, dtype="float32"),
    "transformers": lambda folder: LLM(folder, dtype="float32", model_impl="transformers"),
}
CASES = [few_cases()[index] for index in (0, 1, 3)]
# Each takes the plain answer to the first case, and changes at least that one.
SETTINGS = {
    "no_repeat_ngram_size": lambda _: {"no_repeat_ngram_size": 1},
    "bigrams": lambda plain: {"no_repeat_ngram_size": 2, "sequence_bias": [[[plain[0]], 4.0]]},
    "encoder_no_repeat_ngram_size": lambda _: {
        "encoder_no_repeat_ngram_size": 2,
        "encoder_repetition_penalty": 9.0,
    },
    "encoder_repetition_penalty": lambda _: {
        "encoder_repetition_penalty": 3.0,
        "repetition_penalty": 1.4,
    },
    "suppress_tokens": lambda plain: {"suppress_tokens": plain[2:5]},
    "begin_suppress_tokens": lambda plain: {"begin_suppress_tokens": plain[:3]},
    "bad_words_ids": lambda plain: {"bad_words_ids": [plain[3:6], plain[8:9]]},
    "a_bad_stop_token": lambda plain: {"bad_words_ids": [plain[3:4]], "eos_token_id": plain[3]},
    "sequence_bias": lambda plain: {"sequence_bias": [[[plain[2], 7], 50.0], [[9], 1.5]]},
    "min_new_tokens": lambda plain: {"min_new_tokens": 6, "eos_token_id": plain[2]},
    "forced_eos_token_id": lambda _: {"forced_eos_token_id": 5, "min_new_tokens": TOKENS},
    "exponential_decay_length_penalty": lambda _: {"exponential_decay_length_penalty": [2, 1.5]},
}


@pytest.fixture(scope="module")
def plain(tiny_reference):
    return tiny_reference.answer(CASES[0], TOKENS).token_ids


def generated(reference, folder, case):
    """What transformers generates with the folder's own generation config."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    inputs = reference.inputs(case)
    tokenizer = reference.processor.tokenizer
    output = model.generate(**inputs, tokenizer=tokenizer)
    return output[0, inputs["input_ids"].shape[1] :].tolist()


def answers(llm, reference, params=None):
    outputs = llm.generate([*map(reference.prompt, CASES)], params, use_tqdm=False)
    return [output.outputs[0].token_ids for output in outputs]


def preempt_once(core):
    """Has all running sequences recomputed, once one has two tokens. Lists those sequences."""
    step = core.step
    preempted = []

    def step_and_preempt():
        step()
        running = list(core.scheduler.running)
        if not preempted and any(len(s.token_ids) - s.prompt_length >= 2 for s in running):
            preempted.extend(running)
            core._collect()
            core.scheduler.reset()

    core.step = step_and_preempt
    return preempted


def test_every_key_of_transformers_is_classified():
    assert vars(transformers.GenerationConfig()).keys() - KNOWN_KEYS == set()


@pytest.mark.parametrize("name", SETTINGS)
def test_a_key_gives_the_tokens_of_transformers(name, plain, tiny_copy, tiny_reference, caplog):
    edit(tiny_copy / "generation_config.json", max_new_tokens=TOKENS, **SETTINGS[name](plain))
    expected = [generated(tiny_reference, tiny_copy, case) for case in CASES]
    assert expected[0] != plain
    for backend, start in BACKENDS.items():
        with start(tiny_copy) as llm:
            preempted = preempt_once(llm._engine.core)
            assert answers(llm, tiny_reference) == expected, backend
            assert preempted
            with predicting(llm, expected[0]):
                params = replace(llm.get_default_sampling_params(), prediction="the tokens")
                assert answers(llm, tiny_reference, params) == expected, backend
    assert "generation_config.json" not in caplog.text


@pytest.mark.parametrize("backend", BACKENDS)
def test_rules_apply_to_any_parameters_but_structured_output(backend, tiny_copy, tiny_reference):
    edit(tiny_copy / "generation_config.json", no_repeat_ngram_size=1, max_new_tokens=TOKENS)
    expected = [generated(tiny_reference, tiny_copy, case) for case in CASES]
    with BACKENDS[backend](tiny_copy) as llm:
        params = SamplingParams(temperature=0, max_tokens=TOKENS)
        assert answers(llm, tiny_reference, params) == expected
        choice = SamplingParams(structured_outputs={"choice": ["aaaa"]})
        assert llm.generate("a", choice)[0].outputs[0].text == "aaaa"


def test_an_encoder_decoder_model_has_rules_on_its_own_tokens(tmp_path):
    tokenizer = byte_tokenizer(
        transformers.BartTokenizer,
        ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<image>"],
        extra_special_tokens={"image_token": "<image>"},
    )
    images = transformers.CLIPImageProcessorPil(size={"height": 32, "width": 32}, crop_size=32)
    images.image_seq_length = 2
    processor = transformers.Florence2Processor(images, tokenizer)
    processor.save_pretrained(tmp_path)
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos")}
    ids |= {"pad_token_id": tokenizer.pad_token_id, "decoder_start_token_id": ids["eos_token_id"]}
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 40}
    sizes = {f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in sizes.items()}
    stages = {"depths": 1, "embed_dim": 16, "num_heads": 2, "num_groups": 2}
    config = transformers.Florence2Config(
        text_config={"model_type": "bart", "vocab_size": 320, "d_model": 32, **sizes, **ids},
        vision_config={"projection_dim": 32, **{key: [n] * 4 for key, n in stages.items()}},
        image_token_id=tokenizer.image_token_id,
    )
    save_random_model(tmp_path, transformers.Florence2ForConditionalGeneration, config)
    rules = {"forced_bos_token_id": 7, "begin_suppress_tokens": list(range(8, 300))}
    rules |= {"no_repeat_ngram_size": 1, "forced_eos_token_id": ids["eos_token_id"]}
    edit(tmp_path / "generation_config.json", max_new_tokens=TOKENS, **rules)
    text = string.printable
    image = picture(32, 32)
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    expected = model.generate(**processor(images=image, text=text, return_tensors="pt"))
    with LLM(tmp_path, dtype="float32") as llm:
        (output,) = llm.generate({"prompt": text, "multi_modal_data": {"image": image}})
    assert output.outputs[0].token_ids == expected[0, 1:].tolist()


@pytest.mark.parametrize("min_output", [2, 3])
def test_min_length_counts_the_prompt(min_output, tiny_copy, tiny_reference, plain):
    min_length = tiny_reference.inputs(CASES[0])["input_ids"].shape[1] + min_output
    keys = {"min_length": min_length, "eos_token_id": plain[2], "max_new_tokens": TOKENS}
    edit(tiny_copy / "generation_config.json", **keys)
    expected = generated(tiny_reference, tiny_copy, CASES[0])
    assert (expected == plain[:3]) == (min_output == 2)
    with LLM(tiny_copy, dtype="float32") as llm:
        assert answers(llm, tiny_reference)[0] == expected


def test_stop_strings(tiny_copy, tiny_reference, plain):
    texts = map(tiny_reference.processor.decode, plain[1:])
    stop = next(text for text in texts if text.isascii() and text.isalnum())
    edit(tiny_copy / "generation_config.json", stop_strings=[stop], max_new_tokens=TOKENS)
    expected = [generated(tiny_reference, tiny_copy, case) for case in CASES]
    assert len(expected[0]) < TOKENS
    with LLM(tiny_copy, dtype="float32") as llm:
        assert answers(llm, tiny_reference) == expected


@pytest.mark.parametrize("has_own_file", [False, True])
def test_keys_left_in_config_json(has_own_file, tiny_copy, tiny_reference, plain):
    decoder = json.loads((tiny_copy / "config.json").read_text())["text_config"]
    decoder |= {"suppress_tokens": plain[:1], "begin_suppress_tokens": [1], "max_new_tokens": 9}
    edit(tiny_copy / "config.json", text_config=decoder, no_repeat_ngram_size=1, max_new_tokens=6)
    edit(tiny_copy / "generation_config.json", max_new_tokens=TOKENS)
    if not has_own_file:
        (tiny_copy / "generation_config.json").unlink()
    expected = [generated(tiny_reference, tiny_copy, case) for case in CASES]
    assert (expected[0] == plain) == has_own_file
    for start in BACKENDS.values():
        with start(tiny_copy) as llm:
            assert answers(llm, tiny_reference) == expected


@pytest.mark.parametrize("backend", BACKENDS)
def test_keys_that_are_not_applied_are_named(backend, tiny_copy, tiny_reference, plain, caplog):
    named = {"num_beams": 3, "max_time": 1e-9, "typical_p": 0.2, "guidance_scale": 3.0}
    named |= {"watermarking_config": {"bias": 9.0}, "max_length": 5, "a_new_key": 1}
    silent = {"prompt_lookup_num_tokens": 3, "length_penalty": 2.0, "eta_cutoff": 0, "top_h": None}
    edit(tiny_copy / "generation_config.json", **named, **silent)
    with BACKENDS[backend](tiny_copy) as llm:
        params = SamplingParams(temperature=0, max_tokens=TOKENS)
        assert answers(llm, tiny_reference, params)[0] == plain
    warnings = " ".join(r.message for r in caplog.records if r.name.startswith("foveate"))
    assert [key for key in named | silent if key in warnings] == list(named)


@pytest.mark.parametrize("keys", [{}, {"top_k": None}, {"top_k": 0}, {"temperature": 1e-6}])
def test_the_defaults_when_sampling(keys, tiny_copy):
    (tiny_copy / "generation_config.json").write_text(json.dumps({"do_sample": True, **keys}))
    model = transformers.AutoModelForImageTextToText.from_pretrained(tiny_copy)
    expected, _ = model._prepare_generation_config(None)
    params = default_sampling_params(read_generation_config(Checkpoint(tiny_copy)))
    assert (params.top_k, params.temperature) == (expected.top_k, expected.temperature)


def test_a_request_may_be_shorter_than_the_checkpoints_minimum():
    assert with_overrides(SamplingParams(min_tokens=9), {"max_tokens": 4}).min_tokens == 4


@pytest.mark.parametrize(
    "keys",
    [
        {"bad_words_ids": [3]},
        {"sequence_bias": [[3, 1.0]]},
        {"suppress_tokens": "a"},
        {"no_repeat_ngram_size": "2"},
        {"exponential_decay_length_penalty": [2]},
        {"encoder_repetition_penalty": 0},
        {"top_p": 7},
    ],
    ids=str,
)
def test_a_bad_value_is_named_with_its_file(keys, tiny_copy):
    edit(tiny_copy / "generation_config.json", **keys)
    with pytest.raises(ModelError, match=r"generation_config\.json") as caught:
        LLM(tiny_copy)
    assert next(iter(keys)) in str(caught.value)
