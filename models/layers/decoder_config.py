"""Reads a decoder's config, for each type of text model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from foveate.models.kernels.reference import Activation
from foveate.models.layers.attention import AttentionConfig, GroupedAttentionConfig
from foveate.models.layers.cache_layout import CacheLayout
from foveate.models.layers.experts import ExpertsConfig
from foveate.models.layers.mlp import ACTIVATIONS
from foveate.models.layers.rope import MRope, RopeConfig, rope_parameters
from foveate.models.loading.config import Config

_FULL = "full_attention"
Windows = list[int | None]  # for each layer, the keys that a token sees, or None for all


def read_layer_types(config: Config, layers: int, other: str, interval: int) -> list[str]:
    """Each layer's type, full or `other`. Without `layer_types`, every interval-th one is full."""
    kinds = config.optional("layer_types", list)
    if kinds is None:
        return [other if (layer + 1) % interval else _FULL for layer in range(layers)]
    if len(kinds) != layers:
        raise config.error("layer_types", f"must have an entry for each of the {layers} layers")
    if any(kind not in (_FULL, other) for kind in kinds):
        raise config.unsupported("layer_types", f"may hold only {_FULL} and {other}")
    return kinds


def no_windows(config: Config, layers: int) -> Windows:
    config.expect(layer_types=[_FULL] * layers)
    return [None] * layers


def sliding_windows(config: Config, layers: int, first_layer: int = 0) -> Windows:
    """`sliding_window` on the layers that `layer_types` names, or else from `first_layer` on."""
    is_given = "sliding_window" in config.values  # null turns the default off
    window = config.optional("sliding_window", int) if is_given else config.get("sliding_window", 0)
    if config.optional("layer_types", list) is None:
        return [window if window and layer >= first_layer else None for layer in range(layers)]
    kinds = read_layer_types(config, layers, "sliding_attention", 1)
    return [window if window and kind != _FULL else None for kind in kinds]


def qwen_windows(config: Config, layers: int) -> Windows:
    first_layer = config.get("max_window_layers", 0)
    windows = sliding_windows(config, layers, first_layer)
    return windows if config.get("use_sliding_window", False) else [None] * layers


def qwen_moe_windows(config: Config, layers: int) -> Windows:
    config.ignore("max_window_layers")  # here a window applies to all layers
    windows = sliding_windows(config, layers)
    return windows if config.get("use_sliding_window", False) else [None] * layers


class NormNames(NamedTuple):
    """A layer's norms in a checkpoint. Some models also normalise each branch's output."""

    attention: str = "input_layernorm"
    mlp: str = "post_attention_layernorm"
    after_attention: str | None = None
    after_mlp: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class DecoderType:
    """How a type of text model differs from Llama."""

    defaults: Mapping[str, Any] = field(default_factory=dict)  # the values of omitted keys
    qkv_bias: bool = False  # q, k and v always have a bias, and the output never has one
    head_norm: bool = False  # each query and key head has an RMSNorm
    has_yarn: bool = True  # False where the publisher's "yarn" is not transformers'
    partial_rope: bool = False  # `partial_rotary_factor` applies
    interleaved_rope: bool = False  # neighbouring dimensions rotate as pairs
    mrope: MRope | None = None
    norms: NormNames = field(default_factory=NormNames)
    norm_offset: float = 0.0  # added to every RMSNorm's weight
    scaled_embeddings: bool = False  # by the square root of their width
    activation_key: str = "hidden_act"
    read_windows: Callable[[Config, int], Windows] = no_windows
    # In place of `read_windows`, where layers differ in more: from the common spec to each layer's.
    read_layers: Callable[[Config, AttentionConfig, int], list[AttentionConfig]] | None = None
    # From a head's size to `rope` and `local_rope`, for a model that has both.
    read_ropes: Callable[[Config, int], tuple[RopeConfig, RopeConfig]] | None = None
    read_experts: Callable[[Config, int], ExpertsConfig | None] | None = None

    def with_defaults(self, **defaults: Any) -> "DecoderType":
        return replace(self, defaults={**self.defaults, **defaults})


MISTRAL = DecoderType(read_windows=sliding_windows).with_defaults(
    intermediate_size=14336,
    num_key_value_heads=8,
    max_position_embeddings=131072,
    sliding_window=4096,
)
QWEN2 = DecoderType(qkv_bias=True, read_windows=qwen_windows).with_defaults(
    vocab_size=151936,
    intermediate_size=22016,
    num_key_value_heads=32,
    max_position_embeddings=32768,
    sliding_window=4096,
    max_window_layers=28,
)
QWEN3 = replace(QWEN2, qkv_bias=False, head_norm=True).with_defaults(head_dim=128)
QWEN3_MOE = DecoderType(
    head_norm=True, read_windows=qwen_moe_windows, read_experts=ExpertsConfig.read_qwen
).with_defaults(
    vocab_size=151936,
    hidden_size=2048,
    intermediate_size=6144,
    num_hidden_layers=24,
    num_key_value_heads=4,
    max_position_embeddings=32768,
    sliding_window=4096,
    num_experts_per_tok=8,
)
DECODER_TYPES = {
    "llama": DecoderType(),
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class DecoderConfig:
    vocab_size: int
    hidden: int
    mlp_width: int
    mlp_bias: bool
    activation: Activation
    eps: float
    max_positions: int
    tied_head: bool
    eos_ids: frozenset[int]
    attention: tuple[AttentionConfig, ...]  # one spec for each layer
    rope: RopeConfig
    local_rope: RopeConfig | None = None  # for the layers whose spec asks for it
    norms: NormNames = field(default_factory=NormNames)
    norm_offset: float = 0.0
    scaled_embeddings: bool = False
    experts: ExpertsConfig | None = None
    deepstack_layers: int = 0  # after each of the first layers, image tokens get more features

    @classmethod
    def read(
        cls,
        config: Config,
        kind: DecoderType | None = None,
        attention: AttentionConfig | None = None,
    ) -> "DecoderConfig":
        """Without `kind`, the config's `model_type` chooses it."""
        kind = kind or config.choice("model_type", "llama", DECODER_TYPES)
        config = replace(config, defaults=kind.defaults)
        config.expect(is_causal=True, per_layer_config={})
        hidden = config.size("hidden_size", 4096)
        attention = attention or GroupedAttentionConfig.read(
            config, hidden, kind.qkv_bias, kind.head_norm, kind.norm_offset
        )
        size = attention.rotary_size
        local_rope = None
        if kind.read_ropes:
            rope, local_rope = kind.read_ropes(config, size)
        else:
            rope = RopeConfig.read(config, size, kind.has_yarn, may_be_partial=kind.partial_rope)
        frequencies = len(rope.frequencies)
        if kind.mrope:
            rope = replace(rope, axes=kind.mrope.axes(rope_parameters(config), frequencies))
        if kind.interleaved_rope:
            assert isinstance(attention, GroupedAttentionConfig)
            attention = replace(attention, interleaved_rope=2 * frequencies)
        max_positions = max(config.size("max_position_embeddings", 2048), rope.extended_length)
        layers = config.size("num_hidden_layers", 32)
        if kind.read_layers:
            specs = kind.read_layers(config, attention, layers)
        else:
            specs = [replace(attention, window=own) for own in kind.read_windows(config, layers)]
        if any(spec.window is not None and spec.window < 1 for spec in specs):
            raise config.error("sliding_window", "must be at least 1")
        return cls(
            vocab_size=config.size("vocab_size", 32000),
            hidden=hidden,
            mlp_width=config.size("intermediate_size", 11008),
            mlp_bias=config.get("mlp_bias", False),
            activation=config.choice(kind.activation_key, "silu", ACTIVATIONS),
            eps=config.get("rms_norm_eps", 1e-6),
            max_positions=max_positions,
            tied_head=config.get("tie_word_embeddings", False),
            eos_ids=config.ids("eos_token_id"),
            attention=tuple(
                replace(spec, window=None) if (spec.window or 0) >= max_positions else spec
                for spec in specs
            ),
            rope=rope,
            local_rope=local_rope,
            norms=kind.norms,
            norm_offset=kind.norm_offset,
            scaled_embeddings=kind.scaled_embeddings,
            experts=kind.read_experts(config, layers) if kind.read_experts else None,
        )

    @property
    def layers(self) -> int:
        return len(self.attention)

    @property
    def cache_layout(self) -> CacheLayout:
        return CacheLayout.of(self.attention)

    @property
    def image_row_width(self) -> int:
        """An encoder row is a token's embedding, then its features for each DeepStack layer."""
        return self.hidden * (1 + self.deepstack_layers)
