"""Every kernel in plain torch: the interface, the fallback on any device, and the tests' oracle."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu"]

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    """One matrix or a stack of them, laid out for the kernels that packed it."""

    weight: Tensor  # [matrices, ...]
    bias: Tensor | None
    inputs: int
    outputs: int
    gated: bool


@dataclass(frozen=True, slots=True)
class LayerCache:
    """One layer's paged keys and values, each [blocks, kv_heads, block_size, size]."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class PagedBatch:
    """Where a step's tokens, which lie on one flat axis, belong in the cache. All int64."""

    slots: Tensor  # [tokens]: block * block_size + offset
    query_starts: Tensor  # [sequences + 1]
    lengths: Tensor  # [sequences], this step's tokens included
    block_tables: Tensor  # [sequences, blocks of the longest]

    @cached_property
    def spans(self) -> list[tuple[int, int, int]]:
        """Each sequence's (first token, end, length), fetched from the device once a step."""
        bounds = pairwise(self.query_starts.tolist())
        return [(*bound, n) for bound, n in zip(bounds, self.lengths.tolist(), strict=True)]


class Kernels:
    """Tuned back ends subclass this and keep its signatures."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.name = "torch"
        self.device = device
        self.dtype = dtype

    def pack(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> PackedMatrix:
        """Prepares `weight`, [outputs, inputs] or a stack of such. Gated rows are gate, then up."""
        rows, inputs = weight.shape[-2:]
        return PackedMatrix(
            weight.reshape(-1, rows, inputs).to(self.device, self.dtype, copy=True),
            None if bias is None else bias.to(self.device, self.dtype, copy=True),
            inputs,
            rows // 2 if gated else rows,
            gated,
        )

    def linear(
        self,
        x: Tensor,
        matrix: PackedMatrix,
        activation: Activation | None = None,
        residual: Tensor | None = None,
        group_ends: Tensor | None = None,
    ) -> Tensor:
        """activation(x @ matrix.T + bias) + residual, or activation(gate) * up + residual.

        With a stack, matrix i takes the rows of `x` from group_ends[i - 1] to group_ends[i].
        """
        if group_ends is None:
            out = functional.linear(x, matrix.weight[0], matrix.bias)
        else:
            groups = zip(x.tensor_split(group_ends[:-1].tolist()), matrix.weight, strict=True)
            out = torch.cat([functional.linear(rows, w, matrix.bias) for rows, w in groups])
        out, up = out.chunk(2, dim=-1) if matrix.gated else (out, None)
        if activation is not None:
            out = _ACTIVATIONS[activation](out)
        if up is not None:
            out = out * up
        return out if residual is None else out + residual

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def rotate_and_cache(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, cache: LayerCache, slots: Tensor
    ) -> Tensor:
        """Rotates queries and keys, stores keys and values, and returns [tokens, heads, size].

        `qkv` is [tokens, (heads + 2 * kv_heads) * size]; `cos` and `sin` are [tokens, size / 2].
        """
        _, kv_heads, block_size, size = cache.keys.shape
        heads = qkv.unflatten(-1, (-1, size))
        rotated = rotate(heads[:, :-kv_heads], cos, sin)
        blocks, offsets = slots // block_size, slots % block_size
        cache.keys[blocks, :, offsets] = rotated[:, -kv_heads:]
        cache.values[blocks, :, offsets] = heads[:, -kv_heads:]
        return rotated[:, :-kv_heads]

    def paged_attention(
        self, queries: Tensor, cache: LayerCache, batch: PagedBatch, scale: float
    ) -> Tensor:
        """Causal attention of [tokens, heads, size]. Returns [tokens, heads * value size]."""
        block_size = cache.keys.shape[2]
        outputs = []
        for table, (start, end, length) in zip(batch.block_tables, batch.spans, strict=True):
            blocks = table[: -(-length // block_size)]
            keys, values = (
                pages[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
                for pages in (cache.keys, cache.values)
            )
            positions = torch.arange(length, device=queries.device)
            attended = functional.scaled_dot_product_attention(
                queries[None, start:end].transpose(1, 2),
                keys,
                values,
                attn_mask=positions <= positions[start - end :, None],
                scale=scale,
                enable_gqa=True,
            )
            outputs.append(attended[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def tile_attention(self, qkv: Tensor, tiles: int, heads: int) -> Tensor:
        """Full attention within each tile, from [tiles * patches, 3 * width] to [..., width]."""
        split = qkv.view(tiles, qkv.shape[0] // tiles, 3, heads, -1).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(split[0], split[1], split[2])
        return attended.transpose(1, 2).reshape(qkv.shape[0], -1)

    def argmax(self, logits: Tensor) -> Tensor:
        """Each row's first largest entry. NaN counts as the largest."""
        return logits.argmax(dim=-1)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding of [tokens, heads, size], pairing dimension i with i + size / 2."""
    first, second = heads.chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
