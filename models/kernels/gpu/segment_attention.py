"""A tower's attention within segments whose bounds are on the device, so that a graph can hold it.

A program takes a tile of patches and one head, and attends over each segment that the tile touches
in turn. A mask over all their keys would let one image's NaN reach the next, since 0 * NaN is NaN.
As in `attention.py`, a head is taken in two pieces: 80 as 64 and 16.
"""

import triton
import triton.language as tl
from torch import Tensor

from foveate.models.kernels.gpu.attention import LOG2_E
from foveate.models.kernels.gpu.launch import GpuProperties, ceil_div, dot_size, front_size


@triton.jit(do_not_specialize=["patches", "reach_stride"])
def segment_attention_kernel(
    qkv: tl.tensor, reach: tl.tensor, out: tl.tensor, patches: tl.tensor, reach_stride: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, FRONT: tl.constexpr, FRONT_COLUMNS: tl.constexpr,
    BACK_COLUMNS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    has_row = row < patches
    key_start = row - tl.load(reach + row * reach_stride, has_row, 0).to(tl.int32)
    key_end = row + 1 + tl.load(reach + row * reach_stride + 1, has_row, 0).to(tl.int32)
    head = qkv + tl.program_id(1) * SIZE
    queries = head + row.to(tl.int64)[:, None] * (3 * WIDTH)
    results = out + row.to(tl.int64)[:, None] * WIDTH + tl.program_id(1) * SIZE

    # Each patch of padding is a segment. Its result is its own value, which takes no turn below.
    is_alone = key_end - key_start == 1
    column = tl.arange(0, 2 * FRONT_COLUMNS)[None, :]
    copied = (has_row & is_alone)[:, None] & (column < SIZE)
    tl.store(results + column, tl.load(queries + 2 * WIDTH + column, copied), copied)

    front = tl.arange(0, FRONT_COLUMNS)[None, :]
    back = FRONT + tl.arange(0, BACK_COLUMNS)[None, :]
    query_front = tl.load(queries + front, has_row[:, None] & (front < FRONT), 0.0)
    if SIZE > FRONT:
        query_back = tl.load(queries + back, has_row[:, None] & (back < SIZE), 0.0)

    start = tl.min(tl.where(is_alone, patches, key_start), 0)
    while start < patches:
        end = tl.max(tl.where(key_start == start, key_end, 0), 0)
        row_max = tl.full((ROWS,), -float("inf"), tl.float32)
        total = tl.full((ROWS,), 0.0, tl.float32)
        sum_front = tl.full((ROWS, FRONT_COLUMNS), 0.0, tl.float32)
        sum_back = tl.full((ROWS, BACK_COLUMNS), 0.0, tl.float32)
        for first in range(start, end, KEYS):
            key = first + tl.arange(0, KEYS)
            keys = head + WIDTH + key.to(tl.int64)[:, None] * (3 * WIDTH)
            in_front = (key < end)[:, None] & (front < FRONT)
            in_back = (key < end)[:, None] & (back < SIZE)
            key_front = tl.load(keys + front, in_front, 0.0)
            scores = tl.dot(query_front, tl.trans(key_front), input_precision="ieee")
            if SIZE > FRONT:
                key_back = tl.load(keys + back, in_back, 0.0)
                scores = tl.dot(query_back, tl.trans(key_back), scores, input_precision="ieee")
            scores = tl.where(key[None, :] < end, scores * scale, -float("inf"))

            new_max = tl.maximum(row_max, tl.max(scores, 1))
            alpha = tl.exp2(row_max - new_max)
            weights = tl.exp2(scores - new_max[:, None])
            row_max = new_max
            total = total * alpha + tl.sum(weights, 1)
            probs = weights.to(key_front.dtype)
            values = tl.load(keys + WIDTH + front, in_front, 0.0)
            sum_front = tl.dot(probs, values, sum_front * alpha[:, None], input_precision="ieee")
            if SIZE > FRONT:
                rest = tl.load(keys + WIDTH + back, in_back, 0.0)
                sum_back = tl.dot(probs, rest, sum_back * alpha[:, None], input_precision="ieee")

        is_own = (key_start == start)[:, None]
        tl.store(results + front, sum_front / total[:, None], is_own & (front < FRONT))
        if SIZE > FRONT:
            tl.store(results + back, sum_back / total[:, None], is_own & (back < SIZE))
        start = tl.min(tl.where(is_alone | (key_start <= start), patches, key_start), 0)


def segment_attention(gpu: GpuProperties, qkv: Tensor, reach: Tensor, heads: int) -> Tensor:
    if not qkv.is_contiguous() or reach.stride(1) != 1:
        raise ValueError("expected contiguous rows")
    patches = len(qkv)
    width = qkv.shape[1] // 3
    size = width // heads
    front = front_size(size)
    rows, keys, stages = (128, 64, 2) if gpu.has_tensor_cores(qkv.dtype) else (32, 32, 1)
    out = qkv.new_empty(patches, width)
    segment_attention_kernel[(ceil_div(patches, rows), heads)](
        qkv, reach, out, patches, reach.stride(0), size**-0.5 * LOG2_E,
        width, size, front, dot_size(front), dot_size(size - front), rows, keys,
        num_warps=8, num_stages=stages,
    )  # fmt: skip
    return out
