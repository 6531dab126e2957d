"""Test cases for the gated delta-net's kernels."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from foveate.models.kernels.cases.inputs import Case, CaseInputs, DeltaSizes, Sizes
from foveate.models.kernels.delta import Decay, RecurrentCache, StateBatch
from foveate.models.kernels.delta_slots import NO_SLOT, PREVIOUS_TOKEN

_SLOTS = 10
# Each chunk's tokens, the slot that it reads, and by token the slots that it writes.
_CHUNKS: list[tuple[int, int, dict[int, int]]] = [
    (7, NO_SLOT, {1: 2, 6: 3}),  # a new prompt, with a snapshot
    (1, 0, {0: 4}),  # decoding, and then two drafts as rows of their own
    (1, PREVIOUS_TOKEN, {0: 5}),
    (1, PREVIOUS_TOKEN, {0: 6}),
    (5, 1, {4: 7}),  # two prompts that go on from one snapshot
    (2, 1, {1: 8}),
    (1, NO_SLOT, {}),  # padding
    (0, NO_SLOT, {}),
]
_TOKENS = sum(count for count, _, _ in _CHUNKS)


def delta_cases(sizes: Sizes) -> Iterator[Case]:
    if sizes.delta:
        yield Case("causal_conv", "", partial(_causal_conv, sizes.delta))
        yield Case("delta_rule", "", partial(_delta_rule, sizes.delta))
    if sizes.delta or sizes.adds_after_norms:
        yield Case("gate", "", _gate)


def _batch(make: CaseInputs) -> StateBatch:
    reads = []
    writes = []
    starts = [0]
    for count, read, slots in _CHUNKS:
        reads += [PREVIOUS_TOKEN if token else read for token in range(count)]
        writes += [slots.get(token, NO_SLOT) for token in range(count)]
        starts.append(len(reads))
    return StateBatch(*(make.to_device(torch.tensor(part)) for part in (reads, writes, starts)))


def _cache(make: CaseInputs, sizes: DeltaSizes) -> RecurrentCache:
    """Random in every slot, which reveals a read or a write of the wrong one."""
    channels = 2 * sizes.key_heads * sizes.key_size + sizes.heads * sizes.value_size
    memory = make.random(_SLOTS, sizes.heads, sizes.key_size, sizes.value_size).float()
    inputs = make.normal(_SLOTS, sizes.taps - 1, channels)
    return RecurrentCache(inputs, memory.to(make.kernels.device))


def _causal_conv(delta: DeltaSizes, make: CaseInputs, sizes: Sizes) -> list[Tensor]:
    cache = _cache(make, delta)
    channels = cache.inputs.shape[2]
    x = make.normal(_TOKENS, channels)
    weight = make.normal(delta.taps, channels)
    out = make.kernels.causal_conv(x, weight, sizes.activation, cache, _batch(make))
    return [torch.cat([out, cache.inputs.flatten(0, 1)])]


def _delta_rule(delta: DeltaSizes, make: CaseInputs, _sizes: Sizes) -> list[Tensor]:
    cache = _cache(make, delta)
    qkv = make.normal(_TOKENS, cache.inputs.shape[2])
    gates = make.normal(_TOKENS, 2 * delta.heads)
    log_rate, bias = make.random(2, delta.heads).float().to(make.kernels.device)
    decay = Decay(log_rate.exp() / 4, bias.clone())
    out = make.kernels.delta_rule(qkv, gates, decay, cache, _batch(make))
    return [out, cache.memory.flatten(2)]


def _gate(make: CaseInputs, sizes: Sizes) -> list[Tensor]:
    x, gates, residual = (make.normal(37, sizes.hidden) for _ in range(3))
    gate = partial(make.kernels.gate, x)
    return [
        gate(gates),
        gate(gates, "silu"),
        gate(make.normal(37, 1), residual=residual),
        gate(None, residual=residual),
    ]
