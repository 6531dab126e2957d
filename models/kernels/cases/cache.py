"""Test cases for the kernels that write and read the paged KV cache."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from foveate.models.kernels.cases.inputs import FP8_STEP, Case, CaseInputs, Sizes
from foveate.models.kernels.datatypes import (
    HeadNorm,
    LatentHeads,
    LayerCache,
    PagedBatch,
    PartialAttention,
)

Spans = Sequence[tuple[int, int]]  # each sequence's new tokens and length


def cache_cases(sizes: Sizes) -> Iterator[Case]:
    kernel = "rotate_and_cache_latent" if sizes.latent_size else "rotate_and_cache"
    write = _rotate_and_cache_latent if sizes.latent_size else _rotate_and_cache
    if sizes.fp8_cache:  # the last bit of a rotated key can decide how it is rounded
        yield Case(kernel, "FP8 values", lambda make, sizes: write(make, sizes)[:2])
        yield Case(kernel, "FP8 keys", lambda make, sizes: write(make, sizes)[2:], FP8_STEP)
    else:
        yield Case(kernel, "", write)
    mixed = [(1, 1), (2, 2), (1, 49), (sizes.context // 5, sizes.context // 4)]
    batches = {
        "decode": [(1, sizes.context), (1, 5)],
        "a chunk after a long context": [(3, sizes.context)],
        "prefill and decode": mixed,
    }
    for window in sorted(sizes.windows, key=lambda window: window or 0):
        for label, spans in batches.items():
            if window:  # a longer context, so that the window hides some of it
                label += ", in a window"
                spans = [(count, length + window * (length > 100)) for count, length in spans]
            yield Case("paged_attention", label, partial(paged_attention, spans, window=window))
    if sizes.expanded_sizes:
        prefixed = [(1, sizes.context), (3, sizes.context), (20, 21)]
        yield Case("prefix_attention", "", partial(prefix_attention, prefixed))
        yield Case("expanded_attention", "", partial(expanded_attention, mixed))


def _zeroed_cache(make: CaseInputs, sizes: Sizes, tokens: int) -> tuple[LayerCache, Tensor]:
    """A cache of zeros and scattered slots in it. The zeros reveal a write to any other slot."""
    blocks = tokens // sizes.block_size + 2
    pages = torch.zeros(2, blocks, sizes.kv_heads, sizes.block_size, sizes.head_size)
    slots = make.permutation(blocks * sizes.block_size)[:tokens]
    return make.cache(pages, sizes), make.to_device(slots)


def _with_a_large_token(make: CaseInputs, *shape: int) -> Tensor:
    """The first token is beyond FP8's range."""
    values = make.random(*shape)
    values[0] *= 512
    return make.to_device(values)


def _rotate_and_cache(make: CaseInputs, sizes: Sizes, tokens: int = 19) -> list[Tensor]:
    cache, slots = _zeroed_cache(make, sizes, tokens)
    qkv = _with_a_large_token(make, tokens, (sizes.heads + 2 * sizes.kv_heads) * sizes.head_size)
    half = (sizes.head_size - sizes.unrotated_size) // 2
    cos, sin = (make.normal(tokens, half) for _ in range(2))
    norm = None
    if sizes.head_norm:
        norm = HeadNorm(make.normal(sizes.head_size), make.normal(sizes.head_size), 0.1)
    queries = make.kernels.rotate_and_cache(qkv, cos, sin, cache, slots, norm)
    return [queries, cache.values, cache.keys]


def _rotate_and_cache_latent(make: CaseInputs, sizes: Sizes, tokens: int = 19) -> list[Tensor]:
    cache, slots = _zeroed_cache(make, sizes, tokens)
    latent = sizes.latent_size or 0
    queries = make.normal(sizes.heads, tokens, sizes.head_size).transpose(0, 1)
    key = _with_a_large_token(make, tokens, 1, sizes.head_size)
    query_parts, key_parts = (LatentHeads(x[..., :latent], x[..., latent:]) for x in (queries, key))
    cos, sin = (make.normal(tokens, (sizes.head_size - latent) // 2) for _ in range(2))
    joined = make.kernels.rotate_and_cache_latent(query_parts, key_parts, cos, sin, cache, slots)
    return [joined, cache.values, cache.keys]


def paged_inputs(
    spans: Spans, make: CaseInputs, sizes: Sizes, window: int | None = None
) -> tuple[Tensor, LayerCache, PagedBatch]:
    """Queries, and sequences in scattered blocks. Slots that no query sees are NaN.

    The middle third of a sequence's new tokens is a bidirectional span.
    """
    page = sizes.block_size
    widths = [-(-length // page) for _, length in spans]
    tables = torch.zeros(len(spans), max(widths), dtype=torch.int64)
    pages = torch.full((2, sum(widths), sizes.kv_heads, page, sizes.head_size), torch.nan)
    block_lists = make.permutation(sum(widths)).split(widths)
    key_ends = []
    slots = []
    for table, blocks, (count, length) in zip(tables, block_lists, spans, strict=True):
        table[: len(blocks)] = blocks
        new = torch.arange(length - count, length)
        slots.append(blocks[new // page] * page + new % page)
        key_ends.append(new + 1)
        key_ends[-1][count // 3 : 2 * count // 3] = length - count + 2 * count // 3
        at = torch.arange(max(0, length - count - window + 1) if window else 0, length)
        written = make.random(len(at), 2, sizes.kv_heads, sizes.head_size)
        pages[:, blocks[at // page], :, at % page] = written.float()
    counts, lengths = torch.tensor(spans).T.contiguous()
    starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    indices = (torch.cat(slots), starts, lengths, tables, torch.cat(key_ends))
    queries = make.normal(int(starts[-1]), sizes.heads, sizes.head_size)
    return queries, make.cache(pages, sizes), PagedBatch(*map(make.to_device, indices))


def paged_attention(
    spans: Spans, make: CaseInputs, sizes: Sizes, window: int | None = None
) -> list[Tensor]:
    inputs = paged_inputs(spans, make, sizes, window)
    return [make.kernels.paged_attention(*inputs, 2 * sizes.head_size**-0.5, window)]


def prefix_attention(spans: Spans, make: CaseInputs, sizes: Sizes) -> list[Tensor]:
    """Every sequence needs a prefix."""
    inputs = paged_inputs(spans, make, sizes)
    values, log_sums = make.kernels.prefix_attention(*inputs, 2 * sizes.head_size**-0.5)
    return [values.flatten(1), log_sums.exp2()]


def expanded_attention(spans: Spans, make: CaseInputs, sizes: Sizes) -> list[Tensor]:
    """The prefix of a sequence that has none is NaN."""
    queries, cache, batch = paged_inputs(spans, make, sizes)
    tokens, heads, _ = queries.shape
    nope_size, value_size = sizes.expanded_sizes or (0, 0)
    rotary = queries[..., sizes.latent_size :]
    query_size = nope_size + rotary.shape[2]
    nope = make.normal(tokens, heads, query_size)[..., :nope_size]
    expanded = make.normal(tokens, heads, nope_size + value_size)
    undefined = torch.tensor([count == length for count, length in spans for _ in range(count)])
    values = make.random(heads, tokens, value_size).masked_fill(undefined[:, None], torch.nan)
    log_sums = (make.random(tokens, heads).float() + 6).masked_fill(undefined[:, None], torch.nan)
    prefix = PartialAttention(make.to_device(values).transpose(0, 1), log_sums.to(queries.device))
    scale = 2 * query_size**-0.5
    return [make.kernels.expanded_attention(nope, rotary, expanded, prefix, cache, batch, scale)]
