"""The reference for latent attention's prefill, which attends to a sequence's keys in two parts.

Keys from earlier steps stay in the latent space. The step's own keys are expanded to heads, where
a query and a key cost 3.4 times less arithmetic at DeepSeek's sizes. So nothing that is held
grows with the context, and every shape follows from the step's number of tokens.
"""

import math

import torch
from torch import Tensor

from foveate.models.kernels import fp8
from foveate.models.kernels.datatypes import LayerCache, PagedBatch, PartialAttention

_LN_2 = math.log(2)


def prefix_attention(
    queries: Tensor, cache: LayerCache, batch: PagedBatch, scale: float
) -> PartialAttention:
    """Attention of [tokens, heads, size] over the keys that earlier steps cached.

    The rows of a sequence that has no such keys are undefined.
    """
    page, latent_size = cache.values.shape[2:]
    values = queries.new_zeros(*queries.shape[:2], latent_size)
    log_sums = values.new_zeros(queries.shape[:2], dtype=torch.float32)
    for table, (start, end, length) in zip(batch.block_tables, batch.spans, strict=True):
        if cached := length - (end - start):
            pages = fp8.read(cache.keys, table[: -(-cached // page)], torch.float32)
            keys = pages.flatten(0, 2)[:cached]
            scores = queries[start:end].float() @ keys.T * scale
            values[start:end] = scores.softmax(-1) @ keys[:, :latent_size]
            log_sums[start:end] = scores.logsumexp(-1) / _LN_2
    return PartialAttention(values, log_sums)


def expanded_attention(
    nope: Tensor,
    rotary: Tensor,
    expanded: Tensor,
    prefix: PartialAttention,
    cache: LayerCache,
    batch: PagedBatch,
    scale: float,
) -> Tensor:
    """Continues `prefix` over this step's keys. Returns [tokens, heads * value size].

    `nope` and `rotary` are the queries' parts. `expanded` has each head's key without its rotary
    part, which is in the cache, and then its value. All three are [tokens, heads, size].
    """
    keys, values = expanded.float().tensor_split([nope.shape[2]], dim=2)
    cached_keys = fp8.read(cache.keys.flatten(0, 2), batch.slots, torch.float32)
    rotary_keys = cached_keys[:, cache.values.shape[3] :]
    out = nope.new_zeros(values.shape)
    for start, end, length in batch.spans:
        own = slice(start, end)
        cached = length - (end - start)
        scores = torch.einsum("qhd,khd->qhk", nope[own].float(), keys[own])
        scores = (scores + rotary[own].float() @ rotary_keys[own].T) * scale
        indices = torch.arange(cached, length, device=nope.device)
        scores.masked_fill_(indices >= batch.key_ends[own, None, None], -torch.inf)
        attended = torch.einsum("qhk,khd->qhd", scores.softmax(-1), values[own])
        if cached:
            prefix_share = (prefix.log_sums[own] * _LN_2 - scores.logsumexp(-1)).sigmoid()
            attended = attended.lerp(prefix.values[own].float(), prefix_share[..., None])
        out[own] = attended
    return out.flatten(1)
