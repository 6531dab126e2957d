"""The Triton kernels on quantized weights, FP8 inputs and an FP8 cache, and what they compute."""

import logging
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from foveate import LLM, ModelError
from foveate.models import kernel_self_check
from foveate.models.families.loader import load_model, read_model_config
from foveate.models.footprint import bytes_held
from foveate.models.kernels import fp8
from foveate.models.kernels.cases import cache as cache_cases
from foveate.models.kernels.cases.suite import (
    TOLERANCES,
    Case,
    CaseInputs,
    Sizes,
    error_of,
    kernel_cases,
    relative_error,
)
from foveate.models.kernels.datatypes import LayerCache, PagedBatch, Routing
from foveate.models.kernels.quantized import INT8, QuantizedWeight, Scheme, quantize
from foveate.models.kernels.reference import Kernels
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.weights import SafetensorsFiles
from foveate.models.parallel import TPGroup
from foveate.workers.config.options import GIB, EngineOptions
from foveate.workers.memory import estimate
from foveate.workers.memory.estimate import NativeMemoryEstimator, StepSize
from foveate.workers.memory.hardware import Hardware
from foveate.workers.memory.plan import plan_memory
from tests.support.checkpoints.recipes import CARRIED
from tests.support.gpu import DEVICE, HAS_GPU, gpu_kernels, needs_triton, slow_without_gpu

pytestmark = [needs_triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

CPU = torch.device("cpu")
FP8_ARITHMETIC = Scheme("fp8", activations="fp8")
HALF = torch.bfloat16 if HAS_GPU and torch.cuda.is_bf16_supported(False) else torch.float16
ROUTING = Routing(active=2, sigmoid=True, normalised=True, scale=1)
# An odd number of inputs, and a short last group for every group size.
MATRICES = Sizes(
    hidden=1, heads=1, kv_heads=1, head_size=2, matrix=(271, 19), split_matrix=(1031, 9),
    stacked_matrix=(71, 19), experts=3, routing=ROUTING,
)  # fmt: skip
EVERY_FP8 = torch.arange(256, dtype=torch.uint8).view(fp8.FP8).float().nan_to_num()


def failures(kernels, sizes, cases):
    errors = {case: error_of(case, kernels, sizes) for case in cases}
    assert errors
    return {c[:2]: error for c, error in errors.items() if not error <= c.tolerance(kernels.dtype)}


def matmul_failures(scheme, capability, rows):
    sizes = replace(MATRICES, schemes={scheme}, rows=rows)
    cases = [case for case in kernel_cases(sizes) if case.label.startswith(scheme.weights)]
    return failures(gpu_kernels(HALF, capability=capability), sizes, cases)


SCHEMES = [
    (Scheme("int4", 128), 80),
    (Scheme("int4", 48), 80),
    (Scheme("fp8", 128), 80),
    (FP8_ARITHMETIC, 90),
]
MORE_SCHEMES = [
    (Scheme("int4"), 80),
    (Scheme("int4", 512), 90),
    (Scheme("int4", 32), 75),
    (Scheme("int8", 16), 80),
    (Scheme("int8", activations="int8"), 80),
    (Scheme("fp8"), 90),
    (FP8_ARITHMETIC, 80),
    (Scheme("fp8", 96, "fp8"), 89),
    (Scheme("fp8", 16, "fp8"), 90),
]


@pytest.mark.parametrize(("scheme", "capability"), SCHEMES, ids=str)
def test_a_scheme_in_dense_split_and_expert_products(scheme, capability):
    assert matmul_failures(scheme, capability, rows=(3,)) == {}


@pytest.mark.parametrize(
    ("scheme", "capability"),
    [pytest.param(*case, marks=slow_without_gpu) for case in SCHEMES + MORE_SCHEMES],
    ids=str,
)
def test_every_scheme_on_every_size_of_tile(scheme, capability):
    assert matmul_failures(scheme, capability, rows=(3, 70, 300)) == {}


def test_a_narrow_product_is_split_and_gives_the_same_bits_each_time():
    from foveate.models.kernels.gpu import matmul

    kernels = gpu_kernels(HALF)
    make = CaseInputs(kernels, HALF)
    x = make.normal(2, 2048)
    matrix = make.matrix(8, 2048, scheme=INT8)
    with mock.patch.object(matmul, "activate", wraps=matmul.activate) as add_parts:
        assert torch.equal(kernels.linear(x, matrix), kernels.linear(x, matrix))
    assert add_parts.call_args.args[0].shape == (4, 2, 8)


@pytest.mark.parametrize("capability", [80, 90])
def test_every_fp8_weight_is_widened_exactly(capability):
    kernels = gpu_kernels(torch.float16, capability=capability)
    weight = QuantizedWeight(Scheme("fp8"), 1, EVERY_FP8.to(fp8.FP8)[:, None], torch.ones(256, 1))
    one = torch.ones(1, 1, dtype=torch.float16, device=DEVICE)
    assert kernels.linear(one, kernels.pack(weight))[0].tolist() == EVERY_FP8.tolist()


def test_the_cache_rounds_to_the_nearest_fp8_and_saturates():
    """Every FP8 number, every midpoint between two, and the floats beside each midpoint."""
    numbers = EVERY_FP8.unique()
    middles = (numbers[1:] + numbers[:-1]) / 2
    inside = torch.cat([numbers, middles, *(middles.nextafter(middles + n) for n in (-1, 1))])
    outside = torch.tensor([449, 465, -1e4, torch.inf])
    values = functional.pad(torch.cat([outside, inside]), (0, 1024))[:1024]
    expected = torch.cat([448 * outside.sign(), values[len(outside) :].to(fp8.FP8).float()])
    for kernels in (gpu_kernels(torch.float32), Kernels(CPU, torch.float32)):
        pages = torch.zeros(2, 1, 1, 1, 1024).to(fp8.FP8).to(kernels.device)
        qkv = functional.pad(values, (2048, 0))[None].to(kernels.device)
        cos = qkv.new_ones(1, 512)
        kernels.rotate_and_cache(qkv, cos, cos, LayerCache(*pages), cos.new_zeros(1).long())
        assert pages[1].float().flatten().tolist() == expected.tolist()


def test_fp8_arithmetic_has_a_scale_for_each_token():
    """The expected value is from torch's own FP8 product."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(3, 64, generator=generator) * torch.tensor([[1e-3], [1], [1e3]])
    weight = quantize(torch.randn(16, 64, generator=generator), FP8_ARITHMETIC, CPU)
    scales = x.abs().amax(1, keepdim=True) / 448
    one = torch.ones(())
    rounded = (x / scales).to(fp8.FP8)
    product = torch._scaled_mm(rounded, weight.values.T, one, one, out_dtype=torch.float32)
    expected = product * scales * weight.scales.T
    widening = Kernels(CPU, torch.float32)
    assert relative_error(widening.linear(x, widening.pack(weight)), expected) > 1e-2
    reference = Kernels(CPU, torch.float32, has_fp8_arithmetic=True)
    for kernels in (reference, gpu_kernels(torch.float32, capability=90)):
        if kernels.has_fp8_arithmetic:
            result = kernels.linear(x.to(kernels.device), kernels.pack(weight))
            assert relative_error(result, expected) < (2**-7 if result.is_cuda else 1e-5)


def test_a_row_of_zeros_or_nan_in_fp8_arithmetic_affects_no_other():
    kernels = gpu_kernels(HALF, capability=90)
    make = CaseInputs(kernels, HALF)
    x = make.normal(3, 64)
    x[0] = 0
    x[1, 5] = torch.nan
    zeros, faulty, other = kernels.linear(x, make.matrix(8, 64, scheme=FP8_ARITHMETIC))
    assert not zeros.any() and faulty.isnan().all() and other.isfinite().all()


GROUPED = Sizes(hidden=1, heads=4, kv_heads=2, head_size=48, unrotated_size=36, head_norm=True)
LATENT = Sizes(hidden=1, heads=2, kv_heads=1, head_size=40, latent_size=32, expanded_sizes=(8, 12))


@pytest.mark.parametrize(
    ("sizes", "capability"),
    [
        (GROUPED, 90),
        (LATENT, 80),
        pytest.param(GROUPED, 80, marks=slow_without_gpu),
        pytest.param(LATENT, 90, marks=slow_without_gpu),
    ],
)
def test_an_fp8_cache(sizes, capability):
    sizes = replace(sizes, fp8_cache=True, context=140)
    kernels = gpu_kernels(HALF, capability=capability)
    assert failures(kernels, sizes, cache_cases.cache_cases(sizes)) == {}


def test_a_partial_rotation_leaves_the_rest_of_a_head():
    sizes = replace(GROUPED, head_norm=False)
    (case, *_) = cache_cases.cache_cases(sizes)
    assert error_of(case, gpu_kernels(HALF), sizes) <= TOLERANCES[HALF]
    qkv = torch.arange(18.0)[None]
    cache = LayerCache(*torch.zeros(2, 1, 1, 1, 6))
    quarter_turn = torch.zeros(1, 1), torch.ones(1, 1)
    queries = Kernels(CPU, qkv.dtype).rotate_and_cache(qkv, *quarter_turn, cache, torch.tensor([0]))
    assert queries.flatten().tolist() == [-1, 0, 2, 3, 4, 5]
    assert cache.keys.flatten().tolist() == [-7, 6, 8, 9, 10, 11]


def test_expanded_prefill_equals_attention_over_all_expanded_keys():
    """With a prefix and without, a token that decodes, and the empty sequences that pad a graph."""
    spans = [(9, 150), (7, 7), (1, 20), (1, 1), (0, 0), (0, 0)]
    reference = CaseInputs(Kernels(CPU, torch.float32), torch.float32)
    _, cache, batch = cache_cases.paged_inputs(spans, reference, LATENT)
    nope, rotary = reference.normal(18, 2, 16).split(8, -1)
    into_keys, into_values = (reference.random(2, size, 32, std=0.2) for size in (8, 12))

    def per_head(latents, matrices):
        return torch.einsum("tl,hdl->thd", latents, matrices)

    expected = []
    for table, (start, end, length) in zip(batch.block_tables[:4], batch.spans, strict=False):
        latents, rotary_keys = cache.keys[table].flatten(0, 2)[:length].split(32, -1)
        keys = torch.cat([per_head(latents, into_keys), rotary_keys[:, None].expand(-1, 2, -1)], -1)
        parts = (torch.cat([nope, rotary], -1)[start:end], keys, per_head(latents, into_values))
        mask = torch.arange(length) < batch.key_ends[start:end, None]
        attended = functional.scaled_dot_product_attention(
            *(part.transpose(0, 1) for part in parts), mask
        )
        expected.append(attended.transpose(0, 1).flatten(1))

    absorbed = torch.cat([torch.einsum("thd,hdl->thl", nope, into_keys), rotary], -1)
    new = cache.values.flatten(0, 2)[batch.slots]
    expanded = per_head(new, torch.cat([into_keys, into_values], 1))
    for kernels in (reference.kernels, gpu_kernels(torch.float32, processors=32)):
        up = partial(torch.Tensor.to, device=kernels.device)
        keys = up(cache.keys)
        names = ("slots", "query_starts", "lengths", "block_tables", "key_ends")
        paged = LayerCache(keys, keys[..., :32]), PagedBatch(*(up(vars(batch)[n]) for n in names))
        prefix = kernels.prefix_attention(up(absorbed), *paged, 0.25)
        values = torch.einsum("thl,hdl->thd", prefix.values, up(into_values))
        inputs = (up(nope), up(rotary), up(expanded), prefix._replace(values=values))
        result = kernels.expanded_attention(*inputs, *paged, 0.25)
        assert_close(result.cpu(), torch.cat(expected), atol=1e-4, rtol=0)


def test_the_self_check_covers_the_models_schemes_and_cache(caplog):
    config = read_model_config(Checkpoint(CARRIED / "deepseek_vl2/checkpoint"))
    kernels = gpu_kernels(HALF)
    kernels.kv_dtype = fp8.FP8

    def error_in(case, _kernels, sizes):
        assert sizes.fp8_cache and "int8" not in case.label
        return float(case.label.startswith("int4 in groups of 32") or "expanded" in case.kernel)

    with mock.patch.object(kernel_self_check, "error_of", error_in), caplog.at_level(logging.WARN):
        kernel_self_check.check_kernels(kernels, config, TPGroup(), 16, [Scheme("int4", 32)])
    assert kernels.name == "Triton (but torch's linear, mix_experts, expanded_attention)"
    assert "linear (int4 in groups of 32" in caplog.text and not kernels.capturable
    case = Case("expanded_attention", "", partial(cache_cases.expanded_attention, [(3, 5)]))
    assert failures(kernels, LATENT, [case]) == {}  # the replacement can be called


@pytest.mark.parametrize("name", ["phi35_vision", "deepseek_vl2"])
def test_the_plan_counts_one_byte_for_each_cached_number(name):
    estimator = NativeMemoryEstimator(Checkpoint(CARRIED / name / "checkpoint"))
    plain, halved = (
        plan_memory(
            estimator, EngineOptions(kv_cache_dtype=dtype), Hardware.gpu(GIB * 8), TPGroup()
        )
        for dtype in ("auto", "fp8")
    )
    kernels = Kernels(CPU, torch.bfloat16)
    kernels.kv_dtype = fp8.FP8
    caches = [
        s.allocate_cache(kernels, TPGroup(), 1, 1) for s in estimator.config.decoder.attention
    ]
    storages = {part.untyped_storage() for cache in caches for part in (cache.keys, cache.values)}
    assert halved.kv_bytes_per_token == sum(storage.nbytes() for storage in storages)
    assert halved.blocks == pytest.approx(2 * plain.blocks, rel=1e-3)


def test_the_plan_counts_the_matrix_that_expands_latents(checkpoint_of):
    estimator = NativeMemoryEstimator(Checkpoint(checkpoint_of("deepseek_vl2")))
    source = SafetensorsFiles(estimator.checkpoint.weight_paths())
    held = []
    for expands in (False, True):
        kernels = Kernels(CPU, torch.bfloat16, expands_latents=expands)
        held.append(bytes_held(load_model(estimator.config, source, kernels, TPGroup())))
    planned = partial(
        estimator.step_bytes, EngineOptions(), Hardware.gpu(GIB), TPGroup(), StepSize(1, 1)
    )
    with mock.patch.object(estimate, "_expansion_size", return_value=0):
        without = planned()
    assert planned() - without == held[1] - held[0] > 0


def test_a_cpu_refuses_an_fp8_cache(checkpoint_of):
    with pytest.raises(ModelError, match="kv_cache_dtype='fp8' needs a GPU"):
        LLM(checkpoint_of("phi35_vision"), device="cpu", kv_cache_dtype="fp8")
