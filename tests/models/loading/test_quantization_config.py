"""What a `quantization_config` is taken to say, and which ones are refused before any download."""

import json
import shutil

import pytest

from foveate import LLM, ModelError
from foveate.models.kernels.quantized import Scheme
from foveate.models.loading.config import Config
from foveate.models.loading.quantization.registry import check_quantization, find_quant_format

# As in Qwen2.5-VL-7B-Instruct-AWQ and Qwen2-VL-2B-Instruct-GPTQ-Int4.
AWQ = {
    "bits": 4,
    "group_size": 128,
    "modules_to_not_convert": ["visual"],
    "quant_method": "awq",
    "version": "gemm",
    "zero_point": True,
}
GPTQ = {
    "bits": 4,
    "damp_percent": 0.1,
    "dataset": None,
    "desc_act": False,
    "group_size": 128,
    "modules_in_block_to_quantize": None,
    "quant_method": "gptq",
    "sym": True,
    "true_sequential": True,
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
W4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128, "symmetric": True}


def compressed(weights=W4, targets=("Linear",), **more):
    groups = {"group_0": {"targets": list(targets), "weights": weights}}
    settings = {"format": "pack-quantized", "config_groups": groups, **more}
    return {"quant_method": "compressed-tensors", **settings}


def read(settings, has_experts=False):
    return find_quant_format(Config({"quantization_config": settings}, "config.json"), has_experts)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "'bitsandbytes'"),
        ({"quant_method": "modelopt"}, "'modelopt'"),
        ({"bits": 4, "group_size": 64}, "quant_method .* is missing"),
        (AWQ | {"version": "GEMV"}, "version .* 'GEMV'"),
        (AWQ | {"bits": 8}, "bits .* is 8"),
        (AWQ | {"zero_point": False}, "zero_point"),
        (AWQ | {"backend": "llm-awq"}, "'llm-awq'"),
        (GPTQ | {"bits": 3}, "bits .* is 3"),
        (GPTQ | {"group_size": 8}, "group_size .* is 8"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin'"),
        (GPTQ | {"dynamic": {"+:.*gate": {"bits": 2}}}, "bits .* is 2"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "no regex"),
        (FP8 | {"fmt": "e5m2"}, "'e5m2'"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size"),
        (FP8 | {"ignored_layers": [3]}, "must list names"),
        (compressed(format="nvfp4-pack-quantized"), "'nvfp4-pack-quantized'"),
        (compressed(format="int-quantized"), "4 bits as int-quantized"),
        (compressed(W4 | {"num_bits": 3}), "3-bit int"),
        (compressed(W4 | {"strategy": "tensor_group"}), "'tensor_group'"),
        (compressed(targets=["Embedding"]), "embeddings"),
        (compressed(None), "quantizes no weights"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "'sparse-24-bitmask'"),
        (compressed(transform_config={"config_groups": {"R1": {}}}), "transform_config"),
    ],
)
def test_another_method_or_variant_is_refused_by_name_without_weights(
    tiny, tmp_path, settings, named
):
    config = json.loads((tiny / "config.json").read_text()) | {"quantization_config": settings}
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("model.*"))
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=named) as raised:
        LLM(folder)
    assert "transformers backend" not in str(raised.value)


@pytest.mark.parametrize("change", [{"desc_act": True}, {"bits": 8, "sym": False}])
def test_what_experts_cannot_run(change):
    assert read(GPTQ | change)
    with pytest.raises(ModelError, match="in a model with experts"):
        read(GPTQ | change, has_experts=True)


@pytest.mark.parametrize(
    ("settings", "name", "role", "is_quantized"),
    [
        (AWQ, "model.layers.0.mlp.up_proj", "decoder", True),
        (AWQ, "lm_head", "head", False),
        (AWQ | {"modules_to_not_convert": ["mlp.gate"]}, "layers.0.mlp.gate_proj", "decoder", True),
        (AWQ | {"modules_to_not_convert": ["model.layers.1."]}, "layers.1.o", "decoder", False),
        (AWQ | {"modules_to_not_convert": ["model.layers.1"]}, "layers.10.o", "decoder", True),
        (GPTQ, "visual.blocks.0.attn.qkv", "tower", False),
        (GPTQ | {"lm_head": True}, "lm_head", "head", True),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}}}, "layers.0.self_attn.o_proj", "decoder", False),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.up"]]}, "layers.0.o", "decoder", False),
        (FP8, "visual.merger.mlp.0", "tower", True),
        (FP8 | {"ignored_layers": ["model.visual.*"]}, "visual.merger.mlp.0", "tower", False),
        (compressed(ignore=["model.visual.fc"]), "visual.fc", "tower", False),
        (compressed(ignore=["re:visual.*"]), "model.visual.fc", "tower", False),
        (compressed(ignore=["language_model.lm_head"]), "lm_head", "head", False),
        (compressed(ignore=["model.tower.fc"]), "tower.vision_model.fc", "tower", False),
        (compressed(), "lm_head", "head", True),
        (compressed(targets=["re:.*mlp.*"]), "layers.0.self_attn.o_proj", "decoder", False),
    ],
)
def test_the_lists_of_modules(settings, name, role, is_quantized):
    assert read(settings).lists([name], role) == is_quantized


def test_every_key_of_qwen3_5s_fp8_config_is_known():
    settings = FP8 | {"weight_per_tensor": False, "act_per_tensor": False}
    config = Config({"quantization_config": settings}, "config.json")
    assert find_quant_format(config, has_experts=True)
    assert not list(config.unread())


def test_modules_may_differ_in_their_schemes():
    gptq = read(GPTQ | {"dynamic": {r"+:model\.layers\.1\..*": {"bits": 8, "group_size": 32}}})
    settings = compressed(format="mixed-precision")
    settings["config_groups"]["group_1"] = {
        "targets": [r"re:model\.layers\.1\..*"],
        "weights": W4 | {"num_bits": 8, "group_size": 32},
    }
    for found in (gptq, read(settings)):
        schemes = [found.layout(f"model.language_model.layers.{n}.o").scheme for n in (0, 1)]
        assert schemes == [Scheme("int4", 128), Scheme("int8", 32)]


def test_the_option_must_suit_the_checkpoint_and_the_device():
    options = ("int8", "int4", "w8a8", "fp8", "awq", "awq_marlin", "gptq", "gptq_marlin")

    def accepted(settings, is_gpu=False):
        for option in (*options, "compressed-tensors"):
            try:
                check_quantization(option, settings and read(settings), is_gpu)
                yield option
            except ModelError as error:
                assert repr(option) in str(error)

    assert list(accepted(None)) == ["int8", "int4", "w8a8", "fp8"]
    assert list(accepted(None, is_gpu=True)) == ["int8", "int4", "fp8"]
    assert list(accepted(AWQ)) == ["int4", "awq", "awq_marlin"]
    assert list(accepted(GPTQ)) == ["int4", "gptq", "gptq_marlin"]
    assert list(accepted(FP8)) == ["fp8"]
    assert list(accepted(compressed())) == ["int4", "compressed-tensors"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "awq"}, "has no quantization_config"),
        ({"quantization": "int4", "model_impl": "transformers"}, "quantization='int4'"),
    ],
)
def test_an_option_that_cannot_be_honoured(tiny, options, message):
    with pytest.raises(ModelError, match=message):
        LLM(tiny, **options)
