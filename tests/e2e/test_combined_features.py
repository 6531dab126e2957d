"""Quantized checkpoints and LoRA adapters on the families with windows, states or experts."""

import pytest
import torch
from safetensors.torch import save_file

from foveate import LLM, LoRARequest, RequestError
from tests.support import architectures
from tests.support.answers import check_together, greedy
from tests.support.checkpoints import gemma3, qwen_vl
from tests.support.checkpoints.built import BUILDERS, questions
from tests.support.checkpoints.lora import CONFIGS, Tuned, check_interleaved, save_adapter
from tests.support.checkpoints.quantized import RECIPES, Recipe, save_quantized

slow = pytest.mark.slow
_WIDTHS = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
_DELTA_NET = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_value_head_dim": 16}
_EXPERTS = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "num_experts": 3}
_UNQUANTIZED = ("visual", "vision_tower", "lm_head", "mlp.gate", "shared_expert_gate")


def save_packable(name, folder):
    """Every decoder matrix has sides that the packing libraries accept."""
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    if name == "gemma3":
        return gemma3.save_tiny_checkpoint(folder, **_WIDTHS, **heads)
    experts = _EXPERTS if name.endswith("moe") else {}
    return qwen_vl.save_tiny_checkpoint(folder, name, **_WIDTHS, **heads, **_DELTA_NET, **experts)


@pytest.mark.parametrize(
    ("family", "packing"),
    [
        ("qwen3_5_moe", "fp8-block"),
        pytest.param("qwen3_5_moe", "awq", marks=slow),
        pytest.param("qwen3_5", "w4a16-act-order", marks=slow),
        pytest.param("gemma3", "w4a16-asymmetric", marks=slow),
        pytest.param("gemma3", "ct-fp8", marks=slow),
    ],
)
def test_a_quantized_checkpoint(family, packing, tmp_path, caplog):
    too_narrow = ("in_proj_a", "in_proj_b") if packing in ("awq", "fp8-block") else ()
    recipe = Recipe(RECIPES[packing].packer, _UNQUANTIZED + too_narrow)
    packed, unpacked = save_quantized(save_packable(family, tmp_path / "source"), tmp_path, recipe)
    reference = BUILDERS[family][1](unpacked)
    with LLM(packed, dtype="float32") as llm:
        check_together(llm, [reference.answer(case, 4) for case in questions()[:2]])
    assert "does not use" not in caplog.text


@slow
def test_an_adapter_beside_experts_with_hits_on_recurrent_states(built, tmp_path):
    base = built("qwen3_5_moe")
    reference = qwen_vl.reference(base.folder)
    modules = r".*(_attn\.(\w+_proj|in_proj_\w+)|shared_expert\.\w+_proj|shared_expert_gate)"
    reference.model = save_adapter(reference.model, tmp_path, target_modules=modules, r=4)
    tuned = {"one": Tuned(tmp_path, [reference.answer(case, 4) for case in base.cases[:2]])}
    with LLM(base.folder, dtype="float32", enable_lora=True, block_size=4) as llm:
        check_interleaved(llm, base.expected[:2], tuned)
        warm = check_interleaved(llm, base.expected[:2], tuned)
    assert all(output.num_cached_tokens for output in warm)


@slow
def test_an_adapter_of_a_tower_that_transformers_runs(tmp_path):
    reference = architectures.build("llava_onevision", tmp_path / "model")
    case = next(case for case in architectures.questions() if case.images)
    plain = reference.answer(case, 4)
    reference.model = save_adapter(reference.model, tmp_path / "lora", **CONFIGS["everywhere"])
    tuned = {"one": Tuned(tmp_path / "lora", [reference.answer(case, 4)])}
    with LLM(tmp_path / "model", dtype="float32", enable_lora=True) as llm:
        check_interleaved(llm, [plain], tuned)


@slow
@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantization": "w8a8"}], ids=str)
def test_an_adapter_with_narrower_arithmetic(tiny, tiny_cases, adapters, options):
    """Rounding moves a logprob far less than the adapter does."""
    tuned = adapters["everywhere"]
    case = tuned.cases[0]
    token = case.token_ids[0]
    with LLM(tiny, enable_lora=True, max_logprobs=1000, **options) as llm:
        params = greedy(1, logprobs=200)
        outputs = llm.generate([case.prompt] * 2, params, lora_request=[tuned.request, None])
    ours, base = (output.outputs[0].logprobs[0][token].logprob for output in outputs)
    assert abs(ours - case.logprobs[0]) < abs(base - case.logprobs[0]) / 4


@slow
def test_the_expansion_of_latent_attention_is_refused_by_name(checkpoint_of, tmp_path):
    module = "base_model.model.language.model.layers.0.self_attn.kv_b_proj"
    tensors = {f"{module}.lora_{kind}.weight": torch.ones(8, 8) for kind in "AB"}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with (
        LLM(checkpoint_of("deepseek_vl2"), dtype="float32", enable_lora=True) as llm,
        pytest.raises(RequestError, match="kv_b_proj, which is not a layer"),
    ):
        llm.generate("Hello", greedy(1), lora_request=LoRARequest("one", 1, tmp_path))
