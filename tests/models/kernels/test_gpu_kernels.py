"""Each Triton kernel against its torch reference, and the self-check that does so at startup.

The interpreter has no bfloat16 arithmetic, so that type runs only on a GPU.
"""

import logging
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from foveate.models.families.loader import read_model_config
from foveate.models.kernel_self_check import (
    check_int8_linear,
    check_kernels,
    replace_faulty,
    sizes_of,
)
from foveate.models.kernels import selection
from foveate.models.kernels.cases import cache as cache_cases
from foveate.models.kernels.cases.inputs import DeltaSizes
from foveate.models.kernels.cases.suite import (
    TOLERANCES,
    Case,
    Sizes,
    error_of,
    kernel_cases,
    relative_error,
)
from foveate.models.kernels.quantized import INT8, QuantizedWeight
from foveate.models.kernels.reference import Kernels, LayerCache, PagedBatch, Routing
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.parallel import TPGroup
from tests.support.checkpoints.recipes import CARRIED, SHARED, needs_shared
from tests.support.gpu import (
    DEVICE,
    HAS_GPU,
    REAL_SIZES,
    gpu_kernels,
    needs_triton,
    slow_without_gpu,
)

pytestmark = [needs_triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

REFERENCE = Kernels(torch.device("cpu"), torch.float32)
ROUTING = Routing(active=2, sigmoid=True, normalised=True, scale=2.5)
ODD = {"hidden": 100, "tower_width": 72, "matrix": (270, 37), "stacked_matrix": (70, 37)}
GROUPED = Sizes(heads=6, kv_heads=2, head_size=96, block_size=7, context=300, **ODD)
GROUPED = replace(GROUPED, head_norm=True, tower_rope=True, schemes={INT8}, split_matrix=(1030, 9))
GROUPED = replace(GROUPED, delta=DeltaSizes(4, 2, 12, 35, 3), lora_rank=5)
LATENT = Sizes(
    heads=3, kv_heads=1, head_size=576, latent_size=512, context=150, rows=(3, 70), **ODD
)
MIXTURE = replace(LATENT, experts=3, routing=ROUTING, expanded_sizes=(24, 20))
HALF = torch.bfloat16 if HAS_GPU and torch.cuda.is_bf16_supported(False) else torch.float16


def assert_agrees(kernels, sizes, chosen=None):
    errors = {case: error_of(case, kernels, sizes) for case in chosen or kernel_cases(sizes)}
    assert errors
    assert {t[:2]: e for t, e in errors.items() if not e <= t.tolerance(kernels.dtype)} == {}


def only(kernel, sizes):
    return [case for case in kernel_cases(sizes) if case.kernel == kernel]


@pytest.mark.parametrize("sizes", [GROUPED, MIXTURE], ids=["grouped-int8", "latent-experts"])
@pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.float32, marks=slow_without_gpu)], ids=str
)
def test_every_kernel_on_odd_shapes(sizes, dtype):
    assert_agrees(gpu_kernels(dtype), sizes)


def test_no_kernel_goes_without_a_case():
    implemented = {name for name in vars(type(gpu_kernels(HALF))) if not name.startswith("_")}
    assert implemented == {
        case.kernel for sizes in (GROUPED, MIXTURE) for case in kernel_cases(sizes)
    }


@pytest.mark.parametrize("name", [pytest.param(n, marks=slow_without_gpu) for n in REAL_SIZES])
def test_attention_and_norms_at_the_real_sizes(name):
    sizes = replace(REAL_SIZES[name], context=3000 if HAS_GPU else 300)
    sizes = replace(sizes, lora_rank=64 if name == "h2ovl_2b" else 0)
    chosen = [t for t in kernel_cases(sizes) if t.kernel not in ("linear", "mix_experts")]
    assert_agrees(gpu_kernels(HALF, processors=32), sizes, chosen)


@pytest.mark.parametrize("int8", [pytest.param(n, marks=slow_without_gpu) for n in (False, True)])
def test_matmuls_on_every_size_of_tile(int8):
    real = replace(
        REAL_SIZES["deepseek_vl2_small"], matrix=(3072, 8192), stacked_matrix=(1280, 896)
    )
    sizes = replace(real if HAS_GPU else MIXTURE, schemes={INT8} if int8 else (), rows=(3, 70, 300))
    if HAS_GPU:
        sizes = replace(sizes, experts=16)  # the reference runs on the CPU
    assert_agrees(gpu_kernels(HALF), sizes, only("linear", sizes) + only("mix_experts", sizes))


@pytest.mark.slow
def test_a_card_before_ampere():
    for sizes in (GROUPED, replace(MIXTURE, schemes={INT8})):
        assert_agrees(gpu_kernels(torch.float16, capability=75), sizes)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "latent", "spans"),
    [
        # A tile whose first rows see no key of its last split, and lengths at a split's edge.
        (1, 1, 64, None, [(12, 262), (1, 128), (1, 129)]),
        (20, 1, 40, 24, [(1, 140), (1, 3)]),  # more heads than a tile has rows
        (7, 1, 8, None, [(1, 9), (19, 19), (1, 1), (37, 40), (2, 3)]),  # tiles end amid a token
        (2, 1, 80, None, [(3, 20)]),
        (2, 2, 128, None, [(1, 70)]),
    ],
)
def test_attention_at_its_edges(heads, kv_heads, size, latent, spans):
    sizes = Sizes(hidden=1, heads=heads, kv_heads=kv_heads, head_size=size, latent_size=latent)
    case = Case("paged_attention", "", partial(cache_cases.paged_attention, spans))
    assert_agrees(gpu_kernels(torch.float16, processors=12), sizes, [case])


@pytest.mark.parametrize("window", [1, 20, 150])
def test_attention_in_a_window(window):
    """Windows that start inside a block, cover several splits, and are longer than a sequence."""
    sizes = Sizes(hidden=1, heads=2, kv_heads=1, head_size=24)
    spans = [(1, 400), (1, 3), (45, 330), (30, 30)]
    case = Case("paged_attention", "", partial(cache_cases.paged_attention, spans, window=window))
    assert_agrees(gpu_kernels(torch.float16, processors=12), sizes, [case])


def test_blocks_beyond_32_bit_offsets():
    """Only the last block's pages are ever touched."""
    blocks = 2**31 // (16 * 64) + 2
    kernels = gpu_kernels(torch.float16)
    pages = torch.empty(blocks, 1, 16, 64, dtype=torch.float16, device=DEVICE)
    qkv = torch.randn(3, 3 * 64).half()
    angles = torch.randn(3, 32)
    results = []
    for backend, keys in ((kernels, pages), (REFERENCE, torch.empty(2, 1, 16, 64))):
        last = len(keys) - 2  # the values are the next block
        indices = ([last * 16 + n for n in range(3)], [0, 3], [3], [[last]], [1, 2, 3])
        batch = PagedBatch(*(torch.tensor(values, device=backend.device) for values in indices))
        cache = LayerCache(keys[:-1], keys[1:])
        inputs = (
            x.half().to(backend.device, backend.dtype) for x in (qkv, angles.cos(), angles.sin())
        )
        queries = backend.rotate_and_cache(*inputs, cache, batch.slots)
        results.append(backend.paged_attention(queries, cache, batch, 0.125))
    assert relative_error(*results) <= TOLERANCES[torch.float16]


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "quick_gelu"])
def test_activations_over_their_whole_range(activation):
    extremes = torch.tensor([-1e9, -3e4, -200, 200, 3e4, 1e9, torch.nan])
    x = torch.cat([torch.linspace(-30, 30, 601), extremes])[:, None]
    got, expected = (
        k.linear(x.to(k.device), k.pack(torch.ones(1, 1)), activation).cpu()
        for k in (gpu_kernels(torch.float32), REFERENCE)
    )
    assert_close(got, expected, atol=2e-6, rtol=1e-6, equal_nan=True)


def test_int8_sums_that_would_overflow_float16_before_their_scale():
    kernels = gpu_kernels(torch.float16)
    values = torch.full((2, 64), 127, dtype=torch.int8)
    weight = QuantizedWeight(INT8, 64, values, torch.full((2, 1), 2.0**-10))
    matrix = kernels.pack(weight, torch.tensor([0.0, 8.0]))
    x = torch.full((1, 64), 1024.0, dtype=torch.float16, device=DEVICE)
    assert kernels.linear(x, matrix).tolist() == [[64 * 127, 64 * 127 + 8]]


@pytest.mark.parametrize("sigmoid", [False, True])
def test_a_token_with_nan_gets_valid_experts_and_affects_no_other(sigmoid):
    logits = torch.randn(3, 5)
    routing = replace(ROUTING, sigmoid=sigmoid, normalised=sigmoid)
    logits[1] = torch.nan
    chosen, weights = gpu_kernels(HALF).route(logits.to(DEVICE), None, routing)
    assert len(set(chosen[1].tolist()) & set(range(5))) == 2 and weights[1].isnan().all()
    assert_close(
        (chosen[::2].cpu(), weights[::2].cpu()), REFERENCE.route(logits[::2], None, routing)
    )


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_image_that_overflows_affects_no_other(value):
    """All three images and the padding share a tile."""
    lengths = [8, 12, 8, 1, 1]
    reach = torch.tensor([(n, length - 1 - n) for length in lengths for n in range(length)])
    qkv = torch.randn(len(reach), 3 * 24).to(HALF)
    qkv[10, 2 * 24 :] = value
    result = gpu_kernels(HALF).segment_attention(qkv.to(DEVICE), reach.to(DEVICE), 1).cpu()
    assert not result[8:20].isfinite().any()
    others = [*range(8), *range(20, 30)]
    expected = REFERENCE.packed_attention(qkv[others].float(), [8, 8, 1, 1], 1)
    assert relative_error(result[others], expected) <= TOLERANCES[HALF]


def test_the_sort_by_expert_is_stable_across_its_passes():
    from foveate.models.kernels.gpu.experts import sort_by_expert

    chosen = torch.randint(3, (700, 3), generator=torch.Generator().manual_seed(0)) * 2
    groups = sort_by_expert(chosen.to(DEVICE), 6)
    assert groups.order.tolist() == chosen.flatten().argsort(stable=True).tolist()
    assert groups.ends.tolist() == chosen.flatten().bincount(minlength=6).cumsum(0).tolist()


def off_by_a_twentieth(kernel):
    return lambda *args, **kwargs: kernel(*args, **kwargs) * 1.05


def broken(_):
    def launch(*_):
        raise RuntimeError("out of resource: shared memory")

    return launch


@pytest.mark.parametrize(
    ("name", "corrupt", "words", "capturable"),
    [
        ("rms_norm", off_by_a_twentieth, "is off by 0.0", True),
        ("layer_norm", lambda kernel: lambda *a: kernel(*a) * torch.nan, "is off by inf", True),
        ("paged_attention", broken, "raised RuntimeError: out of resource", False),
    ],
)
def test_the_self_check_names_a_faulty_kernel_and_uses_its_reference(
    caplog, name, corrupt, words, capturable
):
    kernels = gpu_kernels(HALF)
    setattr(kernels, name, corrupt(getattr(kernels, name)))
    chosen = [*only(name, GROUPED), *only("rotate_and_cache", GROUPED)]
    with caplog.at_level(logging.WARNING):
        replace_faulty(kernels, GROUPED, chosen)
    (record,) = caplog.records
    assert f"the GPU kernel {name} " in record.message and words in record.message
    assert (kernels.name, kernels.capturable) == (f"Triton (but torch's {name})", capturable)
    assert_agrees(kernels, GROUPED, chosen)


@pytest.mark.parametrize("dtype", [pytest.param(torch.float16, marks=slow_without_gpu)], ids=str)
def test_the_whole_self_check_replaces_only_what_is_faulty(dtype):
    config = read_model_config(Checkpoint(CARRIED / "h2ovl_2b/checkpoint"))
    correct = gpu_kernels(dtype)
    faulty = gpu_kernels(dtype)
    check_kernels(correct, config, TPGroup(1, 2), block_size=8)
    faulty.linear = off_by_a_twentieth(faulty.linear)
    check_int8_linear(faulty)
    assert (correct.name, faulty.name) == ("Triton", "Triton (but torch's linear)")


def test_without_triton_the_reference_runs_with_a_warning(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "foveate.models.kernels.gpu.ops", None)
    selection._warn_once.cache_clear()
    kernels = selection.select_kernels(torch.device("cuda:0"), torch.float16, 1)
    assert (kernels.name, kernels.capturable) == ("torch", False)
    assert "Triton cannot be imported" in caplog.text


@needs_shared
@pytest.mark.parametrize(
    "name", sorted(REAL_SIZES.keys() - {"smolvlm", "qwen3_vl_2b", "qwen3_5_4b"})
)
def test_the_real_sizes_are_the_publishers(name):
    (folder,) = [*SHARED.glob(f"{name}/published"), *SHARED.glob(f"*/published/{name}")]
    assert sizes_of(read_model_config(Checkpoint(folder)), TPGroup()) == REAL_SIZES[name]
