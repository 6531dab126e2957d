"""The decoder's attention over the paged cache."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from foveate.models.config import Config
from foveate.models.kernels.twins import Kernels, LayerCache, PagedBatch
from foveate.models.layers import Linear
from foveate.models.weights import Weights


@dataclass(frozen=True, slots=True)
class StepContext:
    """What every layer needs to know about a step, worked out once."""

    batch: PagedBatch
    cos: Tensor
    sin: Tensor


class Attention(Protocol):
    def allocate_cache(self, blocks: int, block_size: int) -> LayerCache: ...

    def __call__(
        self, x: Tensor, residual: Tensor, cache: LayerCache, step: StepContext
    ) -> Tensor: ...


class AttentionConfig(Protocol):
    @property
    def rotary_size(self) -> int: ...

    @property
    def cached_per_token(self) -> int:
        """Numbers that one layer stores for one token."""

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

    @property
    def cached_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_size

    def build(self, weights: Weights, hidden: int) -> Attention:
        return GroupedAttention(weights, self, hidden)


class GroupedAttention:
    def __init__(self, weights: Weights, config: GroupedAttentionConfig, hidden: int) -> None:
        self._kernels, self._config = weights.kernels, config
        self._scale = config.head_size**-0.5
        width, kv_width = config.heads * config.head_size, config.kv_heads * config.head_size
        names = {"q_proj": width, "k_proj": kv_width, "v_proj": kv_width}
        if weights.has("qkv_proj.weight"):
            names = {"qkv_proj": width + 2 * kv_width}
        self._qkv = Linear.load(weights, names, hidden, config.bias)
        self._out = Linear.load(weights, {"o_proj": hidden}, width, config.bias)
        weights.skip("rotary_emb.inv_freq")

    def allocate_cache(self, blocks: int, block_size: int) -> LayerCache:
        shape = (blocks, self._config.kv_heads, block_size, self._config.head_size)
        return LayerCache(empty_pages(self._kernels, shape), empty_pages(self._kernels, shape))

    def __call__(self, x: Tensor, residual: Tensor, cache: LayerCache, step: StepContext) -> Tensor:
        kernels, batch = self._kernels, step.batch
        queries = kernels.rotate_and_cache(self._qkv(x), step.cos, step.sin, cache, batch.slots)
        attended = kernels.paged_attention(queries, cache, batch, self._scale)
        return self._out(attended, residual=residual)


def empty_pages(kernels: Kernels, shape: tuple[int, int, int, int]) -> Tensor:
    """Never zeroed: on a CPU a page takes memory only once a token is written to it."""
    return torch.empty(shape, dtype=kernels.dtype, device=kernels.device)
