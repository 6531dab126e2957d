"""Qwen-VL's checkpoint layouts and real sizes, against transformers."""

import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from foveate import LLM
from foveate.models.errors import ModelError
from foveate.models.families.loader import read_model_config
from foveate.models.layers.decoder import Decoder
from foveate.models.layers.packed_tower import Places
from foveate.models.layers.rope import MRope
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.parallel import TPGroup
from foveate.processors.families.base import load_family_processor
from foveate.workers.config.options import EngineOptions
from foveate.workers.executor import Step
from foveate.workers.memory.estimate import NativeMemoryEstimator, StepSize
from foveate.workers.memory.hardware import Hardware
from tests.support.answers import check_together
from tests.support.checkpoints import qwen_vl
from tests.support.checkpoints.built import questions
from tests.support.checkpoints.qwen_sizes import PUBLISHED, save_published_configs
from tests.support.gpu import runner_of
from tests.support.parity import answers_of, unread_tensors


def check(folder, expected):
    with LLM(folder, dtype="float32", model_impl="native") as llm:
        check_together(llm, expected)


def copy_of(family, tmp_path):
    return shutil.copytree(family.folder, tmp_path / "model")


def swap_height_and_width(monkeypatch):
    axes = MRope.axes
    monkeypatch.setattr(MRope, "axes", lambda *args: tuple(-n % 3 for n in axes(*args)))


def drop_a_deepstack_feature(monkeypatch):
    merge = Decoder.merge_image_rows
    monkeypatch.setattr(Decoder, "merge_image_rows", lambda *args: merge(*args)[:-1])


def widen_the_windows(monkeypatch):
    table = Places.table
    monkeypatch.setattr(Places, "table", lambda *args: table(*args[:-1], args[-1] + 1))


@pytest.mark.parametrize(
    ("kind", "plant"),
    [
        *((kind, swap_height_and_width) for kind in qwen_vl.KINDS),
        ("qwen3_vl", drop_a_deepstack_feature),
        ("qwen3_vl_moe", drop_a_deepstack_feature),
        ("qwen2_5_vl", widen_the_windows),
    ],
)
def test_the_comparison_notices_a_planted_fault(built, monkeypatch, kind, plant):
    family = built(kind)
    plant(monkeypatch)
    check(family.folder, family.expected[:1])  # without an image, nothing differs
    with pytest.raises(AssertionError):
        check(family.folder, family.expected[1:2])


@pytest.mark.parametrize("keeps_nested", [False, True])
@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen2_5_vl"])
def test_the_flat_config_of_older_releases(built, tmp_path, caplog, kind, keeps_nested):
    folder = copy_of(built(kind), tmp_path)
    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"] if keeps_nested else config.pop("text_config")
    rope = text.pop("rope_parameters")
    text["rope_theta"] = rope["rope_theta"]
    text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    (folder / "config.json").write_text(json.dumps(text | config))
    check(folder, built(kind).expected[3:4])
    assert "does not use" not in caplog.text


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl_moe"])
def test_the_tensors_as_transformers_holds_them_in_memory(built, tmp_path, kind):
    folder = copy_of(built(kind), tmp_path)
    tensors = qwen_vl.reference(folder).model.state_dict()
    assert "model.language_model.norm.weight" in tensors
    save_file({n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors")
    check(folder, built(kind).expected[3:4])


def test_experts_that_are_stored_transposed_as_published(built, tmp_path):
    folder = copy_of(built("qwen3_vl_moe"), tmp_path)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if ".experts." in name and (tensor.shape[1] == 64) == name.endswith("down_proj"):
            tensors[name] = tensor.transpose(1, 2).contiguous()
    assert tensors["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape == (5, 64, 42)
    save_file(tensors, folder / "model.safetensors")
    check(folder, built("qwen3_vl_moe").expected[3:4])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen2_5_vl", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        ("qwen2_vl", {"rope_parameters": {"mrope_section": [1, 2, 2, 1, 2], "rope_theta": 50.0}}),
        ("qwen2_vl", {"tied": True, "vision_config": {"hidden_act": "gelu"}}),
        # As many DeepStack features as layers, out of order.
        ("qwen3_vl", {"tied": True, "vision_config": {"deepstack_visual_indexes": [2, 0, 1]}}),
        ("qwen3_vl", {"attention_bias": True, "vision_config": {"deepstack_visual_indexes": []}}),
        (
            "qwen3_vl_moe",
            {"decoder_sparse_step": 2, "mlp_only_layers": [], "num_experts_per_tok": 1},
        ),
    ],
    ids=str,
)
def test_other_settings(tmp_path, kind, settings):
    folder = qwen_vl.save_tiny_checkpoint(tmp_path, kind, **settings)
    limits = {"size": {"shortest_edge": 300, "longest_edge": 9000}}
    check(folder, answers_of(qwen_vl.reference(folder), [replace(questions()[3], options=limits)]))


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_yarn_extends_the_context(tmp_path, caplog, kind):
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
    rope = yarn | {"mrope_section": [2, 3, 3]}
    qwen_vl.save_tiny_checkpoint(tmp_path, kind, rope_parameters=rope, max_position_embeddings=64)
    expected = answers_of(qwen_vl.reference(tmp_path), questions()[3:4])
    assert len(expected[0].prompt_token_ids) > 64
    with LLM(tmp_path, dtype="float32", model_impl="native") as llm:
        assert llm._engine.max_model_len == 512
        check_together(llm, expected)
    assert "does not use" not in caplog.text


def test_an_override_for_the_nested_layout_does_not_replace_a_flat_config(tmp_path):
    save_published_configs("Qwen2-VL-2B", tmp_path)
    checkpoint = Checkpoint(tmp_path, {"text_config": {"max_position_embeddings": 99}})
    assert read_model_config(checkpoint).decoder.hidden == 1536
    with pytest.raises(ModelError, match="Did you mean 'max_position_embeddings'"):
        checkpoint.check_overrides()


def test_keys_that_saved_processors_carry_along(tmp_path):
    """transformers saves the keyword arguments of `from_pretrained` with the tokenizer too."""
    save_published_configs("Qwen2-VL-2B", tmp_path)
    images = tmp_path / "preprocessor_config.json"
    images.write_text(json.dumps(json.loads(images.read_text()) | {"vision_token_id": 151654}))
    (tmp_path / "tokenizer_config.json").write_text('{"min_pixels": 3136, "max_pixels": 5000}')
    checkpoint = Checkpoint(tmp_path)
    load_family_processor(checkpoint, read_model_config(checkpoint))
    assert checkpoint.unknown_keys() == {"tokenizer_config.json": ["max_pixels"]}  # it differs


QUICK = ("Qwen2-VL-2B", "Qwen2.5-VL-7B", "Qwen3-VL-2B")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in PUBLISHED]
)
def test_every_tensor_of_a_real_size_is_used(tmp_path, name):
    kind = save_published_configs(name, tmp_path)
    model_class = qwen_vl.model_class(kind)
    with torch.device("meta"):
        oracle = model_class(model_class.config_class.from_pretrained(tmp_path))
    billions = sum(weight.numel() for weight in oracle.parameters()) / 1e9
    assert billions == pytest.approx(PUBLISHED[name].billions, rel=0.01)

    checkpoint = Checkpoint(tmp_path)
    load_family_processor(checkpoint, read_model_config(checkpoint))
    assert not unread_tensors(tmp_path, dict(oracle.named_parameters()))
    assert checkpoint.unknown_keys() == {}


def test_an_image_over_the_steps_budget_runs_in_linear_memory(built):
    """Its 16,384 patches would make an attention matrix of 1 GiB for each head."""
    family = built("qwen3_vl")
    overrides = {"text_config": {"max_position_embeddings": 8192}}
    prompt = family.expected[1].prompt | {
        "mm_processor_kwargs": {"min_pixels": 4096 * 64, "max_pixels": 4200 * 64}
    }
    with LLM(family.folder, dtype="float32", hf_overrides=overrides) as llm:
        kernels = runner_of(llm)._kernels
        sizes = []
        empty = kernels._empty
        kernels._empty = lambda *shape: (sizes.append(torch.Size(shape).numel()), empty(*shape))[1]
        (output,) = llm.generate(prompt, family.expected[1].params)
    assert output.error is None and output.num_image_tokens >= 4096
    assert max(sizes) == 4 * output.num_image_tokens * 3 * 32  # the patches' q, k and v


def resident_bytes(key):
    return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_the_estimate_covers_the_peak_of_a_large_image(tmp_path):
    """The widths have the proportions of Qwen3-VL-2B's."""
    tower = {"hidden_size": 256, "intermediate_size": 1024, "deepstack_visual_indexes": [0, 1, 2]}
    qwen_vl.save_tiny_checkpoint(tmp_path, "qwen3_vl", vision_config=tower, hidden_size=512)
    options = EngineOptions.parse({"model": tmp_path, "device": "cpu"})
    estimate = NativeMemoryEstimator(Checkpoint(tmp_path)).step_bytes(
        options, Hardware.assuming_idle(options), TPGroup(), StepSize(1, 1, item_tiles=16)
    )
    with LLM(tmp_path, device="cpu") as llm:
        runner = runner_of(llm)
        for slot, side in enumerate((4, 64)):  # the first is a warm-up
            pixels = np.ones((8 * side, 8 * side, 3), np.uint8)
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before = resident_bytes("VmRSS")
            with torch.inference_mode():
                runner._run_tower(Step([], encode={slot: pixels}, item_rows={slot: side**2}))
        assert resident_bytes("VmHWM") - before <= estimate
