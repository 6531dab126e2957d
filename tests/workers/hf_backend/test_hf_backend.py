"""Models with no native file, against transformers itself."""

import shutil
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from foveate import LLM, ModelError, RequestError, SamplingParams
from foveate.workers.hf_backend.builder import stop_token_ids
from foveate.workers.hf_backend.model_runner import GenerateRunner
from tests.support.answers import check_alone, check_together, greedy
from tests.support.checkpoints.idefics3 import TEMPLATE, Case, Reference, few_cases
from tests.support.checkpoints.recipes import CARRIED
from tests.support.pictures import picture
from tests.support.remote import edit


@pytest.fixture(scope="module")
def llm(toy):
    with LLM(toy, trust_remote_code=True, dtype="float32") as llm:
        yield llm


@pytest.fixture
def batches(llm, monkeypatch):
    """The number of rows in each call of `generate`."""
    runner = llm._engine.core.executor
    sizes = []
    generate = runner._model.generate

    def counted(**inputs):
        sizes.append(len(inputs["input_ids"]))
        return generate(**inputs)

    monkeypatch.setattr(runner._model, "generate", counted)
    monkeypatch.setattr("foveate.workers.hf_backend.scheduler._QUIET_SECONDS", 0.4)
    return sizes


def test_an_architecture_that_is_only_remote_code(llm, toy_cases, batches):
    check_alone(llm, toy_cases)
    batches.clear()
    outputs = check_together(llm, toy_cases)
    assert sorted(batches) == [1, 3]  # the prompt without images has other inputs
    assert [output.num_image_tokens for output in outputs] == [4, 4, 8, 0]
    conversations = [case.messages for case in few_cases()]
    for case, output in zip(toy_cases, llm.chat(conversations, toy_cases[0].params), strict=True):
        case.check(output)


def test_a_built_in_family_on_request(tiny, tiny_cases, caplog):
    with LLM(tiny, model_impl="transformers", dtype="float32") as llm:
        check_together(llm, tiny_cases)
        low = {**tiny_cases[0].prompt, "mm_processor_kwargs": {"do_image_splitting": False}}
        assert llm.generate(low, greedy(1))[0].num_image_tokens == 4
    assert "slower path" in caplog.text


def test_an_architecture_that_only_transformers_has(tmp_path, tiny):
    tokenizer = transformers.AutoTokenizer.from_pretrained(CARRIED / "llava_next/checkpoint")
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=28)
    transformers.LlavaProcessor(
        images, tokenizer, 14, "default", TEMPLATE, num_additional_image_tokens=1
    ).save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 2, "initializer_range": 0.3}
    config = transformers.LlavaConfig(
        text_config={"model_type": "qwen2", "vocab_size": 512, "num_key_value_heads": 1, **sizes},
        vision_config={
            "model_type": "clip_vision_model",
            "image_size": 28,
            "patch_size": 14,
            **sizes,
        },
        image_token_index=500,
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    expected = list(map(Reference(tmp_path).answer, few_cases()))
    for model_impl in ("auto", "transformers"):
        with LLM(tmp_path, dtype="float32", model_impl=model_impl) as llm:
            is_whole_model = isinstance(llm._engine.core.executor, GenerateRunner)
            assert is_whole_model == (model_impl == "transformers")
            check_together(llm, expected)
    with pytest.raises(ModelError, match=r"LlavaForConditionalGeneration.*model_impl='native'"):
        LLM(tmp_path, model_impl="native")


def test_each_row_has_its_own_sampling_and_end(llm, toy_cases, batches):
    case = toy_cases[0]
    sampled = SamplingParams(seed=3, n=2, max_tokens=9, ignore_eos=True)
    alone = llm.generate(case.prompt, sampled)[0].outputs
    stopped = replace(case.params, stop_token_ids=[case.token_ids[4]])
    outputs = llm.generate([case.prompt] * 3, [greedy(2), sampled, stopped])
    assert batches == [2, 4]
    assert outputs[0].outputs[0].token_ids == case.token_ids[:2]
    assert outputs[1].outputs == alone and alone[0].token_ids != alone[1].token_ids
    last = case.token_ids.index(case.token_ids[4])
    assert outputs[2].outputs[0].token_ids == case.token_ids[: last + 1]


@pytest.mark.parametrize("outer", [[1, 106], [0], None])
def test_the_stop_tokens_without_a_generation_config(outer):
    config = transformers.Gemma3Config(eos_token_id=outer, text_config={"eos_token_id": [1]})
    expected = transformers.GenerationConfig.from_model_config(config).eos_token_id
    assert stop_token_ids(frozenset(), config, SimpleNamespace(eos_id=None)) == set(expected)


def test_a_stream_comes_as_it_is_made_and_can_be_aborted(llm, toy_cases, monkeypatch):
    engine = llm._engine
    gate = threading.Event()
    launch = engine.core.executor.launch

    def launch_when_allowed(step):
        assert not step.token_ids or gate.wait(60)  # only a batch's later steps wait
        launch(step)

    with monkeypatch.context() as patch:
        patch.setattr(engine.core.executor, "launch", launch_when_allowed)
        handle = engine.submit(toy_cases[0].prompt, greedy(100))
        assert next(handle.stream()).token_ids == toy_cases[0].token_ids[:1]
        engine.abort(handle)
        gate.set()
    assert handle.result().outputs[0].finish_reason == "abort"
    check_alone(llm, toy_cases[1:2])


def test_bad_requests_fail_alone(llm, toy_cases):
    good = toy_cases[0]
    bad = {
        "a black image": {"multi_modal_data": {"image": Image.new("RGB", (9, 9))}},
        "it is empty": {"multi_modal_data": {"image": b""}},
        "one image tag for each": {"multi_modal_data": {"image": [picture(9, 9)] * 2}},
        "Did you mean 'invert'": {"mm_processor_kwargs": {"inverted": True}},
        "cannot honour detail='low'": {"detail": "low"},
        "max_model_len=512": {"prompt": "<image>" + "a" * 600},
    }
    prompts = [good.prompt, *(good.prompt | change for change in bad.values()), good.prompt]
    first, *failed, last = llm.generate(prompts, good.params)
    good.check(first)
    good.check(last)
    for message, output in zip(bad, failed, strict=True):
        assert message in output.error


def test_markers_typed_in_chat_stay_text(llm):
    case = Case("Is <image> a tag? <end_of_utterance>", [picture(9, 9)])
    (output,) = llm.chat(case.messages, greedy(1))
    assert output.num_image_tokens == 4
    assert output.prompt_token_ids.count(llm.get_tokenizer().eos_token_id) == 1


@pytest.mark.parametrize(
    "option",
    [
        {"enable_prefix_caching": True},
        {"max_num_batched_tokens": 64},
        {"kv_cache_memory_bytes": 2**20},
        {"gpu_memory_utilization": 0.5},
        {"mm_processor_cache_gb": 1},
        {"block_size": 16},
        {"detail": "low"},
    ],
    ids=str,
)
def test_an_option_that_it_cannot_honour_is_an_error(toy, option):
    with pytest.raises(ModelError, match=f"cannot honour {next(iter(option))}"):
        LLM(toy, trust_remote_code=True, **option)


def test_overrides(toy):
    overrides = {"text_config": {"max_position_embeddings": 20}}
    with (
        LLM(toy, trust_remote_code=True, hf_overrides=overrides) as llm,
        pytest.raises(RequestError, match="max_model_len=20"),
    ):
        llm.generate("a" * 20)
    with pytest.raises(ModelError, match="Did you mean 'image_side'"):
        LLM(toy, trust_remote_code=True, hf_overrides={"image_sides": 2})


def test_checkpoints_that_cannot_run_are_explained(toy, tmp_path):
    folder = shutil.copytree(toy, tmp_path / "model")
    weights = load_file(toy / "model.safetensors")
    del weights["tower.bias"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ModelError, match=r"lacks the tensor tower\.bias"):
        LLM(folder, trust_remote_code=True)
    edit(folder / "config.json", auto_map=None)
    with pytest.raises(ModelError, match=r"ToyModel.*names no code of its own"):
        LLM(folder, trust_remote_code=True)
