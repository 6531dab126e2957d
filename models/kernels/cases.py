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


class Bench:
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


class Trial(NamedTuple):
    kernel: str  # the method of `Kernels`
    case: str
    run: Callable[[Bench], Sequence[Tensor]]


def error_of(trial: Trial, kernels: Kernels, sizes: Sizes) -> float:
    """How far the kernels are from the twins, at the worst place."""
    results = trial.run(Bench(kernels, sizes, kernels.dtype))
    expected = trial.run(Bench(Kernels(_CPU, torch.float32), sizes, kernels.dtype))
    return max(map(distance, results, expected))


def distance(result: Tensor, expected: Tensor) -> float:
    """The largest difference, as a share of its row's largest entry. NaN is infinitely far."""
    if result.shape != expected.shape:
        return torch.inf
    result, expected = result.cpu().float(), expected.cpu().float()
    shares = (result - expected).abs().amax(-1) / expected.abs().amax(-1).clamp(min=1e-30)
    return float(shares.nan_to_num(torch.inf).max())


def trials(sizes: Sizes) -> Iterator[Trial]:
    """For each kernel that a model of these sizes calls."""
    yield Trial("rms_norm", "", _rms_norm)
    yield Trial("layer_norm", "", _layer_norm)
    for activation in dict.fromkeys((sizes.tower_activation, "gelu")):  # a projector's is gelu
        yield Trial("linear", activation, partial(_tower_mlp, activation))
    for rows in sizes.rows if sizes.int8 else sizes.rows[:1]:
        yield Trial("linear", f"a gated MLP of {rows} rows", partial(_decoder_mlp, rows))
    for rows in sizes.rows if sizes.latent_size else ():
        yield Trial("linear", f"a stack, with {rows} rows each", partial(_stack, rows))
    if sizes.latent_size:
        yield Trial("rotate_and_cache_latent", "", _rotate_and_cache_latent)
    else:
        yield Trial("rotate_and_cache", "", _rotate_and_cache)
    batches = {
        "decode": [(1, sizes.context), (1, 5)],
        "a chunk after a long context": [(3, sizes.context)],
        "prefill and decode": [(1, 1), (2, 2), (1, 49), (sizes.context // 5, sizes.context // 4)],
    }
    for case, spans in batches.items():
        yield Trial("paged_attention", case, partial(paged_attention, spans))
    yield Trial("tile_attention", "", _tile_attention)
    if routing := sizes.routing:
        yield Trial("route", "", partial(_route, routing))
        for rows in sizes.rows:
            tokens = -(-rows * sizes.experts // routing.active) if rows > 16 else rows
            yield Trial("mix_experts", f"{tokens} tokens", partial(_mix_experts, routing, tokens))
    yield Trial("add_gumbel_noise", "", _gumbel_noise)


def _rms_norm(bench: Bench) -> list[Tensor]:
    widths = filter(None, (bench.sizes.hidden, bench.sizes.latent_size))
    # The latent is a slice of a wider product.
    return [
        bench.kernels.rms_norm(bench.normal(5, width + 64)[:, :width], bench.normal(width), 0.1)
        for width in widths
    ]


def _layer_norm(bench: Bench) -> list[Tensor]:
    width = bench.sizes.tower_width
    x = bench.put(bench.draw(5, width) + 2)
    return [bench.kernels.layer_norm(x, bench.normal(width), bench.normal(width), 0.1)]


def _tower_mlp(activation: Activation, bench: Bench) -> list[Tensor]:
    inputs, outputs = bench.sizes.matrix
    x, matrix = bench.normal(7, inputs), bench.matrix(outputs, inputs, int8=False, bias=True)
    linear = partial(bench.kernels.linear, x, matrix)
    return [linear(activation), linear(residual=bench.normal(7, outputs))]


def _decoder_mlp(rows: int, bench: Bench) -> list[Tensor]:
    (inputs, outputs), int8 = bench.sizes.matrix, bench.sizes.int8
    linear = partial(bench.kernels.linear, bench.normal(rows, inputs))
    gated = bench.matrix(outputs, inputs, int8=int8, gated=True)
    plain, residual = bench.matrix(outputs, inputs, int8=int8), bench.normal(rows, outputs)
    return [linear(gated, bench.sizes.activation), linear(plain), linear(plain, None, residual)]


def _stack(rows: int, bench: Bench) -> list[Tensor]:
    (inputs, outputs), heads = bench.sizes.stacked_matrix, bench.sizes.heads
    stack = bench.matrix(heads, outputs, inputs, int8=bench.sizes.int8)
    ends = bench.put(torch.arange(1, heads + 1) * rows)
    return [bench.kernels.linear(bench.normal(heads * rows, inputs), stack, group_ends=ends)]


def _blank_cache(bench: Bench, tokens: int) -> tuple[LayerCache, Tensor]:
    """And scattered slots in it. Its zeros show a write to any other slot."""
    sizes = bench.sizes
    blocks = tokens // sizes.block_size + 2
    pages = torch.zeros(2, blocks, sizes.kv_heads, sizes.block_size, sizes.head_size)
    slots = bench.shuffled(blocks * sizes.block_size)[:tokens]
    return bench.cache(pages[0], pages[1]), bench.put(slots)


def _rotate_and_cache(bench: Bench, tokens: int = 19) -> list[Tensor]:
    sizes, (cache, slots) = bench.sizes, _blank_cache(bench, tokens)
    qkv = bench.normal(tokens, (sizes.heads + 2 * sizes.kv_heads) * sizes.head_size)
    cos, sin = (bench.normal(tokens, sizes.head_size // 2) for _ in range(2))
    return [bench.kernels.rotate_and_cache(qkv, cos, sin, cache, slots), cache.keys, cache.values]


def _rotate_and_cache_latent(bench: Bench, tokens: int = 19) -> list[Tensor]:
    sizes, (cache, slots) = bench.sizes, _blank_cache(bench, tokens)
    latent = sizes.latent_size or 0
    queries = bench.normal(sizes.heads, tokens, sizes.head_size).transpose(0, 1)
    key = bench.normal(tokens, 1, sizes.head_size)
    query_parts, key_parts = ((x[..., :latent], x[..., latent:]) for x in (queries, key))
    cos, sin = (bench.normal(tokens, (sizes.head_size - latent) // 2) for _ in range(2))
    joined = bench.kernels.rotate_and_cache_latent(query_parts, key_parts, cos, sin, cache, slots)
    return [joined, cache.keys]


def paged_attention(spans: Sequence[tuple[int, int]], bench: Bench) -> list[Tensor]:
    """Sequences of (new tokens, length) in scattered blocks. What was never written is NaN."""
    sizes, page = bench.sizes, bench.sizes.block_size
    widths = [-(-length // page) for _, length in spans]
    tables = torch.zeros(len(spans), max(widths), dtype=torch.int64)
    pages = torch.full((2, sum(widths), sizes.kv_heads, page, sizes.head_size), torch.nan)
    owned = bench.shuffled(sum(widths)).split(widths)
    for table, blocks, (_, length) in zip(tables, owned, spans, strict=True):
        table[: len(blocks)], at = blocks, torch.arange(length)
        written = bench.draw(length, 2, sizes.kv_heads, sizes.head_size)
        pages[:, blocks[at // page], :, at % page] = written.float()
    counts, lengths = torch.tensor(spans).T.contiguous()
    starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    batch = PagedBatch(*map(bench.put, (counts[:0], starts, lengths, tables)))
    queries = bench.normal(int(starts[-1]), sizes.heads, sizes.head_size)
    cache, scale = bench.cache(pages[0], pages[1]), 2 * sizes.head_size**-0.5
    return [bench.kernels.paged_attention(queries, cache, batch, scale)]


def _tile_attention(bench: Bench) -> list[Tensor]:
    qkv = bench.normal(2 * 37, 3 * bench.sizes.tower_width)
    return [bench.kernels.tile_attention(qkv, 2, bench.sizes.tower_heads)]


def _route(routing: Routing, bench: Bench, tokens: int = 21) -> list[Tensor]:
    experts, device, results = bench.sizes.experts, bench.kernels.device, []
    # In float32, where no two scores tie.
    drawn = torch.randn(tokens + 1, experts, generator=bench.generator, device=_CPU)
    for bias in (None, (drawn[0] / 10).to(device)):
        chosen, shares = bench.kernels.route(drawn[1:].to(device), bias, routing)
        by_expert = torch.zeros(tokens, experts)
        results.append(by_expert.scatter_add_(1, chosen.cpu(), shares.cpu()))
    return results


def _mix_experts(routing: Routing, tokens: int, bench: Bench) -> list[Tensor]:
    sizes, (hidden, width) = bench.sizes, bench.sizes.stacked_matrix
    gate_up = bench.matrix(sizes.experts, width, hidden, int8=sizes.int8, gated=True)
    down = bench.matrix(sizes.experts, hidden, width, int8=sizes.int8)
    scores = torch.rand(tokens, sizes.experts, generator=bench.generator, device=_CPU)
    scores[:, sizes.experts // 2] = 0  # an expert with no tokens
    best = scores.topk(routing.active)
    chosen, shares = (part.to(bench.kernels.device) for part in (best.indices, best.values))
    x, residual = bench.normal(tokens, hidden), bench.normal(tokens, hidden)
    return [bench.kernels.mix_experts(x, gate_up, down, chosen, shares, sizes.activation, residual)]


def _gumbel_noise(bench: Bench) -> list[Tensor]:
    logits = bench.draw(2, 1040).float().to(bench.kernels.device)
    return [bench.kernels.add_gumbel_noise(logits, bench.put(torch.tensor([7, 2**55 + 12345])))]
