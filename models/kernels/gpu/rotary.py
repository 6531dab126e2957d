"""Rotary embedding, fused with the write to the cache. A row is one head of one token."""

import triton
import triton.language as tl
from torch import Tensor

from foveate.models.kernels.datatypes import HeadNorm, LatentHeads, LayerCache
from foveate.models.kernels.fp8 import as_bytes
from foveate.models.kernels.gpu.fp8 import narrowed
from foveate.models.kernels.gpu.launch import ceil_div, power_of_two, rows_per_program


@triton.jit
def _rotated(
    first: tl.tensor, second: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    offset: tl.tensor, inside: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    cosine = tl.load(cos + offset, inside, 0.0).to(tl.float32)
    sine = tl.load(sin + offset, inside, 0.0).to(tl.float32)
    return first * cosine - second * sine, second * cosine + first * sine


@triton.jit
def _norm_weight(
    query_norm: tl.tensor, key_norm: tl.tensor, is_query: tl.tensor, column: tl.tensor,
    END: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    for_queries = tl.load(query_norm + column, column < END, 0.0).to(tl.float32)
    for_keys = tl.load(key_norm + column, column < END, 0.0).to(tl.float32)
    return tl.where(is_query, for_queries, for_keys)


@triton.jit
def _store_piece(
    changed: tl.tensor, plain: tl.tensor, query: tl.tensor, key: tl.tensor, value: tl.tensor,
    column: tl.tensor, inside: tl.tensor, is_query: tl.tensor, is_value: tl.tensor,
) -> None:  # fmt: skip
    """Stores some columns of each head where its kind belongs. Values are not changed."""
    tl.store(query + column, changed, inside & is_query)
    cached = narrowed(tl.where(is_value, plain, changed), key)
    tl.store(key + column, cached, inside & ~is_query & ~is_value)
    tl.store(value + column, cached, inside & is_value)


@triton.jit(do_not_specialize=["tokens"])
def rotary_kernel(
    qkv: tl.tensor, cos: tl.tensor, sin: tl.tensor, slots: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    query_norm: tl.tensor, key_norm: tl.tensor, eps: tl.tensor, tokens: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr,
    PAGE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, REST_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A head has two halves that rotate, and may have a rest that does not."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token = row // (HEADS + 2 * KV_HEADS)
    head = row % (HEADS + 2 * KV_HEADS)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < HALF)
    rest_column = 2 * HALF + tl.arange(0, REST_COLUMNS)[None, :]
    in_rest = (token < tokens) & (rest_column < SIZE)
    first = tl.load(qkv + row * SIZE + column, inside, 0.0).to(tl.float32)
    second = tl.load(qkv + row * SIZE + HALF + column, inside, 0.0).to(tl.float32)
    if SIZE > 2 * HALF:
        rest = tl.load(qkv + row * SIZE + rest_column, in_rest, 0.0).to(tl.float32)
        normed_rest = rest
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    normed_first = first
    normed_second = second
    if query_norm is not None:
        squares = tl.sum(first * first + second * second, 1)[:, None]
        if SIZE > 2 * HALF:
            squares += tl.sum(rest * rest, 1)[:, None]
        inverse = 1 / tl.sqrt(squares / SIZE + eps)
        normed_first = first * inverse * _norm_weight(query_norm, key_norm, is_query, column, HALF)
        weight = _norm_weight(query_norm, key_norm, is_query, HALF + column, 2 * HALF)
        normed_second = second * inverse * weight
        if SIZE > 2 * HALF:
            rest_weight = _norm_weight(query_norm, key_norm, is_query, rest_column, SIZE)
            normed_rest = rest * inverse * rest_weight
    rotated_first, rotated_second = _rotated(
        normed_first, normed_second, cos, sin, token * HALF + column, inside
    )

    slot = tl.load(slots + token, token < tokens, 0)
    kv_head = tl.where(is_value, head - HEADS - KV_HEADS, head - HEADS)
    place = ((slot // PAGE * KV_HEADS + kv_head) * PAGE + slot % PAGE) * SIZE
    query = queries + (token * HEADS + head) * SIZE
    key = keys + place
    value = values + place
    _store_piece(rotated_first, first, query, key, value, column, inside, is_query, is_value)
    _store_piece(
        rotated_second, second, query, key, value, HALF + column, inside, is_query, is_value
    )
    if SIZE > 2 * HALF:
        _store_piece(normed_rest, rest, query, key, value, rest_column, in_rest, is_query, is_value)


def rotate_and_cache(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cache: LayerCache,
    slots: Tensor,
    norm: HeadNorm | None = None,
) -> Tensor:
    _, kv_heads, page, size = cache.keys.shape
    tokens = qkv.shape[0]
    all_heads = qkv.shape[1] // size
    queries = qkv.new_empty(tokens, all_heads - 2 * kv_heads, size)
    half = cos.shape[1]
    block_rows = rows_per_program(power_of_two(size))
    rotary_kernel[(ceil_div(tokens * all_heads, block_rows),)](
        qkv.contiguous(), cos.contiguous(), sin.contiguous(), slots,
        queries, as_bytes(cache.keys), as_bytes(cache.values), *(norm or (None, None, 0.0)), tokens,
        queries.shape[1], kv_heads, size, half, page,
        block_rows, power_of_two(half), power_of_two(max(1, size - 2 * half)), num_warps=8,
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["tokens"])
def packed_rotary_kernel(
    qkv: tl.tensor, cos: tl.tensor, sin: tl.tensor, tokens: tl.tensor,
    HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token = row // (2 * HEADS)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < HALF)
    head = qkv + (token * 3 * HEADS + row % (2 * HEADS)) * 2 * HALF + column
    first = tl.load(head, inside, 0.0).to(tl.float32)
    second = tl.load(head + HALF, inside, 0.0).to(tl.float32)
    first, second = _rotated(first, second, cos, sin, token * HALF + column, inside)
    tl.store(head, first, inside)
    tl.store(head + HALF, second, inside)


def rotate_packed(qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if not qkv.is_contiguous():
        raise ValueError("expected a contiguous qkv, since it is rotated in place")
    tokens, half = cos.shape
    heads = qkv.shape[1] // (6 * half)
    columns = power_of_two(half)
    block_rows = rows_per_program(2 * columns)
    packed_rotary_kernel[(ceil_div(tokens * 2 * heads, block_rows),)](
        qkv, cos.contiguous(), sin.contiguous(), tokens,
        heads, half, block_rows, columns, num_warps=8,
    )  # fmt: skip
    return qkv


@triton.jit(do_not_specialize=["tokens"])
def join_kernel(
    latent: tl.tensor, rotary: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    slots: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    latent_token_stride: tl.tensor, latent_head_stride: tl.tensor,
    rotary_token_stride: tl.tensor, rotary_head_stride: tl.tensor,
    HEADS: tl.constexpr, LATENT: tl.constexpr, HALF: tl.constexpr,
    ROWS: tl.constexpr, LATENT_COLUMNS: tl.constexpr, HALF_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token = row // HEADS
    head = row % HEADS
    if slots is not None:
        row = tl.load(slots + token, token < tokens, 0)
    target = out + row * (LATENT + 2 * HALF)

    wide = tl.arange(0, LATENT_COLUMNS)[None, :]
    copied = (token < tokens) & (wide < LATENT)
    plain = tl.load(latent + token * latent_token_stride + head * latent_head_stride + wide, copied)
    tl.store(target + wide, narrowed(plain, out), copied)

    column = tl.arange(0, HALF_COLUMNS)[None, :]
    inside = (token < tokens) & (column < HALF)
    source = rotary + token * rotary_token_stride + head * rotary_head_stride + column
    first = tl.load(source, inside, 0.0).to(tl.float32)
    second = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    first, second = _rotated(first, second, cos, sin, token * HALF + column, inside)
    tl.store(target + LATENT + column, narrowed(first, out), inside)
    tl.store(target + LATENT + HALF + column, narrowed(second, out), inside)


def join_rotated(
    parts: LatentHeads, cos: Tensor, sin: Tensor, out: Tensor, slots: Tensor | None = None
) -> Tensor:
    """Writes the latent part, then the rotary part rotated, to the rows of `out` or its `slots`."""
    latent, rotary = (part if part.stride(2) == 1 else part.contiguous() for part in parts)
    tokens, heads, size = latent.shape
    half = rotary.shape[2] // 2
    block_rows = rows_per_program(power_of_two(size))
    join_kernel[(ceil_div(tokens * heads, block_rows),)](
        latent, rotary, cos.contiguous(), sin.contiguous(), slots, as_bytes(out), tokens,
        *latent.stride()[:2], *rotary.stride()[:2],
        heads, size, half, block_rows, power_of_two(size), power_of_two(half),
    )  # fmt: skip
    return out
