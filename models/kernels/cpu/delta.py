"""Python bindings of the gated delta-net's C++ kernels."""

import torch
from torch import Tensor

from foveate.models.kernels.cpu.addresses import ACTIVATIONS, CONV, DELTA_RULE, GATE, address
from foveate.models.kernels.cpu.calls import ExtensionKernels
from foveate.models.kernels.datatypes import Activation
from foveate.models.kernels.delta import Decay, GateActivation, RecurrentCache, StateBatch


class DeltaKernels(ExtensionKernels):
    def causal_conv(
        self,
        x: Tensor,
        weight: Tensor,
        activation: Activation,
        cache: RecurrentCache,
        batch: StateBatch,
    ) -> Tensor:
        tokens = len(x)
        taps, channels = weight.shape
        slots = len(cache.inputs)
        out = self._empty(tokens, channels)
        self._call(
            CONV,
            address(x, (tokens, channels)),
            address(weight, (taps, channels)),
            address(cache.inputs, (slots, taps - 1, channels)),
            out.data_ptr(), *_fields(batch, tokens, slots), channels, taps, ACTIVATIONS[activation],
        )  # fmt: skip
        return out

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, decay: Decay, cache: RecurrentCache, batch: StateBatch
    ) -> Tensor:
        tokens, width = qkv.shape
        slots, heads, key_size, value_size = cache.memory.shape
        key_heads = (width - heads * value_size) // (2 * key_size)
        out = self._empty(tokens, heads * value_size)
        self._call(
            DELTA_RULE,
            address(qkv, (tokens, 2 * key_heads * key_size + heads * value_size)),
            address(gates, (tokens, 2 * heads)),
            address(decay.rate, (heads,)),
            address(decay.bias, (heads,)),
            address(cache.memory, (slots, heads, key_size, value_size)),
            out.data_ptr(), *_fields(batch, tokens, slots), heads, key_heads, key_size, value_size,
        )  # fmt: skip
        return out

    def gate(
        self,
        x: Tensor,
        gates: Tensor | None,
        activation: GateActivation = "sigmoid",
        residual: Tensor | None = None,
    ) -> Tensor:
        rows, width = x.shape
        gate_width = width if gates is None else gates.shape[1]
        out = self._empty(rows, width)
        self._call(
            GATE,
            address(x, (rows, width)),
            0 if gates is None else address(gates, (rows, gate_width)),
            0 if residual is None else address(residual, (rows, width)),
            out.data_ptr(), rows, width, gate_width, activation == "silu",
        )  # fmt: skip
        return out


def _fields(batch: StateBatch, tokens: int, slots: int) -> tuple[int, ...]:
    """Those of `StateBatch` in csrc/delta_args.h."""
    reads, writes = (address(part, (tokens,), torch.int64) for part in (batch.reads, batch.writes))
    return reads, writes, tokens, slots
