"""Qwen3.5's recurrent state, settings, checkpoint layouts and real sizes, against transformers."""

import json
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from foveate import LLM
from foveate.models.errors import ModelError, UnsupportedVariantError
from foveate.models.families.loader import read_model_config
from foveate.models.footprint import bytes_held
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.parallel import TPGroup
from foveate.processors.families.base import load_family_processor
from foveate.workers.config.options import EngineOptions
from foveate.workers.memory.estimate import NativeMemoryEstimator
from foveate.workers.memory.hardware import Hardware
from foveate.workers.memory.plan import plan_memory
from tests.e2e.test_video import check_family
from tests.support import video_cases
from tests.support.answers import check_alone, check_together, check_with_drafts, predicting
from tests.support.checkpoints import qwen_vl
from tests.support.checkpoints.built import questions
from tests.support.gpu import EagerCapturer, overlapping_llm, runner_of
from tests.support.parity import unread_tensors

_EXPERTS = {"num_experts": 256, "num_experts_per_tok": 8, "router_aux_loss_coef": 0.001}
# By name: the model type, the billions of parameters, and what differs from the config's defaults.
PUBLISHED = {
    "4B": (
        "qwen3_5",
        4.54,
        {"hidden_size": 2560, "intermediate_size": 9216, "tie_word_embeddings": True},
        {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2560},
    ),
    "35B-A3B": ("qwen3_5_moe", 35.1, _EXPERTS, {"out_hidden_size": 2048}),
}
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def family(built):
    return built("qwen3_5")


def check(folder, expected, **options):
    with LLM(folder, dtype="float32", model_impl="native", **options) as llm:
        check_together(llm, expected)


def save_published_configs(name, folder):
    kind, _, text, vision = PUBLISHED[name]
    rope = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default"}
    config = {
        "architectures": [qwen_vl.model_class(kind).__name__],
        "model_type": kind,
        "language_model_only": False,
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
        "text_config": {
            "attn_output_gate": True,
            "full_attention_interval": 4,
            "mamba_ssm_dtype": "float32",
            "max_position_embeddings": 262144,
            "mlp_only_layers": [],
            "mtp_num_hidden_layers": 1,
            "mtp_use_dedicated_embeddings": False,
            "output_gate_type": "swish",
            "partial_rotary_factor": 0.25,
            "rope_parameters": rope | {"rope_theta": 10000000, "partial_rotary_factor": 0.25},
            **text,
        },
        "vision_config": {"deepstack_visual_indexes": [], "model_type": kind, **vision},
    }
    images = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}, "patch_size": 16}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pretokenize_regex": r"\s+"}))


def test_the_comparison_notices_a_lost_state(family):
    with LLM(family.folder, dtype="float32", block_size=4) as llm:
        check_alone(llm, family.expected[1:2])
        with torch.inference_mode():
            runner_of(llm)._caches[0].memory.zero_()
        with pytest.raises(AssertionError):
            check_alone(llm, family.expected[1:2])


def test_snapshots_drafts_and_replay(family):
    with LLM(family.folder, dtype="float32", block_size=2, max_num_batched_tokens=9) as llm:
        outputs = check_alone(llm, [family.expected[n] for n in (1, 1, 2)])
        assert runner_of(llm)._model.decoder._replayer._recording is not None
        check_with_drafts(llm, family.expected)
    first, again, other_question = (output.num_cached_tokens for output in outputs)
    assert first == 0 and again >= len(outputs[1].prompt_token_ids) - 2
    assert outputs[2].num_image_tokens <= other_question < again


@pytest.mark.parametrize("name", ["qwen3_5", slow("qwen3_5_moe")])
def test_right_and_wrong_drafts_as_rows_of_a_decode_graph(built, name):
    family = built(name)
    with overlapping_llm(family.folder, dtype="float32", block_size=2) as llm:
        runner = runner_of(llm)
        runner._kernels.capturable = True
        runner.capture_graphs(16, 256, EagerCapturer())
        for case in family.expected:
            wrong = [*case.token_ids[:4], 7, *case.token_ids[5:]]
            with predicting(llm, wrong):
                params = replace(case.params, prediction="the tokens")
                case.check(llm.generate(case.prompt, params)[0])
        values = llm._engine.stats().values
    assert 0 < values["spec_decode_num_accepted_tokens"] < values["spec_decode_num_draft_tokens"]


@pytest.mark.parametrize("error", [MemoryError, RuntimeError])
def test_a_step_that_fails_after_its_layers_leaves_no_state_advanced(family, error):
    """Every third step of several sequences fails, and is retried smaller or in halves."""
    with overlapping_llm(family.folder, dtype="float32", max_num_batched_tokens=512) as llm:
        runner = runner_of(llm)
        run_decoder = runner._run_decoder
        sizes = []

        def fail_late(step, *args):
            logits = run_decoder(step, *args)
            if len(step.chunks) > 1:
                sizes.append(len(step.chunks))
                if len(sizes) % 3 == 0:
                    raise error("planted")
            return logits

        runner._run_decoder = fail_late
        check_together(llm, family.expected)
    assert len(sizes) >= 3


@pytest.mark.slow
def test_video_as_in_qwen3_vl(tmp_path):
    """transformers has one processor for both, so Qwen3-VL's recorded prompts and pixels apply."""
    video_cases.save_checkpoint("qwen3_vl", tmp_path)
    qwen_vl.save_tiny_checkpoint(tmp_path, "qwen3_5")
    reference = qwen_vl.reference(tmp_path)
    assert reference.model.config.model_type == "qwen3_5"
    check_family("qwen3_vl", tmp_path, reference, 4, max_num_batched_tokens=100)


def test_the_plan_counts_the_states_that_the_runner_allocates(family):
    settings = {"dtype": "float32", "device": "cpu", "kv_cache_memory_bytes": 2**22}
    options = EngineOptions.parse({"model": family.folder, **settings})
    estimator = NativeMemoryEstimator(Checkpoint(family.folder))
    plan = plan_memory(estimator, options, Hardware.assuming_idle(options), TPGroup())
    with LLM(family.folder, **settings) as llm:
        caches = runner_of(llm)._caches
        assert len(caches[0].memory) == llm._engine.core.scheduler.config.state_slots > 8
        planned = plan.parts["KV cache"] + plan.parts["recurrent states"]
        assert bytes_held(caches) == pytest.approx(planned, rel=0.005)


def test_stacked_experts_single_experts_and_a_draft_layer(built, tmp_path):
    family = built("qwen3_5_moe")
    folder = shutil.copytree(family.folder, tmp_path / "model")
    assert any(".experts.0." in name for name in load_file(folder / "model.safetensors"))
    tensors = dict(qwen_vl.reference(folder).model.state_dict())
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors
    tensors["mtp.fc.weight"] = torch.zeros(64, 128)
    save_file({n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors")
    check(folder, family.expected[3:4])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        # The layers by interval, a rotary size that rounds up, and one key head.
        (
            "qwen3_5",
            {
                "tied": True,
                "layer_types": None,
                "full_attention_interval": 2,
                "attention_bias": True,
                "partial_rotary_factor": 0.45,
                "linear_num_key_heads": 1,
                "linear_conv_kernel_dim": 2,
                "hidden_act": "gelu",
            },
        ),
        slow("qwen3_5", {"layer_types": ["full_attention"] * 3, "partial_rotary_factor": 1.0}),
        slow("qwen3_5", {"layer_types": ["linear_attention"] * 3, "linear_conv_kernel_dim": 7}),
        slow("qwen3_5_moe", {"num_experts_per_tok": 1, "mlp_only_layers": [1]}),
        slow(
            "qwen3_5",
            {
                "max_position_embeddings": 64,
                "rope_parameters": {
                    "rope_type": "yarn",
                    "factor": 8.0,
                    "original_max_position_embeddings": 64,
                    "partial_rotary_factor": 0.75,
                    "mrope_section": [2, 2, 2],
                },
            },
        ),
    ],
    ids=["odd", "no recurrence", "no attention", "one expert", "yarn"],
)
def test_other_settings(tmp_path, kind, settings):
    qwen_vl.save_tiny_checkpoint(tmp_path, kind, **settings)
    # transformers' cache needs a layer with attention.
    uses_cache = "full_attention" in (settings.get("layer_types") or ["full_attention"])
    expected = qwen_vl.reference(tmp_path).answer(questions()[3], 8, use_cache=uses_cache)
    check(tmp_path, [replace(expected, tolerance=1e-3)], block_size=3, max_num_batched_tokens=5)


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [
        ("attn_output_gate", False, UnsupportedVariantError),
        ("output_gate_type", "sigmoid", UnsupportedVariantError),
        ("layer_types", ["indexed_attention"] * 3, UnsupportedVariantError),
        ("linear_num_key_heads", 4, ModelError),
    ],
)
def test_what_cannot_run_is_named(family, key, value, error):
    with pytest.raises(error, match=key):
        read_model_config(Checkpoint(family.folder, {"text_config": {key: value}}))


@pytest.mark.parametrize("name", ["4B", slow("35B-A3B")])
def test_every_tensor_of_a_real_size_is_used(tmp_path, name):
    save_published_configs(name, tmp_path)
    kind, expected_billions, *_ = PUBLISHED[name]
    model_class = qwen_vl.model_class(kind)
    with torch.device("meta"):
        oracle = model_class(model_class.config_class.from_pretrained(tmp_path))
    billions = sum(weight.numel() for weight in oracle.parameters()) / 1e9
    assert billions == pytest.approx(expected_billions, rel=0.01)
    checkpoint = Checkpoint(tmp_path)
    load_family_processor(checkpoint, read_model_config(checkpoint))
    assert not unread_tensors(tmp_path, dict(oracle.named_parameters()))
    assert checkpoint.unknown_keys() == {}


def test_the_nested_names_that_fine_tuning_tools_saved(family, tmp_path):
    folder = shutil.copytree(family.folder, tmp_path / "model")
    tensors = {}
    for name, tensor in load_file(family.folder / "model.safetensors").items():
        nested = name.replace("language_model.", "language_model." * 3)
        tensors[nested.replace("model.visual.", "model.language_model.visual.")] = tensor
    save_file(tensors, folder / "model.safetensors")
    check(folder, family.expected[1:2])
