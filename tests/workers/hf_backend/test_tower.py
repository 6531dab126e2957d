"""transformers' processor and tower in front of our decoder, against transformers' whole model."""

import functools
import json
import logging
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from foveate import LLM, LoRARequest, ModelError, RequestError
from foveate.models.hf_backend.tower import TransformersTower
from foveate.processors.prompts import Chat
from foveate.workers.config.options import EngineOptions
from foveate.workers.hf_backend.model_runner import GenerateRunner
from foveate.workers.memory.hardware import Hardware
from foveate.workers.plan_report import PlanReport
from tests.support import architectures
from tests.support.answers import check_alone, check_together, check_with_drafts, greedy
from tests.support.checkpoints import quantized
from tests.support.checkpoints.idefics3 import Case, Reference
from tests.support.checkpoints.lora import CONFIGS as LORA_CONFIGS
from tests.support.checkpoints.lora import save_adapter
from tests.support.parity import answers_of
from tests.support.pdfs import text_pdf
from tests.support.pictures import photograph, picture

QUICK = ["llava_onevision", "mistral3", "paddleocr_vl"]
SLOW = [
    *("deepseek_ocr2", "deepseek_vl", "glm4v", "glm_ocr", "idefics2", "janus", "lighton_ocr"),
    *("llava", "llava_onevision1_5", "ovis2", "ovis2_5", "pixtral", "qianfan_ocr", "vipllava"),
    "cosmos3_omni",
]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def tiny_of(tmp_path_factory):
    """By name: the checkpoint's folder, and transformers' model."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, architectures.build(name, folder)

    return make


@pytest.fixture(scope="module")
def onevision(tiny_of):
    folder, reference = tiny_of("llava_onevision")
    with LLM(folder, dtype="float32") as llm:
        yield llm, reference


def model_of(llm):
    model = llm._engine.core.executor._model
    assert isinstance(model, TransformersTower)
    return model


def encoded_items(llm):
    return llm._engine.stats().values["encoder_tiles"]


def plan_of(folder, image=None, **options):
    parsed = EngineOptions.parse({"model": str(folder), "device": "cpu", **options})
    return PlanReport(parsed, Hardware.assuming_idle(parsed), image)


@pytest.mark.parametrize("name", [*QUICK, *map(slow, SLOW)])
def test_the_answers_are_those_of_transformers(tiny_of, name, caplog):
    """In chunks that cut images, together on cold caches, alone on warm ones, and as chat."""
    folder, reference = tiny_of(name)
    cases = architectures.questions()
    expected = answers_of(reference, cases)
    assert len({tuple(answer.logprobs) for answer in expected}) == len(cases)
    with (
        caplog.at_level(logging.INFO, "foveate"),
        LLM(folder, dtype="float32", max_num_batched_tokens=13, block_size=4) as llm,
    ):
        ours = [record for record in caplog.records if record.name.startswith("foveate")]
        assert all(record.levelno == logging.INFO for record in ours)
        assert sum("vision tower, and Foveate's decoder" in record.message for record in ours) == 1
        check_together(llm, expected)
        assert encoded_items(llm) == 2  # the third prompt has the images of the first two
        warm = check_alone(llm, expected)
        assert all(out.num_cached_tokens >= len(out.prompt_token_ids) - 4 for out in warm)
        chats = llm.chat([case.messages for case in cases], expected[0].params)
        for answer, output in zip(expected, chats, strict=True):
            answer.check(output)
        assert encoded_items(llm) == 2


def test_a_further_image_keeps_the_prefix_of_the_first(onevision):
    llm, reference = onevision
    first, second, other = (picture(70, 50, seed) for seed in (10, 11, 12))
    cases = [Case("Why?", [first]), Case("Why?", [first, second]), Case("Why?", [other, second])]
    before = encoded_items(llm)
    one, two, changed = check_alone(llm, answers_of(reference, cases))
    assert two.num_cached_tokens > one.num_image_tokens - 16 > 0
    assert changed.num_cached_tokens == 0
    assert encoded_items(llm) - before == 3
    salted = reference.prompt(cases[0]) | {"cache_salt": "another user"}
    assert llm.generate(salted, greedy(1))[0].num_cached_tokens == 0


def test_drafts_and_adjacent_images(onevision):
    llm, reference = onevision
    reference = replace(reference)
    images = [picture(60, 60, 20), picture(120, 50, 21), picture(60, 60, 20)]
    prompt = {"prompt": "<image><image><image>?", "multi_modal_data": {"image": images}}
    reference.prompt = lambda case: prompt
    check_with_drafts(llm, answers_of(reference, [Case("", images)]))


def test_processor_options_are_part_of_an_images_key(tiny_of):
    folder, reference = tiny_of("mistral3")
    image = picture(150, 100)
    settings = [{}, {"size": {"longest_edge": 60}}, {"image_mean": [0.1, 0.2, 0.3]}]
    expected = answers_of(reference, [Case("What?", [image], own) for own in settings])
    with LLM(folder, dtype="float32") as llm:
        whole, small, _ = check_alone(llm, expected)
    assert small.num_image_tokens < whole.num_image_tokens


def test_images_that_the_processor_fits_to_each_other_are_one_item(tiny_of, monkeypatch):
    folder, reference = tiny_of("mistral3")
    images_class = type(reference.processor.image_processor)
    preprocess = images_class.preprocess

    def with_a_shared_budget(self, images, **options):
        smaller = {"size": {"longest_edge": 56}} if len(images) > 2 else {}
        return preprocess(self, images, **options | smaller)

    expected_case = Case("What?", [picture(90, 60, seed) for seed in range(3)])
    monkeypatch.setattr(images_class, "preprocess", with_a_shared_budget)
    with LLM(folder, dtype="float32") as llm:
        check_alone(llm, answers_of(reference, [expected_case]))
        assert encoded_items(llm) == 1


def test_bad_requests_fail_alone(onevision):
    llm, reference = onevision
    (good,) = answers_of(reference, architectures.questions()[:1])
    image_id = reference.processor.image_token_id
    bad = {
        "it is empty": good.prompt | {"multi_modal_data": {"image": b""}},
        "one image tag for each": good.prompt | {"prompt": "<image> <image>"},
        "Did you mean 'do_pad'": good.prompt | {"mm_processor_kwargs": {"do_pads": True}},
        "cannot honour detail='low'": good.prompt | {"detail": "low"},
        "1 image tokens for 0 images": {"prompt_token_ids": [5, image_id]},
        "ids run to 511": {"prompt_token_ids": [512]},
    }
    *failed, last = llm.generate([*bad.values(), good.prompt], good.params)
    good.check(last)
    for message, output in zip(bad, failed, strict=True):
        assert message in output.error


def test_text_with_a_token_that_has_no_embedding_is_refused(onevision, monkeypatch):
    """It must not reach the model: on a GPU, an index out of range ends the CUDA context."""
    llm, reference = onevision
    token_id = reference.processor.tokenizer.eos_token_id
    processor = llm._engine.processor
    monkeypatch.setattr(processor, "settings", replace(processor.settings, vocab_size=token_id))
    with pytest.raises(RequestError, match=f"token id {token_id}; ids run to {token_id - 1}"):
        llm.generate("a</s>", greedy(1))


@pytest.mark.slow
def test_a_prompt_that_the_model_gives_no_positions_is_refused(tiny_of):
    folder, reference = tiny_of("glm_ocr")
    adjacent = {"prompt": 2 * reference.tag, "multi_modal_data": {"image": [picture(90, 60)] * 2}}
    with LLM(folder, dtype="float32") as llm, pytest.raises(RequestError, match="markers around"):
        llm.generate(adjacent, greedy(1))


@pytest.mark.slow
def test_the_token_count_includes_the_markers_that_the_tower_embeds(tiny_of):
    folder, reference = tiny_of("ovis2")
    case = Case("What?", [picture(90, 60)])
    config = reference.model.config
    embedded = torch.tensor([config.image_token_id, *config.visual_indicator_token_ids])
    expected = torch.isin(reference.inputs(case)["input_ids"], embedded).sum()
    with LLM(folder, dtype="float32") as llm:
        assert llm.chat(case.messages, greedy(1))[0].num_image_tokens == expected
        assert llm._engine.processor.measure(Chat(messages=case.messages)).image_tokens == expected


def test_an_image_that_memory_cannot_encode_is_refused(onevision, monkeypatch):
    llm, reference = onevision
    processor = llm._engine.processor
    monkeypatch.setattr(processor, "settings", replace(processor.settings, max_item_rows=20))
    with pytest.raises(RequestError, match="encodes at most 20 at once"):
        llm.generate(reference.prompt(Case("What?", [picture(90, 60)])))


@pytest.mark.slow
def test_a_request_may_ask_for_a_larger_image_than_planned(tiny_of):
    folder, reference = tiny_of("mistral3")
    small, large = ({"size": {"longest_edge": edge}} for edge in (500, 700))
    expected = answers_of(reference, [Case("What?", [picture(700, 700)], large)])
    assert plan_of(folder, mm_processor_kwargs=small).estimator.max_item_rows == 18 * 18
    with LLM(folder, dtype="float32", mm_processor_kwargs=small) as llm:
        assert check_alone(llm, expected)[0].num_image_tokens == 25 * 25


def test_pages_and_token_counts(onevision):
    llm, _ = onevision
    messages = Case("Read.", [text_pdf("one", "two")]).messages
    before = encoded_items(llm)
    (output,) = llm.chat(messages, greedy(1))
    assert encoded_items(llm) - before == 2
    size = llm._engine.processor.measure(Chat(messages=messages))
    assert (size.token_ids, size.image_tokens) == (output.prompt_token_ids, output.num_image_tokens)


def test_the_plan_counts_what_is_loaded(tiny_of, onevision):
    llm, reference = onevision
    folder, _ = tiny_of("llava_onevision")
    report = plan_of(folder, image=(90, 60))
    token_ids = reference.inputs(Case("", [picture(90, 60)]))["input_ids"]
    assert report.image.tokens == (token_ids == reference.processor.image_token_id).sum()
    assert report.estimator.is_paged
    assert report.estimator.max_item_rows < 100  # three tiles of 16 tokens, and their row ends
    # The checkpoint is in 16 bits. A second copy of the decoder would double this.
    assert report.plan.weight_bytes < 1.2 * (folder / "model.safetensors").stat().st_size
    held = sum(weight.numel() for weight in model_of(llm)._tower.parameters())
    assert held < 0.1 * reference.model.num_parameters()
    assert "longer than" in plan_of(folder, max_model_len=10**6).problem


@pytest.mark.parametrize("recipe", ["w4a16", slow("awq"), slow("gptq-act-order"), slow("ct-fp8")])
def test_a_quantized_checkpoint(tiny_of, tmp_path, recipe):
    source, reference = tiny_of("mistral3")
    unquantized = ("vision_tower", "multi_modal_projector", "lm_head")
    recipe = replace(quantized.RECIPES[recipe], unquantized=unquantized[2 * (recipe == "w4a16") :])
    packed, unpacked = quantized.save_quantized(source, tmp_path, recipe)
    model = type(reference.model).from_pretrained(unpacked, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    with LLM(packed, dtype="float32") as llm:
        check_together(llm, answers_of(replace(reference, model=model), architectures.questions()))
        model_of(llm)
    assert plan_of(packed).plan.weight_bytes < 0.9 * plan_of(source).plan.weight_bytes


@pytest.mark.slow
def test_int8_at_load_time(tiny_of):
    folder, reference = tiny_of("llava_onevision")
    model = type(reference.model).from_pretrained(folder, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    for layer in [*model.get_decoder().modules(), model.lm_head]:
        if isinstance(layer, torch.nn.Linear):
            scales = layer.weight.data.abs().amax(1, keepdim=True) / 127
            layer.weight.data = (layer.weight.data / scales).round() * scales
    with LLM(folder, dtype="float32", quantization="int8") as llm:
        model_of(llm)
        check_together(llm, answers_of(replace(reference, model=model), architectures.questions()))


def scaled_logits(monkeypatch):
    model_class = transformers.LlavaOnevisionForConditionalGeneration
    forward = model_class.forward

    @functools.wraps(forward)
    def scaled(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.logits = output.logits * 1.01
        return output

    monkeypatch.setattr(model_class, "forward", scaled)


def changed_call(change):
    """Changes what LLaVA-OneVision passes to its text model for a prompt."""

    def patch(monkeypatch):
        forward = transformers.Qwen2Model.forward

        def changed(self, inputs_embeds, **kwargs):
            kwargs["inputs_embeds"] = inputs_embeds
            is_prompt = inputs_embeds.shape[1] > 1
            return forward(self, **kwargs | (change(inputs_embeds) if is_prompt else {}))

        monkeypatch.setattr(transformers.Qwen2Model, "forward", changed)

    return patch


DIFFERENCES = [
    pytest.param(
        changed_call(lambda x: {"attention_mask": torch.zeros(1, 1, x.shape[1], x.shape[1])}),
        id="two-way attention",
    ),
    slow(scaled_logits, id="scaled logits"),
    slow(changed_call(lambda x: {"position_ids": torch.arange(x.shape[1])[None] // 2}), id="rope"),
    slow(changed_call(lambda x: {"inputs_embeds": x + x[:, :1]}), id="embeddings"),
]


@pytest.mark.parametrize("patch", DIFFERENCES)
def test_a_model_that_differs_falls_back_with_a_warning(tiny_of, monkeypatch, caplog, patch):
    folder, reference = tiny_of("llava_onevision")
    patch(monkeypatch)
    with LLM(folder, dtype="float32") as llm:
        assert isinstance(llm._engine.core.executor, GenerateRunner)
        check_alone(llm, answers_of(reference, architectures.questions()[:1]))
    (warning,) = (line for line in caplog.messages if "differs from transformers' own" in line)
    assert warning.endswith("The transformers backend is used instead.")
    with pytest.raises(ModelError, match=r"differs .* Try model_impl='transformers'"):
        LLM(folder, model_impl="transformers_tower")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llava", {"tie_word_embeddings": True}),
        ("llava", {"vision_feature_layer": [1, -1], "vision_config": {"num_hidden_layers": 4}}),
        ("mistral3", {"text_config": {"sliding_window": 9}}),
        (
            "llava_onevision",
            {
                "text_config": {
                    "use_sliding_window": True,
                    "sliding_window": 9,
                    "layer_types": ["full_attention", "sliding_attention"],
                }
            },
        ),
    ],
    ids=["tied", "two tower layers", "a window", "windows on some layers"],
)
def test_variants(tmp_path, name, changes):
    tiny = architectures.built(name, tmp_path, **changes)
    with LLM(tmp_path, dtype="float32", max_num_batched_tokens=13) as llm:
        model_of(llm)
        check_together(llm, tiny.expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"])
def test_a_built_in_family_on_request(tmp_path, name):
    tiny = architectures.built(name, tmp_path)
    options = {"model_impl": "transformers_tower", "max_num_batched_tokens": 13}
    with LLM(tmp_path, dtype="float32", **options) as llm:
        model_of(llm)
        check_together(llm, tiny.expected)


@pytest.mark.slow
def test_the_real_smolvlm(smolvlm):
    case = Case("What is this?", [photograph("chelsea.png")], {"do_image_splitting": False})
    with LLM(smolvlm, dtype="float32", model_impl="transformers_tower") as llm:
        model_of(llm)
        check_alone(llm, [Reference(smolvlm).answer(case)])


@pytest.mark.slow
def test_a_lora_adapter_of_the_decoder(tmp_path):
    reference = architectures.build("llava_onevision", tmp_path / "model")
    cases = architectures.questions()[:1]
    (plain,) = answers_of(reference, cases)
    reference.model = save_adapter(reference.model, tmp_path / "lora", **LORA_CONFIGS["decoder"])
    (tuned,) = answers_of(reference, cases)
    assert tuned.token_ids != plain.token_ids
    with LLM(tmp_path / "model", dtype="float32", enable_lora=True) as llm:
        request = LoRARequest("lora", 1, tmp_path / "lora")
        tuned.check(llm.generate(tuned.prompt, tuned.params, lora_request=request)[0])
        check_alone(llm, [plain])


@pytest.mark.slow
def test_layers_of_different_sizes_run_on_the_whole_model(tmp_path):
    tiny = architectures.built("gemma4", tmp_path)
    with LLM(tmp_path, dtype="float32") as llm:
        check_together(llm, tiny.expected)


@pytest.mark.slow
def test_ministral_3_needs_a_context_without_its_attention_scaling(tmp_path, caplog):
    tiny = architectures.built("ministral3", tmp_path)
    assert not plan_of(tmp_path).estimator.is_paged
    assert "max_model_len=16384 or less" in caplog.text
    with LLM(tmp_path, dtype="float32", max_model_len=16384) as llm:
        model_of(llm)
        check_together(llm, tiny.expected)


@pytest.mark.slow
def test_missing_further_and_pickled_tensors(tiny_of, tmp_path):
    source, reference = tiny_of("mistral3")
    folder = shutil.copytree(source, tmp_path / "model")
    path = folder / "model.safetensors"
    tensors = load_file(source / path.name)
    for part in ("patch_conv", "linear_1", "layers.1.mlp.up_proj"):
        save_file({name: t for name, t in tensors.items() if part not in name}, path)
        with pytest.raises(ModelError, match=f"lacks the tensor .*{part}"):
            LLM(folder)
    expected = answers_of(reference, architectures.questions()[:1])
    save_file(tensors | {"draft_layer.weight": torch.ones(3)}, path)
    with LLM(folder, dtype="float32") as llm:
        model_of(llm)
        check_alone(llm, expected)
    path.unlink()
    torch.save(tensors, folder / "pytorch_model.bin")
    with LLM(folder, dtype="float32") as llm:
        check_alone(llm, expected)


@pytest.mark.slow
def test_the_published_tensor_names_and_overrides(tiny_of, tmp_path):
    """transformers 4 had one more scope in a CLIP or SigLIP tower."""
    source, reference = tiny_of("llava_onevision")
    folder = shutil.copytree(source, tmp_path / "model")
    tensors = {
        name.replace("vision_model.", "").replace("vision_tower.", "vision_tower.vision_model."): t
        for name, t in load_file(source / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    eps = config["text_config"]["rms_norm_eps"]
    config["text_config"]["rms_norm_eps"] = 0.5
    (folder / "config.json").write_text(json.dumps(config))
    with LLM(folder, dtype="float32", hf_overrides={"text_config": {"rms_norm_eps": eps}}) as llm:
        matrices = [m for m in model_of(llm)._tower.modules() if type(m) is torch.nn.Linear]
        assert not matrices  # all are on our kernels
        check_together(llm, answers_of(reference, architectures.questions()))
