"""Checks of one instruction set's kernels, small enough to run on an emulator as well."""

import itertools

import torch
from torch.nn import functional
from torch.testing import assert_close

from foveate.models.kernels.cases import suite
from foveate.models.kernels.cpu import ops
from foveate.models.kernels.cpu.addresses import RESAMPLE
from foveate.models.kernels.cpu.ops import CpuKernels
from foveate.models.kernels.quantized import QuantizedWeight, Scheme, pack_int4, quantize
from foveate.models.kernels.reference import Kernels, LayerCache, PagedBatch
from foveate.models.kernels.reference_attention import rotate

CPU = torch.device("cpu")
REFERENCE = Kernels(CPU, torch.float32)
CLOSE = {"atol": 2e-5, "rtol": 2e-5}
W8A8 = Scheme("int8", None, "int8")
# Rows, inputs and outputs. They cross the edges of tiles, blocks, spans and panels.
SHAPES = [(1, 1, 1), (1, 577, 67), (2, 130, 33), (5, 1100, 17), (19, 200, 70), (103, 81, 9)]
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def products(kernels, prepare, shapes=SHAPES):
    """Yields (result, expected). `prepare` gives the weight to pack, and the same in float32."""
    activations = itertools.cycle([None, "silu", "gelu", "gelu_tanh", "quick_gelu"])
    for (rows, inputs, outputs), gated in itertools.product(shapes, [False, True]):
        stored, exact = prepare(torch.randn(outputs * (1 + gated), inputs) / inputs**0.5)
        bias = torch.randn(len(exact))
        arguments = (next(activations), torch.randn(rows, outputs))
        x = torch.randn(rows, inputs).bfloat16().float()
        yield (
            kernels.linear(x, kernels.pack(stored, bias, gated), *arguments),
            REFERENCE.linear(x, REFERENCE.pack(exact, bias, gated), *arguments),
        )


def in_scheme(scheme, scale_dtype=None):
    def prepare(weight):
        own = quantize(weight, scheme, CPU)
        scales = own.scales.to(scale_dtype or own.scales.dtype)
        own = QuantizedWeight(scheme, own.inputs, own.values, scales, own.zeros)
        return own, own.dequantize()

    return prepare


def relative_error(result, expected):
    return float((result - expected).norm() / expected.norm())


@check
def quantized_weights_give_the_float32_product(instruction_set):
    kernels = CpuKernels(3, instruction_set)
    for prepare in (
        in_scheme(Scheme("int4", 128)),
        in_scheme(Scheme("int4", 32), torch.float16),
        in_scheme(Scheme("int4", 48), torch.float32),
        in_scheme(Scheme("int4")),
        in_scheme(Scheme("int8")),
        in_scheme(Scheme("int8", 48), torch.bfloat16),
        in_scheme(Scheme("fp8", None, "fp8")),
        in_scheme(Scheme("fp8", 128), torch.float16),
    ):
        for result, expected in products(kernels, prepare):
            assert_close(result, expected, **CLOSE)


@check
def every_finite_fp8_weight_is_widened_exactly(instruction_set):
    kernels = CpuKernels(1, instruction_set)
    codes = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)
    values = codes.view(torch.float8_e4m3fn)[:, None]
    matrix = kernels.pack(QuantizedWeight(Scheme("fp8"), 1, values, torch.full((254, 1), 0.5)))
    assert torch.equal(kernels.linear(torch.ones(1, 1), matrix), values.float().T / 2)


@check
def stacks_with_empty_groups(instruction_set):
    kernels = CpuKernels(3, instruction_set)
    stack = torch.randn(5, 2 * 37, 100) * torch.rand(5, 1, 1) / 10
    x = torch.randn(120, 100)
    arguments = ("silu", None, torch.tensor([0, 1, 1, 100, 120]))
    for scheme in (Scheme("int4", 32), Scheme("fp8", 64), Scheme("int8", 16), W8A8):
        weight = quantize(stack, scheme, CPU)
        result, expected = (
            own.linear(x, own.pack(weight, gated=True), *arguments) for own in (kernels, REFERENCE)
        )
        assert relative_error(result, expected) < (0.04 if scheme.activations else 2e-6)


@check
def rounded_inputs_cost_little(instruction_set):
    kernels = CpuKernels(3, instruction_set)
    for scheme, allowed in (
        (W8A8, 0.02),
        (Scheme("int8", 64, "int8"), 0.02),
        (Scheme("int4", 32, "int8"), 0.02),
        (Scheme("int8", 32, "int16"), 2e-4),
    ):
        for result, expected in products(kernels, in_scheme(scheme)):
            assert relative_error(result, expected) < allowed


@check
def sums_do_not_saturate_at_the_extremes(instruction_set):
    """Each row is as large as a column and has its signs, which gives the largest sums there are.

    Equal magnitudes round alike, so all of a row's results are off by one small factor. A sum that
    wrapped around or saturated would stand out.
    """
    kernels = CpuKernels(1, instruction_set)
    signs = torch.randn(24, 32).sign().repeat(1, 2)
    signs[:2] = torch.tensor([[1.0], [-1.0]])
    patterns = [signs, signs * (torch.arange(64) % 4 < 2), signs * (torch.arange(64) % 32 < 2)]
    for x, largest in itertools.product(patterns, [127, 40, 3]):
        values = torch.where(x < 0, -largest - 1, x * largest).to(torch.int8)
        nibbles = pack_int4(torch.where(x < 0, 0, 15).to(torch.uint8))
        ones = torch.ones(len(x), 1)
        zeros = (torch.arange(len(x)) % 16).to(torch.uint8)[:, None]
        for weight in (
            QuantizedWeight(W8A8, 64, values, ones),
            QuantizedWeight(Scheme("int8", None, "int16"), 64, values, ones),
            QuantizedWeight(Scheme("int4"), 64, nibbles, ones, zeros),
        ):
            result = kernels.linear(x, kernels.pack(weight))
            expected = x @ weight.dequantize().T
            ratios = (result * expected).sum(1, True) / expected.square().sum(1, True)
            assert (ratios - 1).abs().max() < 0.08
            assert_close(result, expected * ratios, atol=0.01, rtol=1e-5)


@check
def a_row_does_not_depend_on_its_batch(instruction_set):
    kernels = CpuKernels(2, instruction_set)
    x = torch.randn(35, 200) * torch.logspace(-6, 6, 35)[:, None]
    x[3] = 0
    x[4, 70] = torch.nan
    x[5, 199] = torch.inf
    for scheme in (W8A8, Scheme("int4", 64), Scheme("fp8", 64)):
        matrix = kernels.pack(quantize(torch.randn(20, 200), scheme, CPU))
        together = kernels.linear(x, matrix)
        alone = torch.cat([kernels.linear(row[None], matrix) for row in x])
        assert_close(together, alone, atol=0, rtol=0, equal_nan=True)
        assert not together[3].any() and not together[4:6].isfinite().any()
        assert together[:4].isfinite().all() and together[6:].isfinite().all()


@check
def bfloat16_products(instruction_set):
    """The inputs are bfloat16 numbers, so both kinds of arithmetic must give the same product."""
    kernels = CpuKernels(3, instruction_set, bfloat16=True)
    for result, expected in products(kernels, lambda weight: (weight, weight.bfloat16().float())):
        assert_close(result, expected, **CLOSE)
    x = torch.randn(37, 40)
    names = {name: has_bfloat16 for name, *_, has_bfloat16 in ops._cpu.instruction_sets()}
    expected = x.bfloat16().float() if names[instruction_set] else x
    assert torch.equal(kernels.linear(x, kernels.pack(torch.eye(40))), expected)


@check
def attention_in_int8(instruction_set):
    kernels = CpuKernels(3, instruction_set, int8_attention=True)
    for lengths, heads, size in [([1], 1, 5), ([49, 3], 2, 72), ([64, 203], 2, 64), ([70], 1, 136)]:
        qkv = torch.randn(sum(lengths), 3, heads * size)
        offsets = torch.randn(3, heads * size) * torch.tensor([[0], [30], [30]])  # cost nothing
        qkv = (qkv + offsets).flatten(1)
        expected = REFERENCE.packed_attention(qkv, lengths, heads) - offsets[2]
        result = kernels.packed_attention(qkv, lengths, heads) - offsets[2]
        assert relative_error(result, expected) < 0.03


@check
def attention_in_int8_at_the_extremes(instruction_set):
    """Half the keys equal the queries, and have equal values. Both products are at their peak."""
    kernels = CpuKernels(1, instruction_set, int8_attention=True)
    sides = torch.tensor([1.0, -1.0]).repeat_interleave(64)[:, None]
    for pattern in (torch.ones(64), torch.randn(64).sign(), functional.pad(torch.ones(2), (0, 62))):
        qkv = torch.cat([sides * pattern * 3] * 3, dim=1)
        expected = REFERENCE.packed_attention(qkv, [128], 1)
        assert_close(kernels.packed_attention(qkv, [128], 1), expected, atol=0.15, rtol=0)


@check
def float32_products(instruction_set):
    kernels = CpuKernels(3, instruction_set)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for result, expected in products(kernels, lambda own, to=dtype: [own.to(to)] * 2):
            assert_close(result, expected, **CLOSE)


@check
def the_other_kernels(instruction_set):
    """The GPU kernels' cases. With 40 threads, a decode step's keys are divided among them."""
    sizes = suite.Sizes(
        hidden=70, heads=3, kv_heads=1, head_size=36, head_norm=True, tower_rope=True,
        windows=frozenset([None, 520]), context=530,
    )  # fmt: skip
    names = ("norm", "rotate_and_cache", "attention", "rotate_packed")
    for case, threads in itertools.product(suite.kernel_cases(sizes), [1, 40]):
        if case.kernel.endswith(names):
            error = suite.error_of(case, CpuKernels(threads, instruction_set), sizes)
            assert error < 2e-5, case


@check
def a_bfloat16_kv_cache(instruction_set):
    """One sequence of 37 tokens, and then one more token. The last 12 dimensions do not rotate."""
    kernels = CpuKernels(3, instruction_set, bfloat16=True)
    cache = LayerCache(*torch.zeros(2, 8, 2, 5, 36, dtype=torch.bfloat16))
    for slots in torch.arange(38).split(37):
        qkv = torch.randn(len(slots), 8, 36)
        angles = torch.randn(len(slots), 12)
        rope = (angles.cos(), angles.sin())
        queries = kernels.rotate_and_cache(qkv.flatten(1), *rope, cache, slots)
        rotated = torch.cat([rotate(qkv[:, :6, :24], *rope), qkv[:, :6, 24:]], dim=-1)
        assert_close(queries, rotated[:, :4], **CLOSE)
        assert_close(cache.keys[slots // 5, :, slots % 5], rotated[:, 4:].bfloat16())
        assert torch.equal(cache.values[slots // 5, :, slots % 5], qkv[:, 6:].bfloat16())
        starts = torch.tensor([0, len(slots)])
        batch = PagedBatch(slots, starts, slots[-1:] + 1, torch.arange(8)[None], slots + 1)
        wide = LayerCache(cache.keys.float(), cache.values.float())
        expected = REFERENCE.paged_attention(queries, wide, batch, 0.2)
        assert_close(kernels.paged_attention(queries, cache, batch, 0.2), expected, **CLOSE)


@check
def resizing(instruction_set):
    """Both passes, against the same fixed-point sums in torch."""
    index = ops.instruction_sets().index(instruction_set)
    pixels = torch.randint(256, (40, 40, 3), dtype=torch.uint8)
    starts = torch.randint(36, (23,), dtype=torch.int32)
    weights = torch.randint(-(2**19), 2**21, (23, 5), dtype=torch.int32)
    windows = pixels.long()[starts[:, None] + torch.arange(5)]
    sums = (windows * weights[..., None, None]).sum(1)
    expected = ((sums + 2**21) >> 22).clamp(0, 255).to(torch.uint8)
    for across in (0, 1):
        source = pixels.transpose(0, across).contiguous()
        out = torch.empty_like(expected.transpose(0, across).contiguous())
        addresses = [tensor.data_ptr() for tensor in (source, starts, weights, out)]
        ops._cpu.run(index, 1, [(RESAMPLE, *addresses, 40, 40, 23, 5, across)])
        assert torch.equal(out.transpose(0, across), expected)
