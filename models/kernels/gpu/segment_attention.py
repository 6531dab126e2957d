"""A tower's attention within segments whose bounds are on the device, so that a graph can hold it.

A program takes a tile of patches and one head, and reads the keys of all segments that the tile
touches. As in `attention.py`, a head is taken in two pieces: 80 as 64 and 16.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from foveate.models.kernels.gpu.launch import GpuProperties, ceil_div, power_of_two


@triton.jit(do_not_specialize=["patches", "reach_stride"])
def segment_attention_kernel(
    qkv: tl.tensor, reach: tl.tensor, out: tl.tensor, patches: tl.tensor, reach_stride: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, FRONT: tl.constexpr, FRONT_COLUMNS: tl.constexpr,
    BACK_COLUMNS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    has_row = (row < patches)[:, None]
    row = tl.minimum(row, patches - 1)
    key_start = row - tl.load(reach + row * reach_stride).to(tl.int32)
    key_end = row + 1 + tl.load(reach + row * reach_stride + 1).to(tl.int32)
    highest = tl.max(key_end, 0)

    head = qkv + tl.program_id(1) * SIZE
    front = tl.arange(0, FRONT_COLUMNS)[None, :]
    back = FRONT + tl.arange(0, BACK_COLUMNS)[None, :]
    queries = head + row.to(tl.int64)[:, None] * (3 * WIDTH)
    query_front = tl.load(queries + front, front < FRONT, 0.0)
    if SIZE > FRONT:
        query_back = tl.load(queries + back, back < SIZE, 0.0)

    # Finite, so that a row which sees none of the first keys gives no NaN.
    row_max = tl.full((ROWS,), -1e30, tl.float32)
    total = tl.full((ROWS,), 0.0, tl.float32)
    sum_front = tl.full((ROWS, FRONT_COLUMNS), 0.0, tl.float32)
    sum_back = tl.full((ROWS, BACK_COLUMNS), 0.0, tl.float32)
    for first in range(tl.min(key_start, 0), highest, KEYS):
        key = first + tl.arange(0, KEYS)
        keys = head + WIDTH + key.to(tl.int64)[:, None] * (3 * WIDTH)
        in_front = (key < highest)[:, None] & (front < FRONT)
        in_back = (key < highest)[:, None] & (back < SIZE)
        key_front = tl.load(keys + front, in_front, 0.0)
        scores = tl.dot(query_front, tl.trans(key_front), input_precision="ieee")
        if SIZE > FRONT:
            key_back = tl.load(keys + back, in_back, 0.0)
            scores = tl.dot(query_back, tl.trans(key_back), scores, input_precision="ieee")
        is_seen = (key[None, :] >= key_start[:, None]) & (key[None, :] < key_end[:, None])
        scores = tl.where(is_seen, scores * scale, -float("inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        alpha = tl.exp2(row_max - new_max)
        weights = tl.exp2(scores - new_max[:, None])
        row_max = new_max
        total = total * alpha + tl.sum(weights, 1)
        probs = weights.to(key_front.dtype)
        value_front = tl.load(keys + WIDTH + front, in_front, 0.0)
        sum_front = tl.dot(probs, value_front, sum_front * alpha[:, None], input_precision="ieee")
        if SIZE > FRONT:
            value_back = tl.load(keys + WIDTH + back, in_back, 0.0)
            sum_back = tl.dot(probs, value_back, sum_back * alpha[:, None], input_precision="ieee")

    results = out + row.to(tl.int64)[:, None] * WIDTH + tl.program_id(1) * SIZE
    tl.store(results + front, sum_front / total[:, None], has_row & (front < FRONT))
    if SIZE > FRONT:
        tl.store(results + back, sum_back / total[:, None], has_row & (back < SIZE))


def segment_attention(gpu: GpuProperties, qkv: Tensor, reach: Tensor, heads: int) -> Tensor:
    if not qkv.is_contiguous() or reach.stride(1) != 1:
        raise ValueError("expected contiguous rows")
    patches = len(qkv)
    width = qkv.shape[1] // 3
    size = width // heads
    front = max(1 << size.bit_length() - 1, min(size, 16))
    columns = [max(16, power_of_two(piece)) for piece in (front, size - front)]  # tl.dot needs 16
    rows, keys, stages = (128, 64, 2) if gpu.has_tensor_cores(qkv.dtype) else (32, 32, 1)
    out = qkv.new_empty(patches, width)
    segment_attention_kernel[(ceil_div(patches, rows), heads)](
        qkv, reach, out, patches, reach.stride(0), size**-0.5 * math.log2(math.e),
        width, size, front, *columns, rows, keys, num_warps=8, num_stages=stages,
    )  # fmt: skip
    return out
