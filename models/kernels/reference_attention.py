"""The reference for attention, over the paged cache and within a tower, and for its rotation."""

import torch
from torch import Tensor
from torch.nn import functional

from foveate.models.kernels import fp8
from foveate.models.kernels.datatypes import LayerCache, PagedBatch


def paged_attention(
    queries: Tensor,
    cache: LayerCache,
    batch: PagedBatch,
    scale: float,
    window: int | None = None,
) -> Tensor:
    """Attention of [tokens, heads, size]. Returns [tokens, heads * value size].

    With a sliding `window`, query i sees no key before i - window + 1. Blocks that no query
    sees are not read: they may belong to another sequence by now.
    """
    block_size = cache.keys.shape[2]
    outputs = []
    for table, (start, end, length) in zip(batch.block_tables, batch.spans, strict=True):
        first = max(0, length - (end - start) - window + 1) if window else 0
        blocks = table[first // block_size : -(-length // block_size)]
        seen = slice(first % block_size, first % block_size + length - first)
        keys, values = (
            fp8.read(pages, blocks, queries.dtype).transpose(0, 1).flatten(1, 2)[None, :, seen]
            for pages in (cache.keys, cache.values)
        )
        indices = torch.arange(first, length, device=queries.device)
        mask = indices < batch.key_ends[start:end, None]
        if window:
            mask &= indices > indices[start - end :, None] - window
        attended = functional.scaled_dot_product_attention(
            queries[None, start:end].transpose(1, 2),
            keys,
            values,
            attn_mask=mask,
            scale=scale,
            enable_gqa=True,
        )
        outputs.append(attended[0].transpose(0, 1).flatten(1))
    return torch.cat(outputs)


def attend_segments(qkv: Tensor, segments: int, heads: int) -> Tensor:
    """`packed_attention` for segments of one length. Without a mask, torch works block by block."""
    split = qkv.view(segments, len(qkv) // segments, 3, heads, -1).permute(2, 0, 3, 1, 4)
    attended = functional.scaled_dot_product_attention(split[0], split[1], split[2])
    return attended.transpose(1, 2).reshape(len(qkv), -1)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding of [tokens, heads, size]. Dimension i pairs with i + cos.shape[1]."""
    first, second, rest = heads.tensor_split([cos.shape[1], 2 * cos.shape[1]], dim=-1)
    cos = cos[:, None]
    sin = sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
