"""Latent attention over a step's own keys, expanded to heads. See reference_latent.py."""

import triton
import triton.language as tl
from torch import Tensor

from foveate.models.kernels.datatypes import LayerCache, PagedBatch, PartialAttention
from foveate.models.kernels.fp8 import as_bytes
from foveate.models.kernels.gpu.attention import LOG2_E, Tile, count_tiles, locate
from foveate.models.kernels.gpu.fp8 import widened
from foveate.models.kernels.gpu.launch import GpuProperties, dot_size


@triton.jit(do_not_specialize=["sequences", "prefix_head_stride"])
def expanded_kernel(
    nope: tl.tensor, rotary: tl.tensor, expanded: tl.tensor, rotary_keys: tl.tensor,
    prefix: tl.tensor, prefix_log_sums: tl.tensor, out: tl.tensor,
    starts: tl.tensor, lengths: tl.tensor, key_ends: tl.tensor, sequences: tl.tensor,
    nope_token_stride: tl.tensor, nope_head_stride: tl.tensor,
    rotary_token_stride: tl.tensor, rotary_head_stride: tl.tensor,
    prefix_token_stride: tl.tensor, prefix_head_stride: tl.tensor, scale: tl.tensor,
    NOPE: tl.constexpr, ROTARY: tl.constexpr, VALUE: tl.constexpr,
    NOPE_COLUMNS: tl.constexpr, ROTARY_COLUMNS: tl.constexpr, VALUE_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, DECODE: tl.constexpr,
) -> None:  # fmt: skip
    sequence, token, head, _key_start, key_end, cached, length, _span = locate(
        starts, lengths, key_ends, sequences, 1, 1, ROWS, DECODE, 0, "step"
    )
    if length <= 0:
        return
    heads = tl.num_programs(1)
    has_row = key_end > 0
    head = head.to(tl.int64)
    n = tl.arange(0, NOPE_COLUMNS)[None, :]
    r = tl.arange(0, ROTARY_COLUMNS)[None, :]
    v = tl.arange(0, VALUE_COLUMNS)[None, :]
    nope_row = nope + token * nope_token_stride + head * nope_head_stride
    rotary_row = rotary + token * rotary_token_stride + head * rotary_head_stride
    query_nope = tl.load(nope_row + n, has_row & (n < NOPE), 0.0)
    query_rotary = tl.load(rotary_row + r, has_row & (r < ROTARY), 0.0)

    # The online softmax starts from the prefix, as from one key with that score and value.
    has_prefix = has_row & (cached > 0)
    log_sum = tl.load(prefix_log_sums + token * heads + head, has_prefix, -1e30)
    row_max = tl.max(log_sum, 1)
    total = tl.full((ROWS,), 1.0, tl.float32)
    prefix_row = prefix + token * prefix_token_stride + head * prefix_head_stride
    sums = tl.load(prefix_row + v, has_prefix & (v < VALUE), 0.0).to(tl.float32)
    start = tl.load(starts + sequence)
    for first in range(0, length, KEYS):
        key = first + tl.arange(0, KEYS)
        has_key = key[:, None] < length
        key_token = start + key[:, None]
        key_row = expanded + (key_token * heads + tl.program_id(1)) * (NOPE + VALUE)
        key_nope = tl.load(key_row + n, has_key & (n < NOPE), 0.0)
        key_rotary = tl.load(rotary_keys + key_token * ROTARY + r, has_key & (r < ROTARY), 0.0)
        key_rotary = widened(key_rotary, key_nope.dtype)
        scores = tl.dot(query_nope, tl.trans(key_nope), input_precision="ieee")
        scores = tl.dot(query_rotary, tl.trans(key_rotary), scores, input_precision="ieee")
        scores = tl.where(cached + key[None, :] < key_end, scores * scale, -float("inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        alpha = tl.exp2(row_max - new_max)
        weights = tl.exp2(scores - new_max[:, None])
        row_max = new_max
        total = total * alpha + tl.sum(weights, 1)
        values = tl.load(key_row + NOPE + v, has_key & (v < VALUE), 0.0)
        probs = weights.to(values.dtype)
        sums = tl.dot(probs, values, sums * alpha[:, None], input_precision="ieee")
    tl.store(out + (token * heads + head) * VALUE + v, sums / total[:, None], has_row & (v < VALUE))


def expanded_attention(
    gpu: GpuProperties,
    nope: Tensor,
    rotary: Tensor,
    expanded: Tensor,
    prefix: PartialAttention,
    cache: LayerCache,
    batch: PagedBatch,
    scale: float,
) -> Tensor:
    nope, rotary, values = (
        part if part.stride(2) == 1 else part.contiguous() for part in (nope, rotary, prefix.values)
    )
    tokens, heads, _ = nope.shape
    sequences = len(batch.lengths)
    sizes = [part.shape[2] for part in (nope, rotary, values)]
    # Gathered here, since a load through the slots would halve the depth of the kernel's pipeline.
    rotary_keys = as_bytes(cache.keys).flatten(0, 2)[:, -rotary.shape[2] :]
    rotary_keys = rotary_keys.index_select(0, batch.slots)
    out = nope.new_empty(tokens, heads * values.shape[2])
    for decode in (True, False):
        tile = _choose_tile(gpu, nope, decode)
        expanded_kernel[(count_tiles(tokens, sequences, 1, tile, decode), heads)](
            nope, rotary, expanded.contiguous(), rotary_keys, values, prefix.log_sums, out,
            batch.query_starts, batch.lengths, batch.key_ends, sequences,
            *nope.stride()[:2], *rotary.stride()[:2], *values.stride()[:2], scale * LOG2_E,
            *sizes, *map(dot_size, sizes), tile.rows, tile.keys, decode,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
    return out


def _choose_tile(gpu: GpuProperties, nope: Tensor, decode: bool) -> Tile:
    """A sequence that decodes has one row and one key here."""
    if not gpu.has_tensor_cores(nope.dtype):
        return Tile(8, 16, 8, 1) if decode else Tile(16, 16, 8, 1)
    if decode:
        return Tile(16, 16, 4, 1)
    return gpu.tile(
        f"expanded attention dtype={nope.dtype} size={nope.shape[2]}", Tile(128, 32, 8, 3)
    )
