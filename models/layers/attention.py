"""The decoder's attention over the paged cache."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from foveate.models.kernels.reference import Kernels, LayerCache, PagedBatch
from foveate.models.layers.linear import Linear
from foveate.models.loading.config import Config
from foveate.models.loading.weights import Weights
from foveate.models.parallel import TPGroup, even_part, scaled


@dataclass(frozen=True, slots=True)
class StepContext:
    """A step's attention metadata and rotary tables, shared by all layers."""

    batch: PagedBatch
    cos: Tensor
    sin: Tensor


class HeadShard(NamedTuple):
    heads: slice
    kv_heads: slice


class Attention(Protocol):
    def allocate_cache(self, blocks: int, block_size: int) -> LayerCache: ...

    def __call__(
        self, x: Tensor, residual: Tensor | None, cache: LayerCache, step: StepContext
    ) -> Tensor:
        """This rank's partial output, before the all-reduce."""


class AttentionConfig(Protocol):
    @property
    def heads(self) -> int: ...

    @property
    def rotary_size(self) -> int: ...

    def shard(self, tp_group: TPGroup) -> HeadShard:
        """The heads that this rank computes."""

    def cached_per_token(self, tp_group: TPGroup) -> int:
        """KV cache elements for one token in one layer, on this rank."""

    def build(self, weights: Weights, hidden: int) -> Attention: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupedAttentionConfig:
    heads: int
    kv_heads: int
    head_size: int
    bias: bool

    @classmethod
    def read(cls, config: Config, hidden: int, kv_heads: int | None) -> "GroupedAttentionConfig":
        heads = config.size("num_attention_heads", 32)
        kv_heads = config.size("num_key_value_heads", kv_heads or heads)
        if heads % kv_heads:
            raise config.error("num_key_value_heads", f"must divide the {heads} attention heads")
        return cls(
            heads=heads,
            kv_heads=kv_heads,
            head_size=config.size("head_dim", hidden // heads),
            bias=config.get("attention_bias", False),
        )

    @property
    def rotary_size(self) -> int:
        return self.head_size

    def shard(self, tp_group: TPGroup) -> HeadShard:
        """A rank's heads: whole groups, or part of one group with a copy of its KV head."""
        group = self.heads // self.kv_heads
        if tp_group.size <= self.kv_heads:
            kv_heads = tp_group.shard(self.kv_heads)
            return HeadShard(scaled(kv_heads, group), kv_heads)
        for kv_head in range(self.kv_heads):
            ranks = even_part(tp_group.size, self.kv_heads, kv_head)
            if tp_group.rank < ranks.stop:
                break
        part = even_part(group, ranks.stop - ranks.start, tp_group.rank - ranks.start)
        first = kv_head * group
        return HeadShard(slice(first + part.start, first + part.stop), slice(kv_head, kv_head + 1))

    def cached_per_token(self, tp_group: TPGroup) -> int:
        kv_heads = self.shard(tp_group).kv_heads
        return 2 * int(kv_heads.stop - kv_heads.start) * self.head_size

    def build(self, weights: Weights, hidden: int) -> Attention:
        return GroupedAttention(weights, self, hidden)


class GroupedAttention:
    def __init__(self, weights: Weights, config: GroupedAttentionConfig, hidden: int) -> None:
        self._kernels = weights.kernels
        self._size = config.head_size
        heads, kv_heads = config.shard(weights.tp_group)
        self._kv_heads = kv_heads.stop - kv_heads.start
        width = config.heads * self._size
        kv_width = config.kv_heads * self._size
        names = {"q_proj": width, "k_proj": kv_width, "v_proj": kv_width}
        rows = [scaled(part, self._size) for part in (heads, kv_heads, kv_heads)]
        self._qkv = Linear.load(weights, names, hidden, config.bias, fused="qkv_proj", rows=rows)
        self._out = Linear.load_columns(
            weights / "o_proj", hidden, width, scaled(heads, self._size), config.bias
        )
        weights.skip("rotary_emb.inv_freq")

    def allocate_cache(self, blocks: int, block_size: int) -> LayerCache:
        shape = (blocks, self._kv_heads, block_size, self._size)
        return LayerCache(empty_pages(self._kernels, shape), empty_pages(self._kernels, shape))

    def __call__(
        self, x: Tensor, residual: Tensor | None, cache: LayerCache, step: StepContext
    ) -> Tensor:
        queries = self._kernels.rotate_and_cache(
            self._qkv(x), step.cos, step.sin, cache, step.batch.slots
        )
        attended = self._kernels.paged_attention(queries, cache, step.batch, self._size**-0.5)
        return self._out(attended, residual=residual)


def empty_pages(kernels: Kernels, shape: tuple[int, int, int, int]) -> Tensor:
    """Never zeroed: on a CPU a page takes memory only once a token is written to it."""
    return torch.empty(shape, dtype=kernels.dtype, device=kernels.device)
