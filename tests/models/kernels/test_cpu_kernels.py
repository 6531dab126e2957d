"""Each C++ kernel against its torch reference, on odd shapes, for each instruction set here."""

import itertools
import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from foveate.models.kernels import _cpu, selection
from foveate.models.kernels.cpu.ops import CpuKernels, instruction_sets
from foveate.models.kernels.reference import HeadNorm, Kernels, LayerCache, PagedBatch

REFERENCE = Kernels(torch.device("cpu"), torch.float32)
CLOSE = {"atol": 2e-5, "rtol": 2e-5}
STORED = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(params=itertools.product(instruction_sets(), [1, 3]), ids=str)
def fast(request):
    torch.manual_seed(0)
    return CpuKernels(request.param[1], request.param[0])


@pytest.mark.parametrize("stored", STORED, ids=str)
def test_linear(fast, stored):
    shapes = [(1, 1, 1), (1, 577, 67), (5, 3, 130), (7, 1025, 17), (97, 33, 129), (200, 2100, 65)]
    shapes += [(47, 70, 33), (48, 1024, 64), (259, 1030, 70), (520, 9, 200)]  # the blocks' edges
    activations = itertools.cycle([None, "silu", "gelu", "gelu_tanh", "quick_gelu"])
    for (rows, inputs, outputs), gated, extras in itertools.product(shapes, *[[False, True]] * 2):
        weight = (torch.randn(outputs * (1 + gated), inputs) / inputs**0.5).to(stored)
        bias = torch.randn(len(weight)).to(stored) if extras else None
        residual = torch.randn(rows, outputs) if extras else None
        x = torch.randn(rows, inputs)
        activation = next(activations)
        got, expected = (
            k.linear(x, k.pack(weight, bias, gated), activation, residual)
            for k in (fast, REFERENCE)
        )
        assert_close(got, expected, **CLOSE)


@pytest.mark.parametrize("stored", STORED[:2], ids=str)
def test_every_finite_16_bit_weight_is_widened_exactly(fast, stored):
    weight = torch.arange(-(2**15), 2**15).to(torch.int16).view(stored)
    weight = weight[weight.isfinite()][:, None]
    assert torch.equal(fast.linear(torch.ones(1, 1), fast.pack(weight)), weight.float().T)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "quick_gelu"])
def test_activations_over_their_whole_range(fast, activation):
    extremes = torch.tensor([-1e9, -3e4, -200, 200, 3e4, 1e9, torch.nan])
    x = torch.cat([torch.linspace(-30, 30, 6001), extremes])[:, None]
    got, expected = (k.linear(x, k.pack(torch.ones(1, 1)), activation) for k in (fast, REFERENCE))
    assert_close(got, expected, atol=2e-6, rtol=1e-6, equal_nan=True)


def test_a_stack_of_matrices_with_empty_groups(fast):
    stack = torch.randn(5, 2 * 37, 19).bfloat16() / 4
    x = torch.randn(120, 19)
    ends = torch.tensor([0, 1, 1, 120, 120])
    got, expected = (
        k.linear(x, k.pack(stack, gated=True), "silu", None, ends) for k in (fast, REFERENCE)
    )
    assert_close(got, expected, **CLOSE)


def test_a_rows_result_has_the_same_bits_in_any_batch(fast):
    matrix = fast.pack(torch.randn(70, 1500).bfloat16())
    x = torch.randn(101, 1500)
    alone = torch.cat([fast.linear(row[None], matrix) for row in x])
    assert torch.equal(fast.linear(x, matrix), alone)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 7), (33, 577), (70, 1152)])
def test_norms(fast, rows, width):
    x = torch.randn(rows, width) * 3 + 5
    weight = torch.randn(width)
    bias = torch.randn(width)
    assert_close(fast.rms_norm(x, weight, 0.1), REFERENCE.rms_norm(x, weight, 0.1), **CLOSE)
    expected = REFERENCE.layer_norm(x, weight, bias, 0.1)
    assert_close(fast.layer_norm(x, weight, bias, 0.1), expected, **CLOSE)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 64), (1, 1, 2), (4, 2, 72)])
@pytest.mark.parametrize("has_norm", [False, True])
def test_rotary_and_cache_write(fast, heads, kv_heads, size, has_norm):
    norm = HeadNorm(torch.randn(size), torch.randn(size), 0.1) if has_norm else None
    qkv = torch.randn(37, (heads + 2 * kv_heads) * size)
    angles = torch.randn(37, size // 2)
    slots = torch.randperm(11 * 5)[:37]
    results = []
    for kernels in (fast, REFERENCE):
        cache = LayerCache(*torch.zeros(2, 11, kv_heads, 5, size))
        queries = kernels.rotate_and_cache(qkv, angles.cos(), angles.sin(), cache, slots, norm)
        results.append((queries, cache.keys, cache.values))
    assert_close(*results, **CLOSE)


def paged(spans, kv_heads, size, value_size, block_size, window=None):
    """Scattered blocks for (queries, length) pairs. Slots that no query sees are NaN.

    The middle third of each sequence's queries is a bidirectional span.
    """
    width = max(-(-length // block_size) for _, length in spans)
    tables = torch.randperm(len(spans) * width).view(len(spans), width)
    keys, values = (
        torch.full((tables.numel(), kv_heads, block_size, n), torch.nan) for n in (size, value_size)
    )
    key_ends = []
    for table, (count, length) in zip(tables, spans, strict=True):
        key_ends.append(torch.arange(length - count, length) + 1)
        key_ends[-1][count // 3 : 2 * count // 3] = length - count + 2 * count // 3
        at = torch.arange(max(0, length - count - window + 1) if window else 0, length)
        for pages in (keys, values):
            written = torch.randn(len(at), kv_heads, pages.shape[-1])
            pages[table[at // block_size], :, at % block_size] = written
    counts, lengths = torch.tensor(spans).T.contiguous()
    starts = torch.cat([torch.tensor([0]), counts.cumsum(0)])
    batch = PagedBatch(torch.empty(0), starts, lengths, tables, torch.cat(key_ends))
    return LayerCache(keys, values), batch


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "value_size", "block_size"),
    [
        (9, 3, 64, 64, 16),
        (2, 2, 96, 96, 7),
        (8, 2, 80, 80, 1),
        (7, 1, 72, 40, 16),
        (2, 1, 6, 3, 64),
    ],
)
@pytest.mark.parametrize("window", [None, 1, 21, 300])
def test_paged_attention(fast, heads, kv_heads, size, value_size, block_size, window):
    spans = [(1, 1), (1, 333), (2, 2), (17, 49), (130, 130), (1, 16), (91, 300), (400, 900)]
    cache, batch = paged(spans, kv_heads, size, value_size, block_size, window)
    queries = torch.randn(sum(count for count, _ in spans), heads, size) * 3
    expected = REFERENCE.paged_attention(queries, cache, batch, size**-0.5, window)
    assert_close(fast.paged_attention(queries, cache, batch, size**-0.5, window), expected, **CLOSE)


@pytest.mark.parametrize("window", [None, 1, 4])
def test_the_reference_masks_windows_and_spans_as_defined(window):
    """Six queries after five cached keys. The third and the fourth see each other."""
    cache, batch = paged([(6, 11)], 1, 4, 4, 1, window)
    queries = torch.randn(6, 1, 4)
    keys, values = (pages[batch.block_tables[0], 0, 0] for pages in (cache.keys, cache.values))
    attended = REFERENCE.paged_attention(queries, cache, batch, 1.0, window)
    for row, end in enumerate([6, 7, 9, 9, 10, 11]):
        seen = slice(max(0, 6 + row - window) if window else 0, end)
        assert_close(attended[row], (keys[seen] @ queries[row, 0]).softmax(0) @ values[seen])


@pytest.mark.parametrize(
    ("lengths", "heads", "size"),
    [
        ([1], 1, 5),
        ([49] * 3, 2, 72),
        ([577] * 2, 3, 64),
        ([1030], 1, 8),
        ([64, 64, 32, 1, 16, 700, 4], 2, 80),
    ],
)
def test_packed_attention(fast, lengths, heads, size):
    qkv = torch.randn(sum(lengths), 3 * heads * size)
    expected = REFERENCE.packed_attention(qkv, lengths, heads)
    assert_close(fast.packed_attention(qkv, lengths, heads), expected, **CLOSE)


@pytest.mark.parametrize(("heads", "size"), [(1, 2), (3, 72), (2, 80), (2, 64)])
def test_rotate_packed(fast, heads, size):
    qkv = torch.randn(70, 3 * heads * size)
    angles = torch.randn(70, size // 2)
    expected = REFERENCE.rotate_packed(qkv.clone(), angles.cos(), angles.sin())
    assert_close(fast.rotate_packed(qkv, angles.cos(), angles.sin()), expected, **CLOSE)


def test_argmax(fast):
    logits = torch.tensor([[1.0, 3, 3], [9, torch.nan, 0]])
    assert fast.argmax(logits).tolist() == REFERENCE.argmax(logits).tolist() == [1, 1]


def test_wrong_shapes_and_indices_are_refused(fast):
    matrix = fast.pack(torch.randn(2, 4, 8))
    cache, batch = paged([(2, 5)], 1, 4, 4, 4)
    queries = torch.randn(2, 1, 4)
    angles = torch.ones(1, 2)

    def attend(**changes):
        fast.paged_attention(queries, cache, replace(batch, **changes), 1.0)

    calls = {
        "shape": lambda: fast.linear(torch.randn(3, 7), matrix),
        "float32": lambda: fast.linear(torch.randn(3, 8).half(), matrix),
        "group ends": lambda: fast.linear(torch.randn(3, 8), matrix),
        "last row": lambda: fast.linear(
            torch.randn(3, 8), matrix, None, None, torch.tensor([1, 9])
        ),
        r"shape \(2, 1, 9": lambda: fast.linear(torch.randn(3, 9), replace(matrix, inputs=9)),
        "panels": lambda: fast.linear(torch.randn(3, 8), replace(matrix, outputs=999)),
        r"shape \(1, 1, 1, \d+\)": lambda: fast.linear(
            torch.randn(3, 8), replace(matrix, bias=torch.ones(1))
        ),
        "not empty": lambda: fast.rms_norm(torch.ones(2, 0), torch.ones(0), 1.0),
        "heads of an even": lambda: fast.rotate_and_cache(
            torch.randn(1, 8), angles, angles, cache, torch.tensor([0])
        ),
        "strides": lambda: fast.packed_attention(torch.randn(2, 24)[:, ::2], [2], 1),
        "from 0 to the number": lambda: fast.packed_attention(torch.randn(2, 12), [3], 1),
        "one query to one a key": lambda: fast.packed_attention(torch.randn(2, 12), [3, -1], 1),
        "key ends": lambda: attend(key_ends=torch.tensor([4, 6])),
        r"shape \(2, 2\)": lambda: fast.rotate_packed(torch.ones(2, 12), torch.ones(2, 2), angles),
        "slot lies outside": lambda: fast.rotate_and_cache(
            torch.randn(1, 12), angles, angles, cache, torch.tensor([8])
        ),
        "block lies outside": lambda: attend(block_tables=torch.tensor([[0, 2]])),
        "too short": lambda: attend(lengths=torch.tensor([9]), key_ends=torch.tensor([8, 9])),
        "query starts": lambda: attend(query_starts=torch.tensor([0, 3])),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    "calls", [[()], [(99,)], [(1, 2)], [[1]], [(1, *"abcdefg")], [(1,) * 9], 1]
)
def test_malformed_calls_are_refused(calls):
    with pytest.raises((TypeError, ValueError, SystemError)):
        _cpu.run(0, 1, calls)


def test_threads_that_call_at_once_each_get_their_own_results():
    fast = CpuKernels(4)
    weight = torch.randn(700, 40).bfloat16()
    x = torch.randn(4, 3, 40)
    matrix = fast.pack(weight)
    expected = x @ weight.float().T

    def agrees(n):
        results = (fast.linear(x[n], matrix) for _ in range(2000))
        return all(torch.allclose(result, expected[n], atol=1e-4) for result in results)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(4)))


def test_without_the_extension_the_reference_runs_with_one_warning(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "foveate.models.kernels.cpu.ops", None)
    selection._warn_once.cache_clear()
    with caplog.at_level(logging.WARNING):
        chosen = [
            selection.select_kernels(REFERENCE.device, REFERENCE.dtype, 2).name for _ in range(2)
        ]
    assert chosen == ["torch", "torch"]
    assert ["C++ compiler" in record.message for record in caplog.records] == [True]
