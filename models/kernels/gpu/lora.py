"""LoRA's two thin products. Each program serves one adapter's rows within a tile of rows."""

import triton
import triton.language as tl
from torch import Tensor, float32

from foveate.models.kernels.datatypes import LoraMatrices
from foveate.models.kernels.gpu.launch import MIN_DOT_SIZE, ceil_div, dot_size

_DEPTH = 64
_COLUMNS = 64
# With few rows, one program for each adapter would read all of A alone.
_SPLITS = 8
_SPLIT_UP_TO_ROWS = 256


@triton.jit(do_not_specialize=["rows"])
def lora_shrink_kernel(
    x: tl.tensor, a: tl.tensor, ranks: tl.tensor, row_slots: tl.tensor, reduced: tl.tensor,
    rows: tl.tensor, inputs: tl.tensor, max_rank: tl.tensor,
    PARTS: tl.constexpr, SLOT_STRIDE: tl.constexpr, SPLITS: tl.constexpr,
    ROWS: tl.constexpr, RANKS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    split = tl.program_id(1)
    matrix = tl.program_id(2).to(tl.int64)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    is_own = tl.load(row_slots + row * SLOT_STRIDE, row < rows, -1) == matrix // PARTS
    rank = tl.load(ranks + matrix)
    if rank * tl.sum(is_own.to(tl.int32)) == 0:
        return
    index = tl.arange(0, RANKS)[None, :]
    depth = tl.arange(0, DEPTH)
    left = x + row * inputs + depth[None, :]
    right = a + (matrix * max_rank + index) * inputs + depth[:, None]
    sums = tl.full((ROWS, RANKS), 0.0, tl.float32)
    for done in range(split * DEPTH, inputs, SPLITS * DEPTH):
        values = tl.load(left + done, is_own & (depth[None, :] < inputs - done), 0.0)
        weights = tl.load(right + done, (index < rank) & (depth[:, None] < inputs - done), 0.0)
        sums = tl.dot(values, weights, sums, input_precision="ieee")
    place = ((row * PARTS + matrix % PARTS) * SPLITS + split) * RANKS + index
    tl.store(reduced + place, sums, is_own)


@triton.jit(do_not_specialize=["rows"])
def lora_expand_kernel(
    reduced: tl.tensor, b: tl.tensor, ranks: tl.tensor, row_slots: tl.tensor,
    part_starts: tl.tensor, product: tl.tensor,
    rows: tl.tensor, outputs: tl.tensor, max_rank: tl.tensor,
    PARTS: tl.constexpr, SLOT_STRIDE: tl.constexpr, SPLITS: tl.constexpr,
    ROWS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    matrix = tl.program_id(2).to(tl.int64)
    slot = matrix // PARTS
    part = matrix % PARTS
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    is_own = tl.load(row_slots + row * SLOT_STRIDE, row < rows, -1) == slot
    rank = tl.load(ranks + matrix)
    first = tl.load(part_starts + part) + tl.program_id(1) * COLUMNS
    end = tl.load(part_starts + part + 1)
    if (rank * tl.sum(is_own.to(tl.int32)) == 0) | (first >= end):
        return
    index = tl.arange(0, RANKS)
    values = tl.full((ROWS, RANKS), 0.0, tl.float32)
    for split in range(SPLITS):
        place = ((row * PARTS + part) * SPLITS + split) * RANKS + index[None, :]
        values += tl.load(reduced + place, is_own, 0.0)
    column = first + tl.arange(0, COLUMNS)[None, :]
    right = b + (slot * max_rank + index[:, None]) * outputs + column
    weights = tl.load(right, (index[:, None] < rank) & (column < end), 0.0)
    sums = tl.dot(values.to(weights.dtype), weights, input_precision="ieee")
    target = product + row * outputs + column
    inside = is_own & (column < end)
    tl.store(target, tl.load(target, inside, 0.0).to(tl.float32) + sums, inside)


def add_lora(x: Tensor, product: Tensor, lora: LoraMatrices) -> None:
    """Adds to `product` in place."""
    rows, outputs = product.shape
    slots, parts, max_rank, inputs = lora.a.shape
    has_few_rows = rows <= _SPLIT_UP_TO_ROWS
    splits = _SPLITS if has_few_rows else 1
    ranks = dot_size(max_rank)
    tile_rows = MIN_DOT_SIZE if has_few_rows or ranks > 64 else 64
    tiles = ceil_div(rows, tile_rows)
    reduced = x.new_empty(rows, parts, splits, ranks, dtype=float32)
    sizes = (parts, lora.slot_stride, splits, tile_rows, ranks)
    lora_shrink_kernel[(tiles, splits, slots * parts)](
        x.contiguous(), lora.a, lora.ranks, lora.row_slots, reduced, rows, inputs, max_rank,
        *sizes, _DEPTH, num_stages=2,
    )  # fmt: skip
    lora_expand_kernel[(tiles, ceil_div(outputs, _COLUMNS), slots * parts)](
        reduced, lora.b, lora.ranks, lora.row_slots, lora.part_starts, product, rows, outputs,
        max_rank, *sizes, _COLUMNS,
    )  # fmt: skip
