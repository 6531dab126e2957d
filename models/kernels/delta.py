"""The gated delta-net's reference kernels, and the state that they carry between steps."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from foveate.models.kernels.delta_slots import NO_SLOT, PREVIOUS_TOKEN

L2_EPS = 1e-6

GateActivation = Literal["sigmoid", "silu"]


@dataclass(frozen=True, slots=True)
class RecurrentCache:
    """One layer's states, by slot."""

    inputs: Tensor  # [slots, taps - 1, channels]: the convolution's latest inputs, oldest first
    memory: Tensor  # float32 [slots, value heads, key size, value size]


class StateBatch(NamedTuple):
    """Where a step's tokens find and leave their states. No slot is both read and written.

    A run is a token that reads a slot or NO_SLOT, and the PREVIOUS_TOKEN ones after it. It starts
    at one of `starts`, and may cover several chunks, as a draft does in a decode graph.
    """

    reads: Tensor  # [tokens]: the slot of the state before the token
    writes: Tensor  # [tokens]: the slot for the state after it
    starts: Tensor  # [chunks + 1]


class Decay(NamedTuple):
    """A token scales a head's memory by exp(-rate * softplus(a + bias)). float32 [value heads]."""

    rate: Tensor
    bias: Tensor


def causal_conv(x: Tensor, weight: Tensor, cache: RecurrentCache, batch: StateBatch) -> Tensor:
    """Convolves each channel of [tokens, channels] over time. `weight` is [taps, channels]."""
    taps = len(weight)
    writes = batch.writes.tolist()
    outputs = []
    for start, end, before in _runs(batch, cache.inputs):
        inputs = torch.cat([before, x[start:end]])
        outputs.append((inputs.float().unfold(0, taps, 1) * weight.T.float()).sum(-1))
        for done, slot in enumerate(writes[start:end], 1):
            if slot != NO_SLOT:
                cache.inputs[slot] = inputs[done : done + taps - 1]
    return torch.cat(outputs).to(x.dtype)


def delta_rule(
    qkv: Tensor, gates: Tensor, decay: Decay, cache: RecurrentCache, batch: StateBatch
) -> Tensor:
    """The gated delta rule (Yang et al., 2024). Returns [tokens, value heads * value size].

    `qkv` has each token's query heads, key heads and value heads. A query and key head serves
    consecutive value heads. `gates` is [tokens, 2 * value heads]: b for each head, then a.
    """
    _, heads, key_size, value_size = cache.memory.shape
    queries_and_keys, values = qkv.float().tensor_split([-heads * value_size], dim=1)
    values = values.unflatten(1, (heads, 1, value_size))
    pairs = queries_and_keys.unflatten(1, (2, -1, 1, key_size))
    pairs = pairs * torch.rsqrt(pairs.square().sum(-1, keepdim=True) + L2_EPS)
    queries, keys = pairs.repeat_interleave(heads // pairs.shape[2], dim=2).unbind(1)
    b, a = gates.float().chunk(2, dim=1)
    strengths = b.sigmoid()[..., None, None]
    kept = torch.exp(-decay.rate * functional.softplus(a + decay.bias))[..., None, None]
    writes = batch.writes.tolist()
    outputs = []
    for start, end, memory in _runs(batch, cache.memory):
        for t in range(start, end):
            memory = memory * kept[t]  # [heads, key size, value size]
            delta = (values[t] - keys[t] @ memory) * strengths[t]  # [heads, 1, value size]
            memory.addcmul_(keys[t].mT, delta)
            outputs.append((queries[t] @ memory).flatten())
            if writes[t] != NO_SLOT:
                cache.memory[writes[t]] = memory
    return torch.stack(outputs).mul_(key_size**-0.5).to(qkv.dtype)


def gate(
    x: Tensor,
    gates: Tensor | None,
    activation: GateActivation = "sigmoid",
    residual: Tensor | None = None,
) -> Tensor:
    """x * activation(gates) + residual, for [rows, width]. `gates` may be [rows, 1]."""
    if gates is not None:
        x = x * (functional.silu(gates) if activation == "silu" else gates.sigmoid())
    return x if residual is None else x + residual


def _runs(batch: StateBatch, states: Tensor) -> Iterator[tuple[int, int, Tensor]]:
    """Each run's first token, its end, and the state before it."""
    reads = batch.reads.tolist()
    starts = [token for token, slot in enumerate(reads) if slot != PREVIOUS_TOKEN]
    for start, end in pairwise([*starts, len(reads)]):
        slot = reads[start]
        yield start, end, states.new_zeros(states.shape[1:]) if slot == NO_SLOT else states[slot]
