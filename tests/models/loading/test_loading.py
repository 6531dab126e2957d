import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file

from foveate import LLM, ModelError
from tests.support.answers import check_alone
from tests.support.checkpoints.idefics3 import Case, Reference, save_tiny_checkpoint
from tests.support.pictures import picture

CASE = Case("What is this?", [picture(70, 50)])
NAME = "model.text_model.layers.1.mlp.up_proj.weight"
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    "variation",
    [
        {"shard_size": "40KB"},
        {"tied": True},
        {"tile": 152},  # 19 patches a side, whose position ids are not consecutive
        {"attention_bias": True, "mlp_bias": True, "head_dim": 10},
        {"rope_parameters": LLAMA3},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}},
    ],
    ids=lambda variation: next(iter(variation)),
)
def test_other_checkpoint_layouts_match_transformers(tmp_path, variation):
    folder = save_tiny_checkpoint(tmp_path, max_position_embeddings=4096, **variation)
    assert (len(list(folder.glob("*.safetensors"))) > 1) == ("shard_size" in variation)
    with LLM(folder, dtype="float32") as llm:
        check_alone(llm, [Reference(folder).answer(CASE)])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop(NAME), f"lacks the tensor {NAME}"),
        (lambda tensors: tensors.update(spare=torch.ones(1)), "no place for: spare"),
        (lambda tensors: tensors.update({NAME: torch.ones(3, 4)}), rf"{NAME} has shape \[3, 4\]"),
        (lambda tensors: tensors.update({NAME: tensors[NAME].char()}), f"{NAME} is stored as"),
    ],
)
def test_a_wrong_tensor_is_named(tiny_copy, damage, message):
    path = tiny_copy / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    damage(tensors)
    save_file(tensors, path)
    with pytest.raises(ModelError, match=message):
        LLM(tiny_copy)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_cut_or_missing_file_is_named(tiny_copy, name):
    path = tiny_copy / name
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ModelError, match=rf"Cannot .*{name.split('.')[0]}.* again"):
        LLM(tiny_copy)
    path.unlink()
    with pytest.raises(ModelError, match=f"has no {name}"):
        LLM(tiny_copy)


def test_an_override_acts_as_an_edited_config_would(tiny, tiny_copy):
    config = json.loads((tiny_copy / "config.json").read_text())
    config["text_config"]["rms_norm_eps"] = 0.5
    (tiny_copy / "config.json").write_text(json.dumps(config))
    with LLM(tiny, dtype="float32", hf_overrides={"text_config": {"rms_norm_eps": 0.5}}) as llm:
        check_alone(llm, [Reference(tiny_copy).answer(CASE)])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rms_norm_eps": 0.5}, "Did you mean 'text_config.rms_norm_eps'"),
        ({"text_config": {"hidden_size": "48"}}, "text_config.hidden_size .* of type int"),
        ({"text_config": {"hidden_act": "relu6"}}, "hidden_act .* 'relu6'"),
        ({"text_config": {"rope_scaling": {"type": "proportional"}}}, "'proportional'"),
        ({"quantization_config": {"bits": 4}}, "unquantized"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_an_error(tiny, overrides, message):
    with pytest.raises(ModelError, match=message):
        LLM(tiny, hf_overrides=overrides, model_impl="native")


def test_an_override_without_effect_is_reported(tiny, caplog):
    with caplog.at_level(logging.WARNING):
        LLM(tiny, hf_overrides={"use_cache": False}).close()
    assert "use_cache, which has no effect" in caplog.text
