"""Inputs on which a fast kernel must agree with its twin. The self-check and the tests share them.

The twin runs on the CPU in float32, on the same values, so its own rounding is no excuse.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.models.kernels.int8 import quantize
from foveate.models.kernels.reference import (
    Activation,
    Kernels,
    LayerCache,
    PackedMatrix,
    PagedBatch,
    Routing,
)

# Of a row's largest entry. For 16 bits, five roundings.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2.5e-3, torch.bfloat16: 2e-2}
_CPU = torch.device("cpu")


@dataclass(frozen=True, slots=True, kw_only=True)
class Sizes:
    """A model's shapes. Kernels are compiled for them, so the trials run what the model will."""

    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    latent_size: int | None = None  # of the head's size; the rest is rotary
    block_size: int = 16
    activation: Activation = "silu"
    tower_width: int = 64
    tower_heads: int = 2
    tower_activation: Activation = "gelu"
    experts: int = 0
    routing: Routing | None = None
    int8: bool = False
    matrix: tuple[int, int] = (528, 1040)  # inputs and outputs: wider ones share its kernels
    stacked_matrix: tuple[int, int] = (272, 80)
    rows: Sequence[int] = (3, 70, 300)  # of a product: one for each size of tile
    context: int = 700


class CaseInputs:
    """Draws the same values, as `rounding` holds them, for any kernels."""

    def __init__(self, kernels: Kernels, sizes: Sizes, rounding: torch.dtype) -> None:
        self.kernels, self.sizes, self._rounding = kernels, sizes, rounding
        self.generator = torch.Generator().manual_seed(0)

    def draw(self, *shape: int, spread: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self.generator, device=_CPU) * spread).to(
            self._rounding
        )

    def put(self, values: Tensor) -> Tensor:
        dtype = self.kernels.dtype if values.is_floating_point() else None
        return values.to(self.kernels.device, dtype)

    def normal(self, *shape: int) -> Tensor:
        return self.put(self.draw(*shape))

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator, device=_CPU)

    def matrix(
        self, *shape: int, int8: bool, gated: bool = False, bias: bool = False
    ) -> PackedMatrix:
        *stack, outputs, inputs = shape
        weight = self.draw(*stack, outputs * (1 + gated), inputs, spread=inputs**-0.5)
        offsets = self.draw(weight.shape[-2]) if bias else None
        values, scales = quantize(weight, _CPU) if int8 else (weight, None)
        return self.kernels.pack(values, offsets, gated, scales)

    def cache(self, keys: Tensor, values: Tensor) -> LayerCache:
        keys, latent = self.put(keys), self.sizes.latent_size
        return LayerCache(keys, keys[..., :latent] if latent else self.put(values))


class Case(NamedTuple):
    kernel: str  # the method of `Kernels`
    label: str
    run: Callable[[CaseInputs], Sequence[Tensor]]


def error_of(case: Case, kernels: Kernels, sizes: Sizes) -> float:
    """How far the kernels are from the twins, at the worst place."""
    results = case.run(CaseInputs(kernels, sizes, kernels.dtype))
    expected = case.run(CaseInputs(Kernels(_CPU, torch.float32), sizes, kernels.dtype))
    return max(map(relative_error, results, expected))


def relative_error(result: Tensor, expected: Tensor) -> float:
    """The largest difference, as a share of its row's largest entry. NaN is infinitely far."""
    if result.shape != expected.shape:
        return torch.inf
    result, expected = result.cpu().float(), expected.cpu().float()
    shares = (result - expected).abs().amax(-1) / expected.abs().amax(-1).clamp(min=1e-30)
    return float(shares.nan_to_num(torch.inf).max())


def kernel_cases(sizes: Sizes) -> Iterator[Case]:
    """For each kernel that a model of these sizes calls."""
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
    for label, spans in batches.items():
        yield Case("paged_attention", label, partial(paged_attention, spans))
    yield Case("tile_attention", "", _tile_attention)
    if routing := sizes.routing:
        yield Case("route", "", partial(_route, routing))
        for rows in sizes.rows:
            tokens = -(-rows * sizes.experts // routing.active) if rows > 16 else rows
            yield Case("mix_experts", f"{tokens} tokens", partial(_mix_experts, routing, tokens))
    yield Case("add_gumbel_noise", "", _gumbel_noise)


def _rms_norm(make: CaseInputs) -> list[Tensor]:
    widths = filter(None, (make.sizes.hidden, make.sizes.latent_size))
    # The latent is a slice of a wider product.
    return [
        make.kernels.rms_norm(make.normal(5, width + 64)[:, :width], make.normal(width), 0.1)
        for width in widths
    ]


def _layer_norm(make: CaseInputs) -> list[Tensor]:
    width = make.sizes.tower_width
    x = make.put(make.draw(5, width) + 2)
    return [make.kernels.layer_norm(x, make.normal(width), make.normal(width), 0.1)]


def _tower_mlp(activation: Activation, make: CaseInputs) -> list[Tensor]:
    inputs, outputs = make.sizes.matrix
    x, matrix = make.normal(7, inputs), make.matrix(outputs, inputs, int8=False, bias=True)
    linear = partial(make.kernels.linear, x, matrix)
    return [linear(activation), linear(residual=make.normal(7, outputs))]


def _decoder_mlp(rows: int, make: CaseInputs) -> list[Tensor]:
    (inputs, outputs), int8 = make.sizes.matrix, make.sizes.int8
    linear = partial(make.kernels.linear, make.normal(rows, inputs))
    gated = make.matrix(outputs, inputs, int8=int8, gated=True)
    plain, residual = make.matrix(outputs, inputs, int8=int8), make.normal(rows, outputs)
    return [linear(gated, make.sizes.activation), linear(plain), linear(plain, None, residual)]


def _stack(rows: int, make: CaseInputs) -> list[Tensor]:
    (inputs, outputs), heads = make.sizes.stacked_matrix, make.sizes.heads
    stack = make.matrix(heads, outputs, inputs, int8=make.sizes.int8)
    ends = make.put(torch.arange(1, heads + 1) * rows)
    return [make.kernels.linear(make.normal(heads * rows, inputs), stack, group_ends=ends)]


def _blank_cache(make: CaseInputs, tokens: int) -> tuple[LayerCache, Tensor]:
    """And scattered slots in it. Its zeros show a write to any other slot."""
    sizes = make.sizes
    blocks = tokens // sizes.block_size + 2
    pages = torch.zeros(2, blocks, sizes.kv_heads, sizes.block_size, sizes.head_size)
    slots = make.shuffled(blocks * sizes.block_size)[:tokens]
    return make.cache(pages[0], pages[1]), make.put(slots)


def _rotate_and_cache(make: CaseInputs, tokens: int = 19) -> list[Tensor]:
    sizes, (cache, slots) = make.sizes, _blank_cache(make, tokens)
    qkv = make.normal(tokens, (sizes.heads + 2 * sizes.kv_heads) * sizes.head_size)
    cos, sin = (make.normal(tokens, sizes.head_size // 2) for _ in range(2))
    return [make.kernels.rotate_and_cache(qkv, cos, sin, cache, slots), cache.keys, cache.values]


def _rotate_and_cache_latent(make: CaseInputs, tokens: int = 19) -> list[Tensor]:
    sizes, (cache, slots) = make.sizes, _blank_cache(make, tokens)
    latent = sizes.latent_size or 0
    queries = make.normal(sizes.heads, tokens, sizes.head_size).transpose(0, 1)
    key = make.normal(tokens, 1, sizes.head_size)
    query_parts, key_parts = ((x[..., :latent], x[..., latent:]) for x in (queries, key))
    cos, sin = (make.normal(tokens, (sizes.head_size - latent) // 2) for _ in range(2))
    joined = make.kernels.rotate_and_cache_latent(query_parts, key_parts, cos, sin, cache, slots)
    return [joined, cache.keys]


def paged_attention(spans: Sequence[tuple[int, int]], make: CaseInputs) -> list[Tensor]:
    """Sequences of (new tokens, length) in scattered blocks. What was never written is NaN."""
    sizes, page = make.sizes, make.sizes.block_size
    widths = [-(-length // page) for _, length in spans]
    tables = torch.zeros(len(spans), max(widths), dtype=torch.int64)
    pages = torch.full((2, sum(widths), sizes.kv_heads, page, sizes.head_size), torch.nan)
    owned = make.shuffled(sum(widths)).split(widths)
    for table, blocks, (_, length) in zip(tables, owned, spans, strict=True):
        table[: len(blocks)], at = blocks, torch.arange(length)
        written = make.draw(length, 2, sizes.kv_heads, sizes.head_size)
        pages[:, blocks[at // page], :, at % page] = written.float()
    counts, lengths = torch.tensor(spans).T.contiguous()
    starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    batch = PagedBatch(*map(make.put, (counts[:0], starts, lengths, tables)))
    queries = make.normal(int(starts[-1]), sizes.heads, sizes.head_size)
    cache, scale = make.cache(pages[0], pages[1]), 2 * sizes.head_size**-0.5
    return [make.kernels.paged_attention(queries, cache, batch, scale)]


def _tile_attention(make: CaseInputs) -> list[Tensor]:
    qkv = make.normal(2 * 37, 3 * make.sizes.tower_width)
    return [make.kernels.tile_attention(qkv, 2, make.sizes.tower_heads)]


def _route(routing: Routing, make: CaseInputs, tokens: int = 21) -> list[Tensor]:
    experts, device, results = make.sizes.experts, make.kernels.device, []
    # In float32, where no two scores tie.
    drawn = torch.randn(tokens + 1, experts, generator=make.generator, device=_CPU)
    for bias in (None, (drawn[0] / 10).to(device)):
        chosen, shares = make.kernels.route(drawn[1:].to(device), bias, routing)
        by_expert = torch.zeros(tokens, experts)
        results.append(by_expert.scatter_add_(1, chosen.cpu(), shares.cpu()))
    return results


def _mix_experts(routing: Routing, tokens: int, make: CaseInputs) -> list[Tensor]:
    sizes, (hidden, width) = make.sizes, make.sizes.stacked_matrix
    gate_up = make.matrix(sizes.experts, width, hidden, int8=sizes.int8, gated=True)
    down = make.matrix(sizes.experts, hidden, width, int8=sizes.int8)
    scores = torch.rand(tokens, sizes.experts, generator=make.generator, device=_CPU)
    scores[:, sizes.experts // 2] = 0  # an expert with no tokens
    best = scores.topk(routing.active)
    chosen, shares = (part.to(make.kernels.device) for part in (best.indices, best.values))
    x, residual = make.normal(tokens, hidden), make.normal(tokens, hidden)
    return [make.kernels.mix_experts(x, gate_up, down, chosen, shares, sizes.activation, residual)]


def _gumbel_noise(make: CaseInputs) -> list[Tensor]:
    logits = make.draw(2, 1040).float().to(make.kernels.device)
    return [make.kernels.add_gumbel_noise(logits, make.put(torch.tensor([7, 2**55 + 12345])))]
