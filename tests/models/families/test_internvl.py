"""InternVL in both layouts, in float32, against transformers."""

import json
import shutil
from dataclasses import replace

import pytest
import transformers
from safetensors.torch import load_file, save_file

from foveate import LLM, ModelError
from foveate.models.errors import UnsupportedVariantError
from tests.models.loading.test_config_keys import edit, unknown_keys
from tests.support.answers import check_alone
from tests.support.checkpoints import internvl, internvl_original
from tests.support.checkpoints.idefics3 import Case
from tests.support.checkpoints.internvl import DYNAMIC_ROPE, TOWER_6B
from tests.support.parity import (
    answers_of,
    check_native,
    meta_tensors,
    unread_tensors,
    varied_cases,
)
from tests.support.pictures import picture

CASE = Case("What is this?", [picture(90, 50)])
QWEN3 = {"model_type": "qwen3", "head_dim": 24}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
VARIANTS = {
    "qwen2": {"rope_parameters": DYNAMIC_ROPE},
    "qwen3 and the 6B tower": {**QWEN3, "vision_config": TOWER_6B, "tied": True},
    "qwen3_moe": {"model_type": "qwen3_moe", "norm_topk_prob": True, **EXPERTS},
    "llama, larger tiles and an earlier layer": {
        "model_type": "llama",
        "tile": 64,
        "top_config": {"vision_feature_layer": -2},
    },
}
OPTIONS = {
    internvl: [{"crop_to_patches": False}, {"min_patches": 7, "max_patches": 9}],
    internvl_original: [
        {"dynamic_image_size": False},
        {"min_dynamic_patch": 7, "max_dynamic_patch": 9},
    ],
}
both_layouts = pytest.mark.parametrize("layout", OPTIONS, ids=["hf", "original"])


@both_layouts
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_answers_are_those_of_transformers(layout, variant, tmp_path, caplog):
    folder = layout.save_tiny_checkpoint(tmp_path, **VARIANTS[variant])
    cases = [CASE, Case("Say something.")]
    if variant == "qwen2":
        cases = [*varied_cases(), *(replace(CASE, options=options) for options in OPTIONS[layout])]
    expected = answers_of(layout.reference(folder), cases)
    assert len({round(sum(answer.logprobs), 2) for answer in expected}) == len(cases)
    check_native(folder, cases, expected, caplog)


@pytest.mark.parametrize("layer", [-1, 2])
def test_the_options_of_transformers_tower(layer, tmp_path, caplog):
    """Its final norm applies only to layer -1."""
    tower = {
        "use_mean_pooling": False,
        "use_mask_token": True,
        "use_absolute_position_embeddings": False,
        "use_qk_norm": True,
        "layer_norm_eps": 0.1,
    }
    top = {"projector_hidden_act": "silu", "vision_feature_layer": layer}
    folder = internvl.save_tiny_checkpoint(
        tmp_path, vision_config=tower, top_config=top, images={"resample": 2}
    )
    check_native(folder, [CASE], answers_of(internvl.reference(folder), [CASE]), caplog)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return internvl_original.save_tiny_checkpoint(tmp_path_factory.mktemp("internvl"))


@pytest.fixture
def original(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def test_the_names_that_transformers_holds_in_memory(original, caplog):
    folder = original / "hf"
    reference = internvl.reference(folder)
    tensors = reference.model.state_dict()
    assert not tensors.keys() & load_file(folder / "model.safetensors").keys()
    save_file(tensors, folder / "model.safetensors")
    check_native(folder, [CASE], answers_of(reference, [CASE]), caplog)


@pytest.mark.parametrize("tied", [True, False])
def test_omitted_keys_have_transformers_defaults(tied, tmp_path, caplog):
    folder = internvl.save_tiny_checkpoint(tmp_path, tied=tied, vision_config=TOWER_6B)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"].pop("tie_word_embeddings", None)
    del config["tie_word_embeddings"], config["downsample_ratio"]
    del config["text_config"]["model_type"], config["vision_config"]["attention_bias"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text('{"size": 32}')
    check_native(folder, [CASE], answers_of(internvl.reference(folder), [CASE]), caplog)


def test_a_tokenizer_without_tokenizer_json(original):
    expected = answers_of(internvl_original.reference(original), [CASE])
    stored = json.loads((original / "tokenizer.json").read_text())
    (original / "tokenizer.json").unlink()
    (original / "vocab.json").write_text(json.dumps(stored["model"]["vocab"]))
    (original / "merges.txt").write_text("#version: 0.2\n")
    added = {token.pop("id"): token for token in stored["added_tokens"]}
    edit(original / "tokenizer_config.json", {"added_tokens_decoder": added})
    with LLM(original, dtype="float32") as llm:
        check_alone(llm, expected)


def test_an_internlm2_decoder_is_refused_with_the_cure(original):
    edit(original / "config.json", {"llm_config": {"model_type": "internlm2"}})
    with pytest.raises(ModelError, match=r"'internlm2'.* use the model's -hf checkpoint"):
        LLM(original)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("config.json", {"ps_version": None}),
        ("config.json", {"use_llm_lora": 8}),
        ("config.json", {"vision_config": {"use_moe": True}}),
        ("hf/config.json", {"vision_config": {"patch_size": [8, 4]}}),
        ("hf/config.json", {"vision_feature_select_strategy": "full"}),
        ("hf/preprocessor_config.json", {"size": {"width": 64}}),
        ("hf/preprocessor_config.json", {"do_resize": False}),
        ("hf/tokenizer_config.json", {"start_image_token": "<picture>"}),
    ],
)
def test_keys_that_change_the_answer_are_unsupported_variants(original, name, changes):
    edit(original / name, changes)
    with pytest.raises(UnsupportedVariantError):
        unknown_keys((original / name).parent)


TOWERS = {
    "300M": {"attention_bias": True},
    "6B": TOWER_6B
    | {
        "hidden_size": 3200,
        "intermediate_size": 12800,
        "num_hidden_layers": 45,
        "num_attention_heads": 25,
    },
}
# The tower, then the decoder's type, width, MLP or expert width, layers, heads and KV heads.
PUBLISHED = {
    "2.5-1B, 3-1B": ("300M", "qwen2", 896, 4864, 24, 14, 2),
    "2.5-2B-hf": ("300M", "llama", 2048, 8192, 24, 16, 8),
    "2.5-4B": ("300M", "qwen2", 2048, 11008, 36, 16, 2),
    "2.5-8B-hf": ("300M", "llama", 4096, 14336, 32, 32, 8),
    "2.5-26B-hf": ("6B", "llama", 6144, 16384, 48, 48, 8),
    "2.5-38B, 3-38B": ("6B", "qwen2", 5120, 27648, 64, 40, 8),
    "2.5-78B, 3-78B": ("6B", "qwen2", 8192, 29568, 80, 64, 8),
    "3-2B": ("300M", "qwen2", 1536, 8960, 28, 12, 2),
    "3-8B": ("300M", "qwen2", 3584, 18944, 28, 28, 4),
    "3-9B-hf": ("300M", "llama", 4096, 10240, 48, 32, 2),
    "3-14B": ("300M", "qwen2", 5120, 13824, 48, 40, 8),
    "3.5-1B": ("300M", "qwen3", 1024, 3072, 28, 16, 8),
    "3.5-2B": ("300M", "qwen3", 2048, 6144, 28, 16, 8),
    "3.5-4B": ("300M", "qwen3", 2560, 9728, 36, 32, 8),
    "3.5-8B": ("300M", "qwen3", 4096, 12288, 36, 32, 8),
    "3.5-14B": ("300M", "qwen3", 5120, 17408, 40, 40, 8),
    "3.5-38B": ("6B", "qwen3", 5120, 25600, 64, 64, 8),
    "3.5-30B-A3B": ("300M", "qwen3_moe", 2048, 768, 48, 32, 4),
    "3.5-241B-A28B": ("6B", "qwen3_moe", 4096, 1536, 94, 64, 4),
}


@pytest.mark.parametrize(
    "name", [n if n == "3.5-1B" else pytest.param(n, marks=pytest.mark.slow) for n in PUBLISHED]
)
def test_each_published_size_uses_every_tensor(name, tmp_path):
    tower, model_type, hidden, mlp, layers, heads, kv_heads = PUBLISHED[name]
    text = {
        "model_type": model_type,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }
    if model_type == "qwen3_moe":
        text |= {"num_experts": 128, "moe_intermediate_size": mlp, "head_dim": 128}
    config = transformers.InternVLConfig(
        text_config=text, vision_config=dict(TOWERS[tower]), tie_word_embeddings=False
    )
    tensors = meta_tensors(transformers.InternVLForConditionalGeneration, config)
    config.save_pretrained(tmp_path)
    edit(tmp_path / "preprocessor_config.json", {"size": {"height": 448, "width": 448}})
    assert not unread_tensors(tmp_path, tensors)
    if not name.endswith("-hf"):
        original = internvl_original.original_config(config, 448, 12)
        (tmp_path / "config.json").write_text(json.dumps(original))
        assert not unread_tensors(tmp_path, internvl_original.original_tensors(tensors))


def test_keys_left_from_training_give_no_warning(original):
    """As in InternVL3-1B's config."""
    tower = {
        **dict.fromkeys(("capacity_factor", "eval_capacity_factor", "moe_coeff_ratio"), 1.2),
        **dict.fromkeys(("num_experts", "num_routed_experts", "num_shared_experts"), 4),
        **dict.fromkeys(("use_moe", "use_residual", "use_rts", "use_weighted_residual"), False),
        "laux_allreduce": "all_nodes",
        "noisy_gate_policy": "RSample_before",
        "shared_expert_intermediate_size": 3072,
    }
    text = {"rope_scaling": {"factor": 2.0, "rope_type": "dynamic", "type": "dynamic"}}
    text |= {"rope_parameters": None, "rope_theta": 1e6, "moe_config": None}
    top = {"hidden_size": 64, "image_fold": None, "pad2square": False, "system_message": None}
    edit(original / "config.json", {"vision_config": tower, "llm_config": text, **top})
    edit(original / "preprocessor_config.json", {"crop_size": 448, "do_center_crop": True})
    assert unknown_keys(original) == {}
