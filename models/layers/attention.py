"""The decoder's attention over the paged cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from foveate.models.kernels.delta import StateBatch
from foveate.models.kernels.reference import HeadNorm, Kernels, LayerCache, PagedBatch
from foveate.models.layers.linear import Linear
from foveate.models.layers.norm import load_scale
from foveate.models.layers.rope import pairs_as_halves
from foveate.models.loading.config import Config
from foveate.models.loading.quantization.stored import Index
from foveate.models.loading.weights import Weights
from foveate.models.parallel import TPGroup, even_part, length, scaled


@dataclass(frozen=True, slots=True)
class StepContext:
    """A step's attention metadata and rotary tables, for one layer."""

    batch: PagedBatch
    cos: Tensor
    sin: Tensor
    states: StateBatch | None = None  # in a model with recurrent layers


class HeadShard(NamedTuple):
    heads: slice
    kv_heads: slice


# From (x, residual, cache, step) to this rank's partial output, before the all-reduce.
# The cache is a LayerCache, or a recurrent layer's RecurrentCache.
Attention = Callable[[Tensor, Tensor | None, Any, StepContext], Tensor]


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionConfig(ABC):
    """One layer's attention spec: full, windowed, latent or recurrent. It decides the caches."""

    module: ClassVar[str] = "self_attn"  # its name in a checkpoint
    is_recurrent: ClassVar[bool] = False

    heads: int
    kv_heads: int
    head_size: int  # of a cached key
    latent_size: int | None = None  # if set, a value is this many leading elements of its key
    window: int | None = None  # if set, a token sees this many keys, its own included
    head_norm_eps: float | None = None  # if set, each query and key head has an RMSNorm
    local_rope: bool = False  # whether it takes the decoder's `local_rope` in place of `rope`

    @abstractmethod
    def build(self, weights: Weights, hidden: int) -> Attention:
        """Builds one layer's attention, which loads its weights."""

    @property
    def rotary_size(self) -> int:
        return self.head_size - (self.latent_size or 0)

    def shard(self, tp_group: TPGroup) -> HeadShard:
        """A rank's heads: whole groups, or part of one group with a copy of its KV head."""
        group = self.heads // self.kv_heads
        if tp_group.size <= self.kv_heads:
            kv_heads = tp_group.shard(self.kv_heads)
            return HeadShard(scaled(kv_heads, group), kv_heads)
        # The KV head whose even part of the ranks includes this rank.
        kv_head = ((tp_group.rank + 1) * self.kv_heads - 1) // tp_group.size
        ranks = even_part(tp_group.size, self.kv_heads, kv_head)
        part = even_part(group, length(ranks), tp_group.rank - ranks.start)
        first = kv_head * group
        return HeadShard(slice(first + part.start, first + part.stop), slice(kv_head, kv_head + 1))

    def cached_per_token(self, tp_group: TPGroup) -> int:
        """KV cache elements for one token in one layer, on this rank."""
        key_elements = length(self.shard(tp_group).kv_heads) * self.head_size
        return key_elements if self.latent_size else 2 * key_elements

    def state_bytes(self, tp_group: TPGroup, dtype: torch.dtype) -> int:
        """One slot of recurrent state in one layer, on this rank."""
        return 0

    def allocate_cache(
        self, kernels: Kernels, tp_group: TPGroup, blocks: int, block_size: int
    ) -> LayerCache:
        """Never zeroed: on a CPU a page takes memory only once a token is written to it."""
        shape = (blocks, length(self.shard(tp_group).kv_heads), block_size, self.head_size)
        keys = torch.empty(shape, dtype=kernels.kv_dtype, device=kernels.device)
        values = keys[..., : self.latent_size] if self.latent_size else keys.new_empty(shape)
        return LayerCache(keys, values)


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupedAttentionConfig(AttentionConfig):
    qkv_bias: bool
    out_bias: bool
    scale: float | None = None  # of the scores. The default is 1 / sqrt(head_size).
    head_norm_offset: float = 0.0  # added to the norms' weights
    output_gate: bool = False  # q_proj then has a head's query, and its gate, for each head
    interleaved_rope: int = 0  # this many leading dimensions of a head rotate in pairs (2i, 2i + 1)

    @classmethod
    def read(
        cls, config: Config, hidden: int, qkv_bias: bool, head_norm: bool, norm_offset: float = 0.0
    ) -> "GroupedAttentionConfig":
        bias = config.get("attention_bias", False) and not qkv_bias
        heads = config.size("num_attention_heads", 32)
        kv_heads = config.size("num_key_value_heads", heads)
        if config.values.get("num_key_value_heads", kv_heads) is None:  # null turns the default off
            kv_heads = heads
        if heads % kv_heads:
            raise config.error("num_key_value_heads", f"must divide the {heads} attention heads")
        return cls(
            heads=heads,
            kv_heads=kv_heads,
            head_size=config.size("head_dim", hidden // heads),
            qkv_bias=qkv_bias or bias,
            out_bias=bias,
            head_norm_eps=config.get("rms_norm_eps", 1e-6) if head_norm else None,
            head_norm_offset=norm_offset,
        )

    def build(self, weights: Weights, hidden: int) -> Attention:
        return GroupedAttention(weights, self, hidden)


def _rows_as_halves(config: GroupedAttentionConfig, heads: slice) -> Tensor:
    rows = torch.arange(config.heads * config.head_size, device="cpu").view(config.heads, -1)
    return pairs_as_halves(rows[heads], 0, config.interleaved_rope).flatten()


class GroupedAttention:
    def __init__(self, weights: Weights, config: GroupedAttentionConfig, hidden: int) -> None:
        self._kernels = weights.kernels
        self._size = config.head_size
        heads, kv_heads = config.shard(weights.tp_group)
        width = config.heads * self._size
        kv_width = config.kv_heads * self._size
        names = {"q_proj": width, "k_proj": kv_width, "v_proj": kv_width}
        rows: list[Index] = [scaled(part, self._size) for part in (heads, kv_heads, kv_heads)]
        if config.interleaved_rope:
            rows[0] = _rows_as_halves(config, heads)
            rows[1] = _rows_as_halves(config, kv_heads)
        self._gate = None
        if config.output_gate:
            names["q_proj"] = 2 * width
            own = torch.arange(2 * width, device="cpu").view(config.heads, 2, -1)[heads]
            rows[0] = own[:, 0].flatten()
            self._gate = Linear.load(
                weights, {"q_proj": 2 * width}, hidden, config.qkv_bias, rows=[own[:, 1].flatten()]
            )
        self._qkv = Linear.load(
            weights, names, hidden, config.qkv_bias, fused="qkv_proj", rows=rows
        )
        self._out = Linear.load_columns(
            weights / "o_proj", hidden, width, scaled(heads, self._size), config.out_bias
        )
        self._window = config.window
        self._scale = config.scale or self._size**-0.5
        self._norm = None
        if config.head_norm_eps is not None:
            query, key = (
                load_scale(weights / f"{name}_norm", self._size, config.head_norm_offset)
                for name in "qk"
            )
            self._norm = HeadNorm(query, key, config.head_norm_eps)
        weights.skip("rotary_emb.inv_freq")

    def __call__(
        self, x: Tensor, residual: Tensor | None, cache: LayerCache, step: StepContext
    ) -> Tensor:
        queries = self._kernels.rotate_and_cache(
            self._qkv(x), step.cos, step.sin, cache, step.batch.slots, self._norm
        )
        attended = self._kernels.paged_attention(
            queries, cache, step.batch, self._scale, self._window
        )
        if self._gate is not None:
            attended = self._kernels.gate(attended, self._gate(x))
        return self._out(attended, residual=residual)
