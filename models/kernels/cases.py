"""Test cases on which a GPU kernel must match its reference, for the self-check and the tests.

The reference runs on the CPU in float32, on the same values, so its rounding error is negligible.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.models.kernels.quantized import INT8, quantize
from foveate.models.kernels.reference import (
    Activation,
    HeadNorm,
    Kernels,
    LatentHeads,
    LayerCache,
    PackedMatrix,
    PagedBatch,
    Routing,
)

# Relative to a row's largest entry. For 16-bit dtypes, five rounding errors.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2.5e-3, torch.bfloat16: 2e-2}
_CPU = torch.device("cpu")


@dataclass(frozen=True, slots=True, kw_only=True)
class Sizes:
    """A model's shapes. Kernels are compiled for them, so the cases run the model's kernels."""

    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    latent_size: int | None = None  # the latent part of head_size; the rest is rotary
    head_norm: bool = False
    windows: frozenset[int | None] = frozenset([None])  # of the layers; None is full attention
    block_size: int = 16
    activation: Activation = "silu"
    tower_width: int = 64
    tower_heads: int = 2
    tower_activation: Activation = "gelu"
    tower_rope: bool = False
    experts: int = 0
    routing: Routing | None = None
    int8: bool = False
    matrix: tuple[int, int] = (528, 1040)  # inputs and outputs: larger ones use the same kernels
    stacked_matrix: tuple[int, int] = (272, 80)
    rows: Sequence[int] = (3, 70, 300)  # matmul row counts: one for each tile size
    context: int = 700


@dataclass
class CaseInputs:
    """Makes the same random inputs for any kernels, rounded to the dtype `rounding`."""

    kernels: Kernels
    rounding: torch.dtype
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def random(self, *shape: int, std: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self.generator, device=_CPU) * std).to(self.rounding)

    def to_device(self, values: Tensor) -> Tensor:
        dtype = self.kernels.dtype if values.is_floating_point() else None
        return values.to(self.kernels.device, dtype)

    def normal(self, *shape: int) -> Tensor:
        return self.to_device(self.random(*shape))

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator, device=_CPU)

    def matrix(
        self, *shape: int, int8: bool, gated: bool = False, bias: bool = False
    ) -> PackedMatrix:
        *stack, outputs, inputs = shape
        weight = self.random(*stack, outputs * (1 + gated), inputs, std=inputs**-0.5)
        bias_vector = self.random(weight.shape[-2]) if bias else None
        return self.kernels.pack(
            quantize(weight, INT8, _CPU) if int8 else weight, bias_vector, gated
        )

    def cache(self, pages: Tensor, latent: int | None) -> LayerCache:
        """`pages` is the keys and the values, stacked."""
        keys, values = map(self.to_device, pages)
        return LayerCache(keys, keys[..., :latent] if latent else values)


class Case(NamedTuple):
    kernel: str  # the method of `Kernels`
    label: str
    run: Callable[[CaseInputs, Sizes], Sequence[Tensor]]


def error_of(case: Case, kernels: Kernels, sizes: Sizes) -> float:
    """The largest relative error of `kernels` against the reference kernels."""
    results = case.run(CaseInputs(kernels, kernels.dtype), sizes)
    expected = case.run(CaseInputs(Kernels(_CPU, torch.float32), kernels.dtype), sizes)
    return max(map(relative_error, results, expected))


def relative_error(result: Tensor, expected: Tensor) -> float:
    """The largest difference, relative to its row's largest entry. NaN gives infinity."""
    if result.shape != expected.shape:
        return torch.inf
    expected = expected.cpu().float()
    errors = (result.cpu() - expected).abs().amax(-1) / expected.abs().amax(-1).clamp(min=1e-30)
    return float(errors.nan_to_num(torch.inf).max())


def kernel_cases(sizes: Sizes) -> Iterator[Case]:
    """Cases for each kernel that a model of these sizes calls."""
    yield Case("rms_norm", "", _rms_norm)
    yield Case("layer_norm", "", _layer_norm)
    for activation in dict.fromkeys((sizes.tower_activation, "gelu")):  # a projector's is gelu
        yield Case("linear", activation, partial(_tower_mlp, activation))
    for rows in sizes.rows if sizes.int8 else sizes.rows[:1]:
        yield Case("linear", f"a gated MLP of {rows} rows", partial(_decoder_mlp, rows))
    for rows in sizes.rows if sizes.latent_size else ():
        yield Case("linear", f"a stack, with {rows} rows each", partial(_stack, rows))
    if sizes.latent_size:
        yield Case("rotate_and_cache_latent", "", _rotate_and_cache_latent)
    else:
        yield Case("rotate_and_cache", "", _rotate_and_cache)
    batches = {
        "decode": [(1, sizes.context), (1, 5)],
        "a chunk after a long context": [(3, sizes.context)],
        "prefill and decode": [(1, 1), (2, 2), (1, 49), (sizes.context // 5, sizes.context // 4)],
    }
    for window in sorted(sizes.windows, key=lambda window: window or 0):
        for label, spans in batches.items():
            if window:  # a longer context, so that the window hides some of it
                label += ", in a window"
                spans = [(count, length + window * (length > 100)) for count, length in spans]
            yield Case("paged_attention", label, partial(paged_attention, spans, window=window))
    yield Case("packed_attention", "", _packed_attention)
    if sizes.tower_rope:
        yield Case("rotate_packed", "", _rotate_packed)
        yield Case("segment_attention", "", _segment_attention)
    if routing := sizes.routing:
        yield Case("route", "", partial(_route, routing))
        for rows in sizes.rows:
            tokens = -(-rows * sizes.experts // routing.active) if rows > 16 else rows
            yield Case("mix_experts", f"{tokens} tokens", partial(_mix_experts, routing, tokens))
    yield Case("add_gumbel_noise", "", _gumbel_noise)
    yield Case("nucleus_argmax", "", _nucleus_argmax)


def _rms_norm(make: CaseInputs, sizes: Sizes) -> list[Tensor]:
    # The latent is a slice of a wider matmul output.
    return [
        make.kernels.rms_norm(make.normal(5, width + 64)[:, :width], make.normal(width), 0.1)
        for width in filter(None, (sizes.hidden, sizes.latent_size))
    ]


def _layer_norm(make: CaseInputs, sizes: Sizes) -> list[Tensor]:
    width = sizes.tower_width
    x = make.to_device(make.random(5, width) + 2)
    return [make.kernels.layer_norm(x, make.normal(width), make.normal(width), 0.1)]


def _tower_mlp(activation: Activation, make: CaseInputs, sizes: Sizes) -> list[Tensor]:
    inputs, outputs = sizes.matrix
    matrix = make.matrix(outputs, inputs, int8=False, bias=True)
    linear = partial(make.kernels.linear, make.normal(7, inputs), matrix)
    return [linear(activation), linear(residual=make.normal(7, outputs))]


def _decoder_mlp(rows: int, make: CaseInputs, sizes: Sizes) -> list[Tensor]:
    inputs, outputs = sizes.matrix
    linear = partial(make.kernels.linear, make.normal(rows, inputs))
    gated = make.matrix(outputs, inputs, int8=sizes.int8, gated=True)
    plain = make.matrix(outputs, inputs, int8=sizes.int8)
    residual = make.normal(rows, outputs)
    return [linear(gated, sizes.activation), linear(plain), linear(plain, None, residual)]


def _stack(rows: int, make: CaseInputs, sizes: Sizes) -> list[Tensor]:
    inputs, outputs = sizes.stacked_matrix
    stack = make.matrix(sizes.heads, outputs, inputs, int8=sizes.int8)
    ends = make.to_device(torch.arange(1, sizes.heads + 1) * rows)
    return [make.kernels.linear(make.normal(sizes.heads * rows, inputs), stack, group_ends=ends)]


def _zeroed_cache(make: CaseInputs, sizes: Sizes, tokens: int) -> tuple[LayerCache, Tensor]:
    """A cache of zeros and scattered slots in it. The zeros reveal a write to any other slot."""
    blocks = tokens // sizes.block_size + 2
    pages = torch.zeros(2, blocks, sizes.kv_heads, sizes.block_size, sizes.head_size)
    slots = make.permutation(blocks * sizes.block_size)[:tokens]
    return make.cache(pages, sizes.latent_size), make.to_device(slots)


def _rotate_and_cache(make: CaseInputs, sizes: Sizes, tokens: int = 19) -> list[Tensor]:
    cache, slots = _zeroed_cache(make, sizes, tokens)
    qkv = make.normal(tokens, (sizes.heads + 2 * sizes.kv_heads) * sizes.head_size)
    cos, sin = (make.normal(tokens, sizes.head_size // 2) for _ in range(2))
    norm = None
    if sizes.head_norm:
        norm = HeadNorm(make.normal(sizes.head_size), make.normal(sizes.head_size), 0.1)
    queries = make.kernels.rotate_and_cache(qkv, cos, sin, cache, slots, norm)
    return [queries, cache.keys, cache.values]


def _rotate_and_cache_latent(make: CaseInputs, sizes: Sizes, tokens: int = 19) -> list[Tensor]:
    cache, slots = _zeroed_cache(make, sizes, tokens)
    latent = sizes.latent_size or 0
    queries = make.normal(sizes.heads, tokens, sizes.head_size).transpose(0, 1)
    key = make.normal(tokens, 1, sizes.head_size)
    query_parts, key_parts = (LatentHeads(x[..., :latent], x[..., latent:]) for x in (queries, key))
    cos, sin = (make.normal(tokens, (sizes.head_size - latent) // 2) for _ in range(2))
    joined = make.kernels.rotate_and_cache_latent(query_parts, key_parts, cos, sin, cache, slots)
    return [joined, cache.keys]


def paged_attention(
    spans: Sequence[tuple[int, int]], make: CaseInputs, sizes: Sizes, window: int | None = None
) -> list[Tensor]:
    """Sequences of (new tokens, length) in scattered blocks. Slots that no query sees are NaN.

    The middle third of a sequence's new tokens is a bidirectional span.
    """
    page = sizes.block_size
    widths = [-(-length // page) for _, length in spans]
    tables = torch.zeros(len(spans), max(widths), dtype=torch.int64)
    pages = torch.full((2, sum(widths), sizes.kv_heads, page, sizes.head_size), torch.nan)
    block_lists = make.permutation(sum(widths)).split(widths)
    key_ends = []
    for table, blocks, (count, length) in zip(tables, block_lists, spans, strict=True):
        table[: len(blocks)] = blocks
        key_ends.append(torch.arange(length - count, length) + 1)
        key_ends[-1][count // 3 : 2 * count // 3] = length - count + 2 * count // 3
        at = torch.arange(max(0, length - count - window + 1) if window else 0, length)
        written = make.random(len(at), 2, sizes.kv_heads, sizes.head_size)
        pages[:, blocks[at // page], :, at % page] = written.float()
    counts, lengths = torch.tensor(spans).T.contiguous()
    starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    indices = (counts[:0], starts, lengths, tables, torch.cat(key_ends))
    batch = PagedBatch(*map(make.to_device, indices))
    queries = make.normal(int(starts[-1]), sizes.heads, sizes.head_size)
    cache = make.cache(pages, sizes.latent_size)
    return [make.kernels.paged_attention(queries, cache, batch, 2 * sizes.head_size**-0.5, window)]


def _packed_attention(make: CaseInputs, sizes: Sizes) -> list[Tensor]:
    lengths = [37, 37, 1, 20, 37]
    qkv = make.normal(sum(lengths), 3 * sizes.tower_width)
    return [make.kernels.packed_attention(qkv, lengths, sizes.tower_heads)]


def _segment_attention(make: CaseInputs, sizes: Sizes) -> list[Tensor]:
    lengths = [70, 1, 75, 4, 1]  # the third crosses a tile's edge
    reach = torch.tensor([(n, length - 1 - n, 0) for length in lengths for n in range(length)])
    qkv = make.normal(len(reach), 3 * sizes.tower_width)
    columns = make.to_device(reach.int())[:, :2]
    return [make.kernels.segment_attention(qkv, columns, sizes.tower_heads)]


def _rotate_packed(make: CaseInputs, sizes: Sizes, patches: int = 19) -> list[Tensor]:
    half = sizes.tower_width // sizes.tower_heads // 2
    cos, sin = (make.normal(patches, half).float() for _ in range(2))
    return [make.kernels.rotate_packed(make.normal(patches, 3 * sizes.tower_width), cos, sin)]


def _route(routing: Routing, make: CaseInputs, sizes: Sizes, tokens: int = 21) -> list[Tensor]:
    # In float32, where no two scores tie. The first row becomes the bias.
    logits = torch.randn(tokens + 1, sizes.experts, generator=make.generator, device=_CPU)
    logits = logits.to(make.kernels.device)
    routes = (make.kernels.route(logits[1:], bias, routing) for bias in (None, logits[0] / 10))
    zeros = torch.zeros(tokens, sizes.experts)
    return [zeros.scatter_add(1, chosen.cpu(), weights.cpu()) for chosen, weights in routes]


def _mix_experts(routing: Routing, tokens: int, make: CaseInputs, sizes: Sizes) -> list[Tensor]:
    hidden, width = sizes.stacked_matrix
    gate_up = make.matrix(sizes.experts, width, hidden, int8=sizes.int8, gated=True)
    down = make.matrix(sizes.experts, hidden, width, int8=sizes.int8)
    scores = torch.rand(tokens, sizes.experts, generator=make.generator, device=_CPU)
    scores[:, sizes.experts // 2] = 0  # an expert with no tokens
    weights, chosen = (part.to(make.kernels.device) for part in scores.topk(routing.active))
    x = make.normal(tokens, hidden)
    residual = make.normal(tokens, hidden)
    return [make.kernels.mix_experts(x, gate_up, down, chosen, weights, sizes.activation, residual)]


def _gumbel_noise(make: CaseInputs, _sizes: Sizes) -> list[Tensor]:
    logits = make.random(2, 1040).float().to(make.kernels.device)
    return [make.kernels.add_gumbel_noise(logits, make.to_device(torch.tensor([7, 2**55 + 12345])))]


def _nucleus_argmax(make: CaseInputs, _sizes: Sizes) -> list[Tensor]:
    """The scores have ties. The result is one-hot, so that any other token is a large error."""
    scores = make.random(5, 4200).float().mul(4).round()
    scores -= scores.amax(1, keepdim=True)
    noisy = scores / 4 + make.random(5, 4200).float() * 4
    top_p = torch.tensor([1e-6, 0.3, 0.9, 0.99, 1], device=_CPU)
    inputs = (x.to(make.kernels.device) for x in (scores, noisy, top_p))
    chosen = make.kernels.nucleus_argmax(*inputs)[:, None]
    return [(chosen == torch.arange(4200, device=chosen.device)).float()]
