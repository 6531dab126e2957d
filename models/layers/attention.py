"""The decoder's attention over the paged cache."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from foveate.models.kernels.reference import Kernels, LayerCache, PagedBatch
from foveate.models.layers.basic import Linear
from foveate.models.loading.config import Config
from foveate.models.loading.weights import Weights
from foveate.models.parallel import TPGroup, even_part, scaled


@dataclass(frozen=True, slots=True)
class StepContext:
    """What every layer needs to know about a step, worked out once."""

    batch: PagedBatch
    cos: Tensor
    sin: Tensor


class Attention(Protocol):
    def allocate_cache(self, blocks: int, block_size: int) -> LayerCache: ...

    def __call__(
        self, x: Tensor, residual: Tensor | None, cache: LayerCache, step: StepContext
    ) -> Tensor:
        """This rank's part of the sum."""


class AttentionConfig(Protocol):
    @property
    def heads(self) -> int: ...

    @property
    def rotary_size(self) -> int: ...

    def local_heads(self, tp_group: TPGroup) -> slice: ...

    def cached_per_token(self, tp_group: TPGroup) -> int:
        """Numbers that one layer stores for one token, on this rank."""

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

    def share(self, tp_group: TPGroup) -> tuple[slice, slice]:
        """A rank's heads and KV heads: whole groups, or part of one with a copy of its KV head."""
        group = self.heads // self.kv_heads
        if tp_group.size <= self.kv_heads:
            kv_heads = tp_group.share(self.kv_heads)
            return scaled(kv_heads, group), kv_heads
        crews = (even_part(tp_group.size, self.kv_heads, n) for n in range(self.kv_heads))
        kv_head, worker_group = next(
            (n, worker_group)
            for n, worker_group in enumerate(crews)
            if tp_group.rank < worker_group.stop
        )
        own = even_part(
            group, worker_group.stop - worker_group.start, tp_group.rank - worker_group.start
        )
        first = kv_head * group
        return slice(first + own.start, first + own.stop), slice(kv_head, kv_head + 1)

    def local_heads(self, tp_group: TPGroup) -> slice:
        return self.share(tp_group)[0]

    def cached_per_token(self, tp_group: TPGroup) -> int:
        kv_heads = self.share(tp_group)[1]
        return 2 * int(kv_heads.stop - kv_heads.start) * self.head_size

    def build(self, weights: Weights, hidden: int) -> Attention:
        return GroupedAttention(weights, self, hidden)


class GroupedAttention:
    def __init__(self, weights: Weights, config: GroupedAttentionConfig, hidden: int) -> None:
        self._kernels, self._size = weights.kernels, config.head_size
        self._scale = config.head_size**-0.5
        heads, kv_heads = config.share(weights.tp_group)
        self._kv_heads = kv_heads.stop - kv_heads.start
        own, own_kv = scaled(heads, self._size), scaled(kv_heads, self._size)
        width, kv_width = config.heads * self._size, config.kv_heads * self._size
        names = {"q_proj": width, "k_proj": kv_width, "v_proj": kv_width}
        self._qkv = Linear.load(
            weights, names, hidden, config.bias, fused="qkv_proj", rows=(own, own_kv, own_kv)
        )
        self._out = Linear.load_columns(weights / "o_proj", hidden, width, own, config.bias)
        weights.skip("rotary_emb.inv_freq")

    def allocate_cache(self, blocks: int, block_size: int) -> LayerCache:
        shape = (blocks, self._kv_heads, block_size, self._size)
        return LayerCache(empty_pages(self._kernels, shape), empty_pages(self._kernels, shape))

    def __call__(
        self, x: Tensor, residual: Tensor | None, cache: LayerCache, step: StepContext
    ) -> Tensor:
        kernels, batch = self._kernels, step.batch
        queries = kernels.rotate_and_cache(self._qkv(x), step.cos, step.sin, cache, batch.slots)
        attended = kernels.paged_attention(queries, cache, batch, self._scale)
        return self._out(attended, residual=residual)


def empty_pages(kernels: Kernels, shape: tuple[int, int, int, int]) -> Tensor:
    """Never zeroed: on a CPU a page takes memory only once a token is written to it."""
    return torch.empty(shape, dtype=kernels.dtype, device=kernels.device)
