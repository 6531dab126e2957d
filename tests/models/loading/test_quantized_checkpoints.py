"""Checkpoints that each format's library packed, against the weights that it unpacks."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from foveate import LLM, ModelError
from foveate.models.families.loader import load_model, read_model_config
from foveate.models.footprint import bytes_held, model_schemes
from foveate.models.kernels.quantized import INT8, Scheme
from foveate.models.kernels.reference import Kernels
from foveate.models.layers.linear import Linear
from foveate.models.layers.mlp import GatedMlp
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.weights import SafetensorsFiles, Weights
from foveate.models.parallel import TPGroup, scaled
from foveate.workers.config.options import GIB, EngineOptions
from foveate.workers.memory.estimate import NativeMemoryEstimator
from foveate.workers.memory.hardware import Hardware
from tests.support.answers import assert_same_answer, check_together, greedy
from tests.support.checkpoints.built import questions
from tests.support.checkpoints.packers import CompressedTensors
from tests.support.checkpoints.quantized import (
    RECIPES,
    QuantizedCheckpoints,
    Recipe,
    pack_smolvlm,
    save_quantized,
)
from tests.support.checkpoints.recipes import CARRIED, load_cases

CPU = torch.device("cpu")
QUICK = ("awq", "gptq-act-order", "w4a16-experts", "ct-fp8", "fp8-stacked-experts")
DENSE = [name for name, recipe in RECIPES.items() if not recipe.experts]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return QuantizedCheckpoints(tmp_path_factory.mktemp("quantized"))


def load(folder, tp_group, quantization=None, dtype=torch.bfloat16):
    checkpoint = Checkpoint(folder)
    source = SafetensorsFiles(checkpoint.weight_paths())
    config = read_model_config(checkpoint)
    return load_model(config, source, Kernels(CPU, dtype), tp_group, quantization)


def planned_bytes(folder, tp_group, quantization=None):
    options = EngineOptions.parse({"dtype": "bfloat16", "quantization": quantization})
    estimator = NativeMemoryEstimator(Checkpoint(folder))
    return estimator.estimate(options, Hardware.gpu(GIB), tp_group).footprint.weights


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in RECIPES]
)
def test_the_tokens_are_those_of_the_unpacked_weights(checkpoints, name, caplog):
    built = checkpoints.built(name)
    with LLM(built.folder, dtype="float32") as llm:
        check_together(llm, built.expected)
    assert "does not use" not in caplog.text


def ranks_outputs(folder, ranks, x, quantization=None):
    """The sums over the ranks of one layer's MLP, and of its attention's output projection."""
    checkpoint = Checkpoint(folder)
    config = read_model_config(checkpoint)
    source = SafetensorsFiles(checkpoint.weight_paths())
    total = 0
    for tp_group in (TPGroup(rank, ranks) for rank in range(ranks)):
        weights = Weights(source, Kernels(CPU, torch.float32), tp_group, quantization=quantization)
        weights = weights.in_format(config.quant_format).for_decoder()
        layer = weights.find_prefix("norm.weight", "model", "model.language_model") / "layers.0"
        columns = scaled(config.decoder.attention[0].shard(tp_group).heads, 16)
        out = Linear.load_columns(layer / "self_attn.o_proj", 96, 96, columns)
        mlp = GatedMlp(layer / "mlp", 96, 160, "silu")
        total += torch.cat([mlp(x, None), out(x[:, columns])])
    return total


@pytest.mark.parametrize("name", DENSE)
def test_the_shards_add_up_to_the_unpacked_layer(checkpoints, name):
    packed, unpacked = checkpoints.folders(name)
    x = torch.randn(3, 96, generator=torch.Generator().manual_seed(0))
    expected = ranks_outputs(unpacked, 1, x)
    for ranks in (1, 2, 3, 6):  # six are more than the MLP's groups
        torch.testing.assert_close(ranks_outputs(packed, ranks, x), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_quantizing_while_loading_gives_the_same_weights_on_any_ranks(checkpoints, mode):
    x = torch.randn(3, 96, generator=torch.Generator().manual_seed(0))
    exact = ranks_outputs(checkpoints.source(), 1, x)
    single = ranks_outputs(checkpoints.source(), 1, x, mode)
    error = (single - exact).norm() / exact.norm()
    assert 1e-3 < error < {"int8": 0.02, "int4": 0.25}[mode]
    for ranks in (2, 3, 6):
        sharded = ranks_outputs(checkpoints.source(), ranks, x, mode)
        torch.testing.assert_close(sharded, single, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("mode", ["int4", "fp8"])
def test_a_mode_gives_the_same_answer_with_the_reference_kernels(checkpoints, mode, monkeypatch):
    def answer():
        with LLM(checkpoints.source(experts=True), dtype="float32", quantization=mode) as llm:
            return llm.chat(questions()[1].messages, greedy(4, logprobs=2))[0]

    tuned = answer()
    monkeypatch.setitem(sys.modules, "foveate.models.kernels.cpu.ops", None)
    assert_same_answer(tuned, answer())


@pytest.mark.parametrize("name", RECIPES)
def test_the_plan_counts_the_packed_weights_with_and_without_the_files(checkpoints, name, tmp_path):
    packed, unpacked = checkpoints.folders(name)
    configs = shutil.copytree(packed, tmp_path / "m", ignore=shutil.ignore_patterns("model.*"))
    for tp_group in (TPGroup(), TPGroup(1, 2)):
        held = bytes_held(load(packed, tp_group))
        assert held < 0.87 * planned_bytes(unpacked, tp_group)
        for folder in (packed, configs):
            assert planned_bytes(folder, tp_group) == pytest.approx(held, rel=0.01)


def test_the_plan_counts_int4(checkpoints):
    source = checkpoints.source(experts=True)
    held = bytes_held(load(source, TPGroup(1, 2), "int4"))
    assert planned_bytes(source, TPGroup(1, 2), "int4") == held
    assert held < planned_bytes(source, TPGroup(1, 2), "int8")


def test_only_the_option_narrows_the_arithmetic_or_the_head(checkpoints):
    def schemes(folder, quantization):
        return model_schemes(read_model_config(Checkpoint(folder)), TPGroup(), quantization)

    w8a8, _ = checkpoints.folders("w8a8")
    fp8, _ = checkpoints.folders("fp8-block")
    assert schemes(w8a8, None) == schemes(w8a8, "compressed-tensors") == {INT8}
    assert schemes(w8a8, "w8a8") == {Scheme("int8", None, "int16")}
    assert schemes(fp8, None) == {Scheme("fp8", 32)}
    assert schemes(fp8, "fp8") == {Scheme("fp8", 32, "fp8")}
    assert schemes(checkpoints.folders("w4a16-asymmetric")[0], "int4") == {Scheme("int4", 32), INT8}
    assert schemes(checkpoints.source(), "int4") == {Scheme("int4", 128), INT8}


def test_a_config_in_the_text_model_leaves_the_tower_alone(checkpoints, tmp_path):
    packed, _ = checkpoints.folders("fp8-block")
    config = json.loads((packed / "config.json").read_text())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    del config["text_config"]["quantization_config"]["ignored_layers"]
    folder = shutil.copytree(packed, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(config))
    held = bytes_held(load(folder, TPGroup()))
    (folder / "model.safetensors").unlink()
    assert planned_bytes(folder, TPGroup()) == held == bytes_held(load(packed, TPGroup()))


@pytest.mark.parametrize(
    ("kind", "damage", "message"),
    [
        ("g_idx", lambda tensor: tensor + 1, "names a group that does not exist"),
        ("qweight", lambda tensor: tensor.long(), "calls for torch.int32"),
        ("scales", lambda tensor: tensor[1:], "has shape"),
        ("bias", lambda tensor: tensor + 1, "no place for"),
    ],
)
def test_a_tensor_that_does_not_suit_the_config(checkpoints, tmp_path, kind, damage, message):
    folder = shutil.copytree(checkpoints.folders("gptq")[0], tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    name = next(name for name in tensors if name.endswith(f"down_proj.{kind}") and "layers" in name)
    save_file(tensors | {name: damage(tensors[name])}, folder / "model.safetensors")
    with pytest.raises(ModelError, match=message):
        load(folder, TPGroup())


def test_latent_attention_and_shared_experts(checkpoint_of, tmp_path, monkeypatch):
    """transformers has no DeepSeek-VL2, so the unpacked weights run here too."""
    packer = CompressedTensors("pack-quantized", num_bits=4, strategy="channel")
    recipe = Recipe(packer, ("vision", "lm_head", "mlp.gate"))
    prompt = load_cases(CARRIED / "deepseek_vl2_small")[0].prompt
    monkeypatch.setitem(sys.modules, "foveate.models.kernels.cpu.ops", None)
    outputs = []
    for folder in save_quantized(checkpoint_of("deepseek_vl2_small"), tmp_path, recipe):
        with LLM(folder, dtype="float32") as llm:
            outputs += llm.generate(prompt, greedy(4, logprobs=2))
    assert_same_answer(*outputs)


@pytest.mark.slow
def test_real_smolvlm(smolvlm, tmp_path):
    packed, expected = pack_smolvlm(smolvlm, tmp_path)
    with LLM(packed, dtype="float32") as llm:
        check_together(llm, [expected])
