"""Attention over the paged cache, by online softmax.

A row is one query head of one token. A program takes a tile of the rows that share a KV head, so
grouped heads read their keys once. Sequences with one new token and those with more each have a
launch, with tiles that suit them. Where a launch has too few programs to fill the GPU, each
tile's keys are split among several, and a second kernel merges the parts.

Triton's blocks are powers of two, so a head is taken in two pieces: 96 as 64 and 32. Latent
attention's 576 is 512 and 64, and its values are the first piece of its keys. An FP8 cache is
widened in registers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate.models.kernels.datatypes import LayerCache, PagedBatch
from foveate.models.kernels.gpu.fp8 import readable, widened
from foveate.models.kernels.gpu.launch import GpuProperties, ceil_div, dot_size, front_size

LOG2_E = 1.4426950408889634
_SPAN = tl.constexpr(128)  # keys in a split are a multiple of this, which every tile size divides
_MAX_SPLITS = 32


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    waves: int = 1  # the keys are split until a launch has this many programs for each SM


@triton.jit
def locate(
    starts: tl.tensor, lengths: tl.tensor, key_ends: tl.tensor, sequences: tl.tensor,
    splits: tl.tensor,
    GROUP: tl.constexpr, ROWS: tl.constexpr, DECODE: tl.constexpr, WINDOW: tl.constexpr,
    PART: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """This program's sequence; its rows' tokens, heads, first keys and key ends; and the tile's
    first key, number of keys and keys in a split.

    A row past the sequence's last has a key end of 0, and a tile with nothing to do has no keys.
    PART is "all" of the keys, the "prefix" that earlier steps cached, or those of this "step".
    """
    tile = tl.program_id(0)
    if DECODE:
        sequence = tile // ((GROUP + ROWS - 1) // ROWS)
        first = tile % ((GROUP + ROWS - 1) // ROWS) * ROWS
    else:
        # Sequence s has the tiles from starts[s] * GROUP // ROWS + s on: enough, and one to spare.
        tile = tl.num_programs(0) - 1 - tile  # tiles with the most keys start first
        sequence = tile * 0
        upper = sequences
        while upper - sequence > 1:
            middle = (sequence + upper) // 2
            reached = tl.load(starts + middle) * GROUP // ROWS + middle <= tile
            sequence = tl.where(reached, middle, sequence)
            upper = tl.where(reached, upper, middle)
        first = (tile - sequence - tl.load(starts + sequence).to(tl.int32) * GROUP // ROWS) * ROWS
    start = tl.load(starts + sequence)
    count = (tl.load(starts + sequence + 1) - start).to(tl.int32)
    cached = tl.load(lengths + sequence).to(tl.int32) - count
    in_launch = count == 1 if DECODE else (count > 1) & (first < count * GROUP)

    row = first + tl.arange(0, ROWS)[:, None]
    token = start + row // GROUP
    head = tl.program_id(1) * GROUP + row % GROUP
    key_end = tl.load(key_ends + token, row < count * GROUP, 0).to(tl.int32)
    key_start = cached + row // GROUP + 1 - WINDOW if WINDOW else row * 0
    # Key starts and ends never fall from one row to the next.
    lowest = tl.maximum(cached + first // GROUP + 1 - WINDOW, 0) if WINDOW else first * 0
    last = start + tl.minimum((first + ROWS - 1) // GROUP, count - 1)
    highest = tl.load(key_ends + last, in_launch, 0).to(tl.int32)
    if PART == "prefix":
        key_end = tl.minimum(key_end, cached)
        highest = cached
    elif PART == "step":
        lowest = cached
    keys = tl.where(in_launch, highest - lowest, 0)
    span = (tl.maximum(keys, 1) + splits * _SPAN - 1) // (splits * _SPAN) * _SPAN
    return sequence, token, head, key_start, key_end, lowest, keys, span


@triton.jit(do_not_specialize=["sequences", "splits", "table_stride"])
def attention_kernel(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor, out_log_sums: tl.tensor,
    parts: tl.tensor, log_sums: tl.tensor, starts: tl.tensor, lengths: tl.tensor, tables: tl.tensor,
    key_ends: tl.tensor, sequences: tl.tensor, splits: tl.tensor, table_stride: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr, PAGE: tl.constexpr, SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    FRONT: tl.constexpr, FRONT_COLUMNS: tl.constexpr, BACK_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, DECODE: tl.constexpr, WINDOW: tl.constexpr,
    PART: tl.constexpr,
) -> None:  # fmt: skip
    sequence, token, head, key_start, key_end, lowest, length, span = locate(
        starts, lengths, key_ends, sequences, splits, GROUP, ROWS, DECODE, WINDOW, PART
    )
    kv_head = tl.program_id(1)
    kv_heads = tl.num_programs(1)
    split = tl.program_id(2)
    if split * span >= length:
        return
    row = token * kv_heads * GROUP + head
    has_row = key_end > 0
    front = tl.arange(0, FRONT_COLUMNS)[None, :]
    back = FRONT + tl.arange(0, BACK_COLUMNS)[None, :]
    query_front = tl.load(queries + row * SIZE + front, has_row & (front < FRONT), 0.0)
    if SIZE > FRONT:
        query_back = tl.load(queries + row * SIZE + back, has_row & (back < SIZE), 0.0)

    # Finite, so that a row which sees none of this split's keys gives no NaN.
    row_max = tl.full((ROWS,), -1e30, tl.float32)
    total = tl.full((ROWS,), 0.0, tl.float32)
    sum_front = tl.full((ROWS, FRONT_COLUMNS), 0.0, tl.float32)
    sum_back = tl.full((ROWS, BACK_COLUMNS), 0.0, tl.float32)
    table = tables + sequence.to(tl.int64) * table_stride
    for first in range(split * span, tl.minimum((split + 1) * span, length), KEYS):
        key = lowest + first + tl.arange(0, KEYS)
        has_key = key < lowest + length
        block = tl.load(table + key // PAGE, has_key, 0)
        place = (((block * kv_heads + kv_head) * PAGE + key % PAGE) * SIZE)[:, None]
        # Unwritten slots may be NaN, which a weight of 0 would not cancel.
        in_front = has_key[:, None] & (front < FRONT)
        in_back = has_key[:, None] & (back < SIZE)
        key_front = widened(tl.load(keys + place + front, in_front, 0.0), query_front.dtype)
        scores = tl.dot(query_front, tl.trans(key_front), input_precision="ieee")
        if SIZE > FRONT:
            key_back = widened(tl.load(keys + place + back, in_back, 0.0), query_front.dtype)
            scores = tl.dot(query_back, tl.trans(key_back), scores, input_precision="ieee")
        is_seen = key[None, :] < key_end
        if WINDOW:
            is_seen &= key[None, :] >= key_start
        scores = tl.where(is_seen, scores * scale, -float("inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        alpha = tl.exp2(row_max - new_max)
        weights = tl.exp2(scores - new_max[:, None])
        row_max = new_max
        total = total * alpha + tl.sum(weights, 1)
        probs = weights.to(key_front.dtype)
        if values is None:
            value_front = key_front
        else:
            value_front = widened(tl.load(values + place + front, in_front, 0.0), probs.dtype)
        sum_front = tl.dot(probs, value_front, sum_front * alpha[:, None], input_precision="ieee")
        if VALUE_SIZE > FRONT:
            value_back = widened(tl.load(values + place + back, in_back, 0.0), probs.dtype)
            sum_back = tl.dot(probs, value_back, sum_back * alpha[:, None], input_precision="ieee")

    total = tl.where(total == 0, 1.0, total)[:, None]
    sum_front /= total
    sum_back /= total
    log_sum = row_max[:, None] + tl.log2(total)
    if length <= span:
        if out_log_sums is not None:
            tl.store(out_log_sums + row, log_sum, has_row)
        tl.store(out + row * VALUE_SIZE + front, sum_front, has_row & (front < FRONT))
        if VALUE_SIZE > FRONT:
            tl.store(out + row * VALUE_SIZE + back, sum_back, has_row & (back < SIZE))
    else:
        part = ((tl.program_id(0).to(tl.int64) * kv_heads + kv_head) * splits + split) * ROWS
        part_row = part + tl.arange(0, ROWS)[:, None]
        tl.store(log_sums + part_row, log_sum, has_row)
        tl.store(parts + part_row * VALUE_SIZE + front, sum_front, has_row & (front < FRONT))
        if VALUE_SIZE > FRONT:
            tl.store(parts + part_row * VALUE_SIZE + back, sum_back, has_row & (back < SIZE))


@triton.jit(do_not_specialize=["sequences", "splits"])
def merge_kernel(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor, out_log_sums: tl.tensor,
    starts: tl.tensor, lengths: tl.tensor, key_ends: tl.tensor, sequences: tl.tensor,
    splits: tl.tensor, GROUP: tl.constexpr, VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DECODE: tl.constexpr, WINDOW: tl.constexpr,
    PART: tl.constexpr,
) -> None:  # fmt: skip
    _sequence, token, head, _key_start, key_end, _lowest, length, span = locate(
        starts, lengths, key_ends, sequences, splits, GROUP, ROWS, DECODE, WINDOW, PART
    )
    if length <= span:
        return
    kv_heads = tl.num_programs(1)
    has_row = key_end > 0
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = has_row & (column < VALUE_SIZE)
    part = (tl.program_id(0).to(tl.int64) * kv_heads + tl.program_id(1)) * splits * ROWS
    row_max = tl.full((ROWS, 1), -1e30, tl.float32)
    total = tl.full((ROWS, 1), 0.0, tl.float32)
    sums = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    # Not unrolled: Triton 3.7 then fails to compile the mask that the store shares.
    for split in range((length + span - 1) // span):
        part_row = part + split * ROWS + tl.arange(0, ROWS)[:, None]
        log_sum = tl.load(log_sums + part_row, has_row, 0.0)
        attended = tl.load(parts + part_row * VALUE_SIZE + column, inside, 0.0)
        new_max = tl.maximum(row_max, log_sum)
        alpha = tl.exp2(row_max - new_max)
        weight = tl.exp2(log_sum - new_max)
        row_max = new_max
        total = total * alpha + weight
        sums = sums * alpha + attended * weight
    row = token * kv_heads * GROUP + head
    tl.store(out + row * VALUE_SIZE + column, sums / total, inside)
    if out_log_sums is not None:
        tl.store(out_log_sums + row, row_max + tl.log2(total), has_row & (tl.program_id(2) == 0))


def paged_attention(
    gpu: GpuProperties,
    queries: Tensor,
    cache: LayerCache,
    batch: PagedBatch,
    scale: float,
    window: int | None,
    prefix_log_sums: Tensor | None = None,
) -> Tensor:
    """With `prefix_log_sums`, which it fills, only the keys of earlier steps are seen."""
    queries = queries.contiguous()
    keys = cache.keys
    tables = batch.block_tables
    tokens, heads, size = queries.shape
    _, kv_heads, page, value_size = cache.values.shape
    is_latent = value_size < size
    if not keys.is_contiguous() or keys.stride() != cache.values.stride() or tables.stride(1) != 1:
        raise ValueError("expected contiguous pages, with values laid out as the keys are")
    front = value_size if is_latent else front_size(size)
    columns = (dot_size(front), dot_size(size - front))
    sequences, table_width = tables.shape
    group = heads // kv_heads
    # Triton does not pipeline an FP8 tile that is widened for two products, so that is read twice.
    values = None if is_latent and keys.dtype == queries.dtype else readable(gpu, cache.values)
    part = "all" if prefix_log_sums is None else "prefix"

    out = queries.new_empty(tokens, heads * value_size)
    for decode in (True, False) if tokens > sequences else (True,):
        tile = _choose_tile(gpu, queries.dtype, keys, decode)
        tiles = count_tiles(tokens, sequences, group, tile, decode)
        wanted = gpu.processors * tile.waves // (tiles * kv_heads)
        splits = max(1, min(wanted, _MAX_SPLITS, ceil_div(table_width * page, _SPAN.value)))
        part_rows = tiles * kv_heads * splits * tile.rows if splits > 1 else 1
        parts = queries.new_empty(part_rows, value_size, dtype=torch.float32)
        log_sums = parts.new_empty(part_rows)
        attention_kernel[(tiles, kv_heads, splits)](
            queries, readable(gpu, keys), values, out, prefix_log_sums, parts, log_sums,
            batch.query_starts, batch.lengths, tables, batch.key_ends,
            sequences, splits, tables.stride(0), scale * LOG2_E,
            group, page, size, value_size, front, *columns, tile.rows, tile.keys, decode,
            window or 0, part, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        if splits > 1:
            merge_kernel[(tiles, kv_heads, ceil_div(value_size, 32))](
                parts, log_sums, out, prefix_log_sums,
                batch.query_starts, batch.lengths, batch.key_ends,
                sequences, splits, group, value_size, tile.rows, 32, decode, window or 0, part,
            )  # fmt: skip
    return out


def count_tiles(tokens: int, sequences: int, group: int, tile: Tile, decode: bool) -> int:
    """A launch's programs for one KV head and split, as `locate` numbers them."""
    if decode:
        return sequences * ceil_div(group, tile.rows)
    return tokens * group // tile.rows + sequences


def _choose_tile(gpu: GpuProperties, dtype: torch.dtype, keys: Tensor, decode: bool) -> Tile:
    """Each default fits a consumer card's shared memory: 99 KiB, and 64 before Ampere.

    Decoding is memory-bound, so it needs several programs on each SM, and loads in flight while
    it computes. Triton divides the stages between the block table's load and the keys', so it
    takes five to get two buffers.
    """
    size = keys.shape[3]
    if not gpu.has_tensor_cores(dtype):
        tile = Tile(8, 16, 8, 1) if size > 128 else Tile(8 if decode else 32, 32, 8, 1)
    elif decode:
        tile = Tile(16, 64, 4, 5) if size <= 128 else Tile(16, 16 if size == 512 else 32, 8, 5)
    elif size <= 128:
        tile = Tile(128, 64, 8, 3)
    else:
        tile = Tile(64, 32, 8, 3) if size <= 256 else Tile(32, 16 if size == 512 else 32, 8, 2)
    key = f"attention dtype={dtype} cache={keys.dtype} size={size} decode={decode}"
    return gpu.tile(key, tile._replace(waves=4) if decode else tile)
