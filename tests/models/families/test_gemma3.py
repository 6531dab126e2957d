"""Gemma 3's settings, checkpoint layouts, pan-and-scan and real sizes, against transformers."""

import json
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from foveate import LLM
from foveate.models.errors import ModelError, UnsupportedVariantError
from foveate.models.families.loader import read_model_config
from foveate.models.layers import decoder
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.parallel import TPGroup
from foveate.processors.errors import RequestError
from foveate.processors.families.base import load_family_processor
from foveate.processors.families.gemma3 import Gemma3Processor
from foveate.workers.config.options import GIB, EngineOptions
from foveate.workers.memory.estimate import NativeMemoryEstimator
from foveate.workers.memory.hardware import Hardware
from foveate.workers.memory.plan import plan_memory
from tests.support.answers import check_alone, check_together, check_with_drafts, greedy
from tests.support.checkpoints import gemma3
from tests.support.checkpoints.built import questions
from tests.support.checkpoints.idefics3 import Case
from tests.support.gpu import runner_of
from tests.support.parity import answers_of, check_tiles, meta_tensors, unread_tensors
from tests.support.pictures import picture

# The published text configs, which leave out every default, and the billions of parameters.
PUBLISHED = {
    "4b": (4.3, {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}),
    "27b": (
        27.4,
        {
            "hidden_size": 5376,
            "intermediate_size": 21504,
            "num_hidden_layers": 62,
            "num_attention_heads": 32,
            "num_key_value_heads": 16,
            "head_dim": 128,
            "query_pre_attn_scalar": 168,
        },
    ),
}
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def family(built):
    return built("gemma3")


@pytest.fixture
def copy(family, tmp_path):
    return shutil.copytree(family.folder, tmp_path / "model")


def check(folder, expected, **options):
    with LLM(folder, dtype="float32", model_impl="native", **options) as llm:
        check_together(llm, expected)


def save_published_configs(name, folder):
    text = {"model_type": "gemma3_text", "sliding_window": 1024, **PUBLISHED[name][1]}
    config = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "boi_token_index": 255999,
        "eoi_token_index": 256000,
        "image_token_index": 262144,
        "eos_token_id": [1, 106],
        "mm_tokens_per_image": 256,
        "torch_dtype": "bfloat16",
        "text_config": text | {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
        "vision_config": {
            "model_type": "siglip_vision_model",
            "hidden_size": 1152,
            "image_size": 896,
            "intermediate_size": 4304,
            "num_attention_heads": 16,
            "num_hidden_layers": 27,
            "patch_size": 14,
            "vision_use_head": False,
        },
    }
    images = {
        "image_processor_type": "Gemma3ImageProcessor",
        "do_pan_and_scan": None,
        "image_seq_length": 256,
        "pan_and_scan_max_num_crops": None,
        "resample": 2,
        "size": {"height": 896, "width": 896},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(images))


def make_images_causal(monkeypatch):
    plan = Gemma3Processor._plan
    monkeypatch.setattr(Gemma3Processor, "_plan", lambda *args: replace(plan(*args), spans=()))


def use_one_rope(monkeypatch):
    context = decoder._step_context
    monkeypatch.setattr(decoder, "_step_context", lambda *args: context(*args[:2], 0))


@pytest.mark.parametrize("plant", [make_images_causal, use_one_rope])
def test_the_comparison_notices_a_planted_fault(family, monkeypatch, plant):
    plant(monkeypatch)
    with pytest.raises(AssertionError):
        check(family.folder, family.expected[1:2])


def test_small_blocks_and_steps_with_warm_caches_drafts_and_replay(family):
    """Blocks leave the window, and cached prefixes end inside an image."""
    with LLM(family.folder, dtype="float32", block_size=2, max_num_batched_tokens=5) as llm:
        check_together(llm, family.expected)
        assert all(output.num_cached_tokens for output in check_alone(llm, family.expected))
        check_with_drafts(llm, family.expected[1:])
        assert runner_of(llm)._model.decoder._replayer._recording is not None


def test_a_sequence_takes_less_than_a_whole_cache_for_each_layer(family):
    reference = gemma3.reference(family.folder)
    (expected,) = answers_of(reference, [Case("Go on. " * 40, [picture(30, 30)])])
    length = len(expected.prompt_token_ids) + len(expected.token_ids)
    every_layer = length * 3 * 2 * 2 * 12 * 4  # layers, keys and values, heads, size, bytes
    options = {"block_size": 4, "max_num_batched_tokens": 16, "max_model_len": length}
    check(family.folder, [expected], kv_cache_memory_bytes=int(0.45 * every_layer), **options)


def test_pan_and_scan(family):
    reference = gemma3.reference(family.folder)
    options = gemma3.PAN_AND_SCAN
    cases = [
        Case("What is this?", [picture(91, 30)], options),
        Case("Compare.", [picture(33, 301, 1), picture(40, 40), picture(47, 39, 2)], options),
        Case("Too small?", [picture(31, 15), picture(1, 1)], options),
        Case("One crop.", [picture(90, 30)], options | {"pan_and_scan_max_num_crops": 1}),
        Case("Square.", [picture(40, 40)], options | {"pan_and_scan_min_ratio_to_activate": 1.0}),
    ]
    with LLM(family.folder, dtype="float32", max_num_batched_tokens=20) as llm:
        for case in cases:
            check_tiles(llm._engine.processor, reference, case)
        expected = answers_of(reference, cases[:2])
        assert [output.num_image_tokens for output in check_together(llm, expected)] == [36, 81]
        # Here the processor's words merge with the prompt's last space.
        text = "<bos>Look: <start_of_image>\nWell?"
        inputs = reference.processor(text=text, images=cases[0].images, **options)
        (output,) = llm.generate(expected[0].prompt | {"prompt": text}, greedy(1))
        assert output.prompt_token_ids == list(inputs["input_ids"][0])
        bad = {"mm_processor_kwargs": {"pan_and_scan_min_ratio_to_activate": "wide"}}
        with pytest.raises(RequestError, match=r"must be a number such as 1\.2"):
            llm.generate(expected[0].prompt | bad, greedy(1))


def test_the_older_keys_and_no_chat_template(family, copy, caplog):
    config = json.loads((copy / "config.json").read_text())
    text = config["text_config"]
    del text["rope_parameters"], text["layer_types"]
    text["rope_scaling"] = {"rope_type": "linear", "factor": 4.0}
    text |= {"rope_theta": 500.0, "rope_local_base_freq": 30.0, "sliding_window_pattern": 2}
    (copy / "config.json").write_text(json.dumps(config))
    (copy / "chat_template.jinja").unlink()
    with LLM(copy, dtype="float32", model_impl="native") as llm:
        family.expected[3].check(llm.chat(family.cases[3].messages, family.expected[3].params)[0])
    assert "does not use" not in caplog.text


@pytest.mark.parametrize("layout", ["published", slow("4.52"), "5"])
def test_the_tensor_names_of_each_release(family, copy, layout):
    renames = {
        "published": {
            "model.language_model": "language_model.model",
            "model.vision_tower": "vision_tower.vision_model",
            "model.multi": "multi",
            "lm_head": "language_model.lm_head",
        },
        "4.52": {"model.vision_tower": "model.vision_tower.vision_model"},
        "5": {},
    }
    tensors = {}
    for name, tensor in gemma3.reference(copy).model.named_parameters():
        for old, new in renames[layout].items():
            name = new + name.removeprefix(old) if name.startswith(old) else name
        tensors[name] = tensor.detach()
    assert len(tensors) == len(load_file(copy / "model.safetensors"))
    save_file(tensors, copy / "model.safetensors")
    check(copy, family.expected[1:2])


@pytest.mark.parametrize(
    "settings",
    [
        # A tied head, the tower's unused head, and patches that the pooling leaves over.
        {
            "tied": True,
            "attention_bias": True,
            "hidden_activation": "silu",
            "image_tokens": 4,
            "vision_config": {"image_size": 22, "vision_use_head": True},
        },
        slow({"layer_types": ["sliding_attention"] * 3, "sliding_window": 2}),
        slow({"layer_types": None, "num_hidden_layers": 8, "sliding_window": 20}),
        slow({"sliding_window": 1024, "num_key_value_heads": 1}),  # as long as the context
        slow({"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0}),
    ],
    ids=str,
)
def test_other_settings(tmp_path, settings):
    gemma3.save_tiny_checkpoint(tmp_path, **settings)
    expected = answers_of(gemma3.reference(tmp_path), questions()[3:4])
    check(tmp_path, expected, block_size=3, max_num_batched_tokens=11)


def test_an_encoder_is_left_to_transformers(family):
    checkpoint = Checkpoint(family.folder, {"text_config": {"use_bidirectional_attention": True}})
    with pytest.raises(UnsupportedVariantError, match="use_bidirectional_attention"):
        read_model_config(checkpoint)


def test_other_image_tokens_are_left_to_transformers(copy):
    path = copy / "tokenizer_config.json"
    path.write_text(path.read_text().replace("<end_of_image>", "<eoi>"))
    checkpoint = Checkpoint(copy)
    with pytest.raises(UnsupportedVariantError, match="eoi_token"):
        load_family_processor(checkpoint, read_model_config(checkpoint))


@pytest.mark.parametrize("name", ["4b", slow("27b")])
def test_every_tensor_of_a_real_size_is_used(tmp_path, name):
    save_published_configs(name, tmp_path)
    config = transformers.Gemma3Config.from_pretrained(tmp_path)
    tensors = meta_tensors(transformers.Gemma3ForConditionalGeneration, config)
    del tensors["lm_head.weight"]  # tied
    billions = sum(tensor.numel() for tensor in tensors.values()) / 1e9
    assert billions == pytest.approx(PUBLISHED[name][0], rel=0.01)
    checkpoint = Checkpoint(tmp_path)
    load_family_processor(checkpoint, read_model_config(checkpoint))
    assert not unread_tensors(tmp_path, tensors)
    assert checkpoint.unknown_keys() == {}


def test_the_whole_context_of_4b_takes_a_fifth_of_the_cache(tmp_path):
    save_published_configs("4b", tmp_path)
    settings = {"model": tmp_path, "device": "cpu", "dtype": "bfloat16", "max_model_len": 131072}
    options = EngineOptions.parse(settings)
    hardware = replace(Hardware.assuming_idle(options), total=64 * GIB, free=64 * GIB)
    plan = plan_memory(NativeMemoryEstimator(Checkpoint(tmp_path)), options, hardware, TPGroup())
    layer = 131072 * 2 * 4 * 256 * 2  # keys and values, heads, size, bytes
    assert plan.fits and 5 * layer < plan.kv_cache_bytes < 34 * layer / 5


def test_float16_is_refused_also_where_it_is_the_default(family):
    estimator = NativeMemoryEstimator(Checkpoint(family.folder))
    card = Hardware.gpu(16 * GIB, torch.float16)
    with pytest.raises(ModelError, match="overflow in float16"):
        plan_memory(estimator, EngineOptions(), card, TPGroup())
    assert plan_memory(estimator, EngineOptions(dtype="float32"), card, TPGroup()).fits
