"""The gated delta-net: a recurrent layer in place of attention, whose state has a fixed size."""

from dataclasses import dataclass

import torch
from torch import Tensor

from foveate.models.kernels.delta import Decay, RecurrentCache
from foveate.models.kernels.reference import Activation, Kernels
from foveate.models.layers.attention import Attention, AttentionConfig, StepContext
from foveate.models.layers.linear import Linear
from foveate.models.layers.mlp import ACTIVATIONS
from foveate.models.layers.norm import RmsNorm
from foveate.models.loading.config import Config
from foveate.models.loading.weights import Weights
from foveate.models.parallel import TPGroup, length, scaled


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaNetConfig(AttentionConfig):
    """`heads` counts the value heads. `kv_heads` and `head_size` are the queries' and keys'."""

    module = "linear_attn"
    is_recurrent = True

    value_size: int
    taps: int  # of the convolution
    activation: Activation
    eps: float

    @classmethod
    def read(cls, config: Config) -> "DeltaNetConfig":
        heads = config.size("linear_num_value_heads", 32)
        key_heads = config.size("linear_num_key_heads", 16)
        if heads % key_heads:
            raise config.error("linear_num_key_heads", f"must divide the {heads} value heads")
        return cls(
            heads=heads,
            kv_heads=key_heads,
            head_size=config.size("linear_key_head_dim", 128),
            value_size=config.size("linear_value_head_dim", 128),
            taps=config.size("linear_conv_kernel_dim", 4),
            activation=config.choice("hidden_act", "silu", ACTIVATIONS),
            eps=config.get("rms_norm_eps", 1e-6),
        )

    def build(self, weights: Weights, hidden: int) -> Attention:
        return GatedDeltaNet(weights, self, hidden)

    def channels(self, tp_group: TPGroup) -> int:
        """The width of a token's queries, keys and values on this rank."""
        heads, key_heads = map(length, self.shard(tp_group))
        return 2 * key_heads * self.head_size + heads * self.value_size

    def cached_per_token(self, tp_group: TPGroup) -> int:
        return 0

    def state_bytes(self, tp_group: TPGroup, dtype: torch.dtype) -> int:
        memory = length(self.shard(tp_group).heads) * self.head_size * self.value_size
        inputs = (self.taps - 1) * self.channels(tp_group)
        return memory * torch.float32.itemsize + inputs * dtype.itemsize

    def allocate_states(self, kernels: Kernels, tp_group: TPGroup, slots: int) -> RecurrentCache:
        """Never zeroed: a slot is written whole before it is read."""
        heads = length(self.shard(tp_group).heads)
        memory = (slots, heads, self.head_size, self.value_size)
        inputs = (slots, self.taps - 1, self.channels(tp_group))
        return RecurrentCache(
            torch.empty(inputs, dtype=kernels.dtype, device=kernels.device),
            torch.empty(memory, dtype=torch.float32, device=kernels.device),
        )


class GatedDeltaNet:
    def __init__(self, weights: Weights, config: DeltaNetConfig, hidden: int) -> None:
        self._kernels = weights.kernels
        self._config = config
        device = weights.kernels.device
        heads, key_heads = config.shard(weights.tp_group)
        key_width = config.kv_heads * config.head_size
        width = config.heads * config.value_size
        values = scaled(heads, config.value_size)
        all_channels = config.channels(TPGroup())
        queries_and_keys = torch.arange(2 * key_width, device="cpu").view(2, key_width)
        channels = torch.cat(
            [
                queries_and_keys[:, scaled(key_heads, config.head_size)].flatten(),
                torch.arange(2 * key_width, all_channels, device="cpu")[values],
            ]
        )
        self._qkv = Linear.load(weights, {"in_proj_qkv": all_channels}, hidden, rows=[channels])
        self._z = Linear.load(weights, {"in_proj_z": width}, hidden, rows=[values])
        names = dict.fromkeys(("in_proj_b", "in_proj_a"), config.heads)
        self._gates = Linear.load(weights.for_role("exact"), names, hidden, rows=[heads, heads])
        taps = weights.load("conv1d.weight", all_channels, 1, config.taps)
        self._taps = taps[:, 0].index_select(0, channels.to(device)).T.contiguous()
        log_rate, bias = (
            weights.stored(name, config.heads)[heads].to(device, torch.float32, copy=True)
            for name in ("A_log", "dt_bias")
        )
        self._decay = Decay(log_rate.exp_(), bias)
        self._norm = RmsNorm(weights / "norm", config.value_size, config.eps)
        self._out = Linear.load_columns(weights / "out_proj", hidden, width, values)

    def __call__(
        self, x: Tensor, residual: Tensor | None, cache: RecurrentCache, step: StepContext
    ) -> Tensor:
        kernels = self._kernels
        config = self._config
        assert step.states is not None, "the decoder gives them to recurrent layers"
        qkv = kernels.causal_conv(self._qkv(x), self._taps, config.activation, cache, step.states)
        recalled = kernels.delta_rule(qkv, self._gates(x), self._decay, cache, step.states)
        normed = self._norm(recalled.view(-1, config.value_size)).view(recalled.shape)
        return self._out(kernels.gate(normed, self._z(x), "silu"), residual=residual)
