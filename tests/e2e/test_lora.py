"""LoRA adapters against PEFT, in mixed batches, and the adapters that are refused."""

import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from foveate import LLM, LoRARequest, ModelError, RequestError
from foveate.models.files import resolve_files
from foveate.models.footprint import bytes_held
from foveate.models.kernels.cases.suite import Sizes, error_of, kernel_cases
from foveate.models.kernels.cpu.ops import CpuKernels, instruction_sets
from foveate.workers.config.options import EngineOptions
from foveate.workers.memory.hardware import Hardware
from foveate.workers.plan_report import PlanReport
from foveate.workers.startup import with_backend
from tests.support.answers import assert_same_answer, check_alone, greedy, predicting
from tests.support.checkpoints import qwen_vl
from tests.support.checkpoints.built import BUILDERS, questions
from tests.support.checkpoints.idefics3 import Case, Reference
from tests.support.checkpoints.lora import check_interleaved, save_adapter, two_adapters
from tests.support.checkpoints.quantized import QuantizedCheckpoints
from tests.support.checkpoints.recipes import CARRIED, draw_weights, load_cases, materialize
from tests.support.gpu import (
    overlapping_llm,
    runner_of,
)
from tests.support.pictures import photograph
from tests.workers.runner.test_step_graphs import kinds_of, llm_with_graphs


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, dtype="float32", enable_lora=True) as llm:
        yield llm


@pytest.fixture
def own(adapters, tmp_path):
    return shutil.copytree(adapters["decoder"].folder, tmp_path / "own")


def ask(llm, case, folder):
    return llm.generate(case.prompt, case.params, lora_request=LoRARequest("own", 1, folder))[0]


def edit_config(folder, **values):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_two_adapters_and_the_base_in_one_batch_with_cold_and_warm_caches(
    llm, tiny_cases, adapters
):
    first = check_interleaved(llm, tiny_cases[:1], adapters)
    assert [output.num_cached_tokens for output in first] == [0, 0, 0]
    check_interleaved(llm, tiny_cases, adapters)
    # An adapter that leaves the tower alone shares the base model's tiles.
    items = [llm._engine.processor(case.prompt, 1).items for case in tiny_cases]
    tiles = len({item.key for own in items for item in own})
    assert llm._engine.stats().values["encoder_tiles"] == 2 * tiles
    warm = check_interleaved(llm, tiny_cases, adapters)
    assert all(output.num_cached_tokens for output in warm)


def test_one_slot_small_steps_and_preemption(tiny, tiny_cases, adapters):
    small = {"max_num_batched_tokens": 23, "kv_cache_memory_bytes": 70_000, "max_model_len": 256}
    with overlapping_llm(tiny, dtype="float32", enable_lora=True, max_loras=1, **small) as llm:
        check_interleaved(llm, tiny_cases, adapters)


def test_under_graphs_and_with_drafts(tiny, tiny_cases, adapters):
    drafts = {"num_speculative_tokens": 3}  # the graphs have four rows
    with llm_with_graphs(tiny, enable_lora=True, speculative_config=drafts) as llm:
        kinds = kinds_of(runner_of(llm)).values()
        for graphs in kinds:
            graphs.replay = mock.Mock(wraps=graphs.replay)
        check_interleaved(llm, tiny_cases, adapters)
        assert all(graphs.replay.called for graphs in kinds)
        tuned = adapters["decoder"]
        case = tuned.cases[0]
        params = greedy(len(case.token_ids), logprobs=1, prediction="the tokens")
        with predicting(llm, case.token_ids):
            case.check(llm.generate(case.prompt, params, lora_request=tuned.request)[0])
        assert llm._engine.stats().values["spec_decode_num_accepted_tokens"]


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize(("rank", "matrix"), [(1, (3, 5)), (11, (70, 37)), (64, (288, 200))])
def test_the_cpu_kernel(instruction_set, rank, matrix):
    sizes = Sizes(hidden=1, heads=1, kv_heads=1, head_size=2, lora_rank=rank, stacked_matrix=matrix)
    kernels = CpuKernels(3, instruction_set)
    cases = [case for case in kernel_cases(sizes) if case.kernel == "add_lora"]
    assert max(error_of(case, kernels, sizes) for case in cases) < 1e-5


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name != "qwen2_5_vl"))
        for name in BUILDERS
        if name != "internvl" and "moe" not in name  # PEFT has no class, or adapts the experts
    ],
)
def test_other_families(built, name, tmp_path):
    base = built(name)
    tuned = two_adapters(lambda: BUILDERS[name][1](base.folder), tmp_path, base.cases[:2], 4)
    with LLM(base.folder, dtype="float32", enable_lora=True) as llm:
        check_interleaved(llm, base.expected[:2], tuned)


@pytest.mark.parametrize("name", ["gptq-act-order", pytest.param("w4a16", marks=pytest.mark.slow)])
def test_over_a_quantized_base(name, tmp_path):
    checkpoints = QuantizedCheckpoints(tmp_path)
    base = checkpoints.built(name)
    unpacked = checkpoints.folders(name)[1]
    tuned = two_adapters(lambda: qwen_vl.reference(unpacked), tmp_path, questions()[:2], 4)
    with LLM(base.folder, dtype="float32", enable_lora=True) as llm:
        check_interleaved(llm, base.expected, tuned)


def test_fused_modules_a_skipped_block_and_separators_behind_the_projector(checkpoint_of, tmp_path):
    """transformers has no Phi-3-vision, so the adapter is compared with merged weights."""
    recipe = CARRIED / "phi3_vision"
    weights = draw_weights(recipe)
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, weight in weights.items():
        if weight.ndim == 2 and ("_proj" in name or "img_projection" in name):
            a = torch.randn(4, weight.shape[1], generator=generator) / 8
            b = torch.randn(len(weight), 4, generator=generator) / 8
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            weights[name] = weight.float() + b @ a * 2
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 8}')
    case = load_cases(recipe)[0]
    params = greedy(6, logprobs=2)
    with LLM(materialize(recipe, tmp_path / "merged", weights), dtype="float32") as merged:
        (expected,) = merged.generate(case.prompt, params)
    with LLM(checkpoint_of("phi3_vision"), dtype="float32", enable_lora=True) as llm:
        request = LoRARequest("all", 1, tmp_path)
        tuned, plain = llm.generate(
            [case.prompt] * 2, [params, case.params], lora_request=[request, None]
        )
    assert_same_answer(tuned, expected)
    case.check(plain)


@pytest.mark.slow
def test_real_smolvlm(smolvlm, tmp_path):
    question = "Describe this image in detail."
    cases = [Case(question, [photograph("chelsea.png")], {"do_image_splitting": False})]
    tuned = two_adapters(lambda: Reference(smolvlm), tmp_path, cases, 12, std=0.05)
    base = [Reference(smolvlm).answer(cases[0])]
    with LLM(smolvlm, dtype="float32", enable_lora=True) as llm:
        for _ in ("cold", "warm"):
            check_interleaved(llm, base, tuned)


def test_an_adapter_as_the_model(adapters, tmp_path, caplog):
    own = shutil.copytree(adapters["everywhere"].folder, tmp_path / "own")
    (own / "chat_template.jinja").write_text("{{ messages }}")
    with LLM(own, dtype="float32") as llm:
        check_alone(llm, adapters["everywhere"].cases[:2])
        config = runner_of(llm)._model.decoder.lora.config
    assert (config.slots, config.max_rank) == (1, 11)
    assert "has its own chat_template.jinja" in caplog.text


def test_the_models_own_adapter_has_a_slot_beside_the_named_ones(adapters):
    modules = {"other": adapters["everywhere"].folder}
    options = EngineOptions.parse({"model": adapters["decoder"].folder, "lora_modules": modules})
    assert with_backend(options, resolve_files, lambda chosen, _: chosen).lora_config.slots == 2


def test_the_plan_counts_the_slots(tiny, llm):
    def planned(**values):
        options = EngineOptions.parse({"model": tiny, "dtype": "float32", **values})
        return PlanReport(options, Hardware.assuming_idle(options)).plan.weight_bytes

    held = bytes_held(runner_of(llm)._model.decoder.lora)
    assert planned(enable_lora=True) - planned() == pytest.approx(held, rel=0.01)


def test_an_adapter_is_known_by_its_content(llm, adapters, own):
    adapters["decoder"].cases[0].check(ask(llm, adapters["decoder"].cases[0], own))
    shutil.copytree(
        adapters["everywhere"].folder, own, dirs_exist_ok=True, copy_function=shutil.copy
    )
    case = adapters["everywhere"].cases[0]
    case.check(ask(llm, case, own))
    edit_config(own, lora_alpha=4)
    assert ask(llm, case, own).num_cached_tokens == 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "use_dora .* cannot apply DoRA: merge"),
        ({"modules_to_save": ["connector"]}, "modules_to_save .* merge"),
        ({"bias": "all"}, "bias .* is 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights .* is 'pissa'"),
        ({"target_modules": ["embed_tokens"]}, "lora_embedding_A, which is not a LoRA matrix"),
        ({"target_modules": ["patch_embedding"]}, "patch_embedding is not a linear layer"),
        ({"r": 17}, "rank is 17, and max_lora_rank is 16"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(
    llm, tiny, tiny_cases, config, message, tmp_path
):
    save_adapter(Reference(tiny).model, tmp_path, **{"target_modules": ["q_proj"], **config})
    case = tiny_cases[0]
    requests = [LoRARequest("bad", 1, tmp_path), None]
    refused, answered = llm.generate([case.prompt] * 2, case.params, lora_request=requests)
    assert refused.outputs[0].finish_reason == "error"
    with pytest.raises(RequestError, match=message):
        ask(llm, case, tmp_path)
    case.check(answered)


def test_damaged_and_foreign_adapters(llm, tiny, tiny_llm, tiny_cases, own):
    def refused(message):
        with pytest.raises(RequestError, match=message):
            ask(llm, tiny_cases[0], own)

    with pytest.raises(RequestError, match="enable_lora=True"):
        ask(tiny_llm, tiny_cases[0], own)
    path = own / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file({name.replace("layers.1.", "layers.9."): t for name, t in tensors.items()}, path)
    refused(r"adapts .*layers\.9\..* not a layer of this model")
    save_file({n: t.repeat(1, 2) if "_A" in n else t for n, t in tensors.items()}, path)
    refused("x 96, and this model's is .* x 48")
    save_file({name: tensor / 0 for name, tensor in tensors.items()}, path)
    refused("NaN or infinity")
    path.write_bytes(path.read_bytes()[:100])
    refused("Cannot read")
    with pytest.raises(ModelError, match=r"The adapter mine cannot be applied. Cannot read"):
        LLM(tiny, lora_modules={"mine": own})
    path.unlink()
    refused("has no adapter_model.safetensors")
    edit_config(own, peft_type="IA3")
    refused("peft_type .* is 'IA3'")


def test_lora_modules_as_vllm_writes_them():
    entries = ["a=org/one", '{"name": "b", "path": "./x=y", "base_model_name": "m"}']
    assert EngineOptions(lora_modules=entries).lora_modules == {"a": "org/one", "b": "./x=y"}
    for bad in (["org/one"], ["a=x", "a=y"], ["a="], ["{"]):
        with pytest.raises(ValueError, match="lora_modules"):
            EngineOptions(lora_modules=bad)
