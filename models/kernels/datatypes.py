"""The types that the kernels take and give."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from torch import Tensor

from foveate.models.kernels.quantized import Scheme

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu"]


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    """One matrix or a stack of them, laid out for the kernels that packed it."""

    weight: Tensor  # [matrices, ...]
    bias: Tensor | None
    inputs: int
    outputs: int
    gated: bool
    scheme: Scheme | None = None  # if the weight is quantized
    scales: Tensor | None = None  # [matrices, ...]
    zeros: Tensor | None = None  # [matrices, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class LoraMatrices:
    """A linear layer's adapters, by slot. Each fused part, such as the keys, has its own pair."""

    a: Tensor  # [slots, parts, max rank, inputs]
    b: Tensor  # [slots, max rank, outputs], times the adapter's scale
    ranks: Tensor  # int64 [slots, parts]: how many rows of `a` and `b` count
    part_starts: Tensor  # int64 [parts + 1]: the parts' bounds among the outputs
    row_slots: Tensor  # int64: a slot, or -1, for each row of a call, or one for all rows
    gated: bool

    @property
    def slot_stride(self) -> int:
        return int(len(self.row_slots) > 1)


@dataclass(frozen=True, slots=True, kw_only=True)
class Routing:
    """How router scores become a token's experts and their weights."""

    active: int
    sigmoid: bool  # or softmax
    normalised: bool
    scale: float


@dataclass(frozen=True, slots=True)
class LayerCache:
    """One layer's paged keys and values, each [blocks, kv_heads, block_size, size]."""

    keys: Tensor
    values: Tensor


class LatentHeads(NamedTuple):
    """Latent attention's queries, or its key with one head. Each part is [tokens, heads, size]."""

    latent: Tensor
    rotary: Tensor


class PartialAttention(NamedTuple):
    """Attention over some of the keys, which another kernel continues over the rest."""

    values: Tensor  # [tokens, heads, size]
    log_sums: Tensor  # float32 [tokens, heads]: log2 of the softmax's denominator


class HeadNorm(NamedTuple):
    """An RMSNorm of each query head and each key head. Each weight is [head size]."""

    query: Tensor
    key: Tensor
    eps: float


@dataclass(frozen=True)
class PagedBatch:
    """Attention metadata for a step, whose tokens lie on one flat axis. All int64."""

    slots: Tensor  # [tokens]: block * block_size + offset
    query_starts: Tensor  # [sequences + 1]
    lengths: Tensor  # [sequences], this step's tokens included
    block_tables: Tensor  # [sequences, blocks of the longest]
    # [tokens]: a query sees the keys below this index. That is its own index + 1, or the end of its
    # bidirectional span. It never falls within a sequence.
    key_ends: Tensor

    @cached_property
    def spans(self) -> list[tuple[int, int, int]]:
        """Each sequence's (first token, end, length), fetched from the device once a step."""
        bounds = pairwise(self.query_starts.tolist())
        return [(*bound, n) for bound, n in zip(bounds, self.lengths.tolist(), strict=True)]


@dataclass(eq=False)
class Replayer:
    """Calls `function`. A backend's subclass may replay an earlier call's kernels instead.

    Tensor arguments may change between calls, and other arguments are compared by identity. The
    result is valid until the next call.
    """

    function: Callable[..., Tensor]
    enabled = False

    def __call__(self, *args: Any) -> Tensor:
        return self.function(*args)
