"""Every key of a checkpoint's configs is used, known to be harmless, or reported."""

import json
import logging
import shutil

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from foveate import LLM, ModelError
from foveate.models.errors import UnsupportedVariantError
from foveate.models.families.loader import read_model_config
from foveate.models.files import FileRequest, resolve_files
from foveate.models.layers.rope import RopeConfig
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.config import Config, merged
from foveate.processors.families.base import load_family_processor
from foveate.workers.config.options import EngineOptions
from foveate.workers.memory.hardware import Hardware
from foveate.workers.plan_report import PlanReport
from tests.models.families.test_llava_next import save_checkpoint
from tests.support.answers import check_alone
from tests.support.checkpoints.idefics3 import SMOLVLM, Case, Reference
from tests.support.checkpoints.recipes import CARRIED, NAMES, SHARED
from tests.support.checkpoints.smolvlm2 import SMOLVLM2
from tests.support.pictures import picture

CASE = Case("What is this?", [picture(70, 50)])
FOLDERS = sorted(
    path.parent
    for name in NAMES
    for root in (CARRIED / name / "checkpoint", SHARED / name / "published")
    for path in root.rglob("config.json")
)


def edit(path, changes):
    stored = json.loads(path.read_text()) if path.is_file() else {}
    path.write_text(json.dumps(merged(stored, changes)))


def unknown_keys(folder):
    checkpoint = Checkpoint(folder)
    load_family_processor(checkpoint, read_model_config(checkpoint))
    return checkpoint.unknown_keys()


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("llava"), "llama", 16, 16, torch.float32, "old")


@pytest.fixture
def llava_copy(llava, tmp_path):
    return shutil.copytree(llava, tmp_path / "llava")


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: "/".join(folder.parts[-2:]))
def test_the_publishers_configs_have_no_unknown_key(folder):
    assert unknown_keys(folder) == {}


@pytest.mark.parametrize("model", [SMOLVLM, SMOLVLM2, "ibm-granite/granite-docling-258M"])
def test_the_hubs_configs_have_no_unknown_key(model):
    try:
        folder = resolve_files(FileRequest(model=model, weights=False)).folder
    except ModelError as error:
        pytest.skip(f"needs the hub: {error}")
    assert unknown_keys(folder) == {}


def test_what_transformers_saves_has_no_unknown_key(tiny, llava):
    assert unknown_keys(tiny) == unknown_keys(llava) == {}


def test_unknown_keys_are_named_in_a_warning(tiny_copy, caplog):
    text = {"softcap": 30, "num_beams": 1, "unset": None, "rope_parameters": {"beta": 2}}
    edit(tiny_copy / "config.json", {"gain": 2, "text_config": text, "vision_config": {"pool": 1}})
    edit(tiny_copy / "processor_config.json", {"newline": 1, "image_processor": {"do_flip": True}})
    edit(tiny_copy / "preprocessor_config.json", {"do_image_splitting": False, "do_resize": True})
    edit(tiny_copy / "tokenizer_config.json", {"reverse": True})
    with caplog.at_level(logging.WARNING):
        LLM(tiny_copy).close()
    named = {
        path.rpartition("/")[2]: set(rest.partition(", which")[0].split(", "))
        for path, found, rest in (message.partition(" sets ") for message in caplog.messages)
        if found
    }
    assert named == {
        "config.json": {
            "gain",
            "text_config.softcap",
            "text_config.rope_parameters.beta",
            "vision_config.pool",
        },
        "processor_config.json": {"newline", "image_processor.do_flip"},
        "preprocessor_config.json": {"do_image_splitting"},  # the nested config wins
        "tokenizer_config.json": {"reverse"},
    }


LONG = {"rope_type": "longrope", "short_factor": [1.0, 2.0] * 2, "long_factor": [3.0, 4.0] * 2}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 2.0}
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 128}


@pytest.mark.parametrize(
    "values",
    [
        {"rope_theta": 50.0, "rope_parameters": {"rope_type": "default", "rope_theta": 700.0}},
        {"rope_scaling": LINEAR, "rope_parameters": {"rope_type": "default", "rope_theta": 700.0}},
        {"rope_theta": 50.0, "rope_scaling": LINEAR | {"rope_theta": 700.0}},
        {"rope_parameters": LONG | {ORIGINAL: 64, "attention_factor": 1.5}},
        {"rope_parameters": LONG | {ORIGINAL: 64, "factor": 2.0}},
        {"rope_parameters": LONG},
        {"rope_parameters": LLAMA3},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
        {"rope_parameters": LLAMA3 | {ORIGINAL: 256}, ORIGINAL: 32},
        {"rope_parameters": YARN},
        {"rope_scaling": {"type": "yarn", "factor": 3}},
        {"rope_parameters": YARN | {"factor": None}},
        {"rope_parameters": YARN | {"truncate": False, "beta_fast": 8, "beta_slow": 0.5}},
        {"rope_parameters": YARN | {"attention_factor": 1.5, ORIGINAL: 4}},
        {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
        {"rope_parameters": YARN | {"mscale": 2.0}},
    ],
)
def test_rope_matches_transformers(values):
    values = values | {"hidden_size": 16, "num_attention_heads": 2, "max_position_embeddings": 512}
    rope = RopeConfig.read(Config(values, "config.json"), 8)
    expected = LlamaRotaryEmbedding(transformers.LlamaConfig(**json.loads(json.dumps(values))))
    torch.testing.assert_close(torch.tensor(rope.frequencies), expected.inv_freq, rtol=1e-6, atol=0)
    assert rope.amplitude == pytest.approx(expected.attention_scaling)


def test_an_override_that_another_key_beats_is_reported(tiny, caplog):
    LLM(tiny, hf_overrides={"text_config": {"rope_theta": 5.0}}).close()
    assert "text_config.rope_theta, which has no effect" in caplog.text


def test_a_clip_config_has_transformers_defaults(llava_copy):
    config = json.loads((llava_copy / "config.json").read_text())
    config["vision_config"] = {"model_type": "clip_vision_model", "image_size": 56}
    (llava_copy / "config.json").write_text(json.dumps(config))
    tower = read_model_config(Checkpoint(llava_copy)).tower
    expected = transformers.AutoConfig.from_pretrained(llava_copy).vision_config
    assert tower.width == expected.hidden_size
    assert tower.heads == expected.num_attention_heads
    assert tower.layers == expected.num_hidden_layers
    assert tower.mlp_width == expected.intermediate_size
    assert tower.patch_size == expected.patch_size


def test_one_mean_serves_all_channels(tiny_copy):
    edit(tiny_copy / "processor_config.json", {"image_processor": {"image_mean": 0.3}})
    with LLM(tiny_copy, dtype="float32", model_impl="native") as llm:
        check_alone(llm, [Reference(tiny_copy).answer(CASE)])


FULL = {"vision_feature_select_strategy": "full"}
PROPORTIONAL = {"rope_type": "proportional", "factor": 4.0}


@pytest.mark.parametrize(
    ("config", "processor", "key", "has_our_decoder"),
    [
        ({"vision_feature_layer": [-2]}, {}, "vision_feature_layer", True),
        ({"text_config": {"rope_parameters": PROPORTIONAL}}, {}, "rope_type", False),
        ({}, {"image_processor": {"size": {"shortest_edge": 70}}}, "size", True),
    ],
)
def test_a_variant_runs_through_transformers(
    llava_copy, caplog, config, processor, key, has_our_decoder
):
    edit(llava_copy / "config.json", config)
    edit(llava_copy / "processor_config.json", processor)
    with LLM(llava_copy, dtype="float32") as llm:
        check_alone(llm, [Reference(llava_copy).answer(CASE)])
    used = "processor and tower are used" if has_our_decoder else "transformers backend is used"
    assert any(key in line and used in line for line in caplog.messages)
    with pytest.raises(ModelError, match=f"{key} .* Try model_impl='transformers'"):
        LLM(llava_copy, model_impl="native")
    options = EngineOptions.parse({"model": str(llava_copy)})
    assert (
        PlanReport(options, Hardware.assuming_idle(options)).estimator.is_paged == has_our_decoder
    )


@pytest.mark.parametrize(
    ("config", "images"),
    [
        (FULL, {}),
        ({"vision_config": {"model_type": "siglip_vision_model"}}, {}),
        ({"text_config": {"model_type": "gemma2"}}, {}),
        ({"text_config": {"is_causal": False}}, {}),
        ({"text_config": {"layer_types": ["chunked_attention"] * 3}}, {}),
        ({"text_config": {"rope_parameters": {"partial_rotary_factor": 0.5}}}, {}),
        ({}, {"image_grid_pinpoints": [[56, 112]]}),
        ({}, {"crop_size": {"height": 28, "width": 28}}),
        ({}, {"image_processor_type": "LlavaOnevisionImageProcessor"}),
    ],
)
def test_keys_that_change_the_answer_are_unsupported_variants(llava_copy, config, images):
    edit(llava_copy / "config.json", config)
    edit(llava_copy / "processor_config.json", {"image_processor": images})
    with pytest.raises(UnsupportedVariantError):
        unknown_keys(llava_copy)


@pytest.mark.parametrize("name", ["deepseek_vl2_small", "phi3_vision"])
def test_yarn_is_a_variant_where_the_publisher_means_something_else_by_it(checkpoint_of, name):
    scaling = {"rope_scaling": {"type": "yarn", "factor": 4.0}}
    overrides = {"language_config": scaling} if "deepseek" in name else scaling
    with pytest.raises(UnsupportedVariantError, match="yarn"):
        read_model_config(Checkpoint(checkpoint_of(name), overrides))


def test_a_variant_that_neither_backend_runs_gives_both_reasons(checkpoint_of):
    with pytest.raises(ModelError, match=r"ps_version .* transformers backend failed too"):
        LLM(checkpoint_of("h2ovl_800m"), hf_overrides={"ps_version": "v1"})
