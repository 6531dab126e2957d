"""Reads the config of Gemma 3's text model, whose windowed and global layers differ in rope."""

from dataclasses import replace

from foveate.models.layers.attention import AttentionConfig, GroupedAttentionConfig
from foveate.models.layers.decoder_config import DecoderType, NormNames, read_layer_types
from foveate.models.layers.rope import RopeConfig
from foveate.models.loading.config import Config


def _read_layers(config: Config, attention: AttentionConfig, layers: int) -> list[AttentionConfig]:
    assert isinstance(attention, GroupedAttentionConfig)
    config.expect(use_bidirectional_attention=False)
    # Null in the published models. transformers applies neither to a model with images.
    config.assume(attn_logit_softcapping=None, final_logit_softcapping=None)
    config.ignore("cache_implementation")
    scalar = config.get("query_pre_attn_scalar", 256.0)
    if scalar <= 0:
        raise config.error("query_pre_attn_scalar", "must be positive")
    full = replace(attention, scale=scalar**-0.5)
    windowed = replace(full, window=config.size("sliding_window", 4096), local_rope=True)
    interval = config.size("sliding_window_pattern", 6)
    kinds = read_layer_types(config, layers, "sliding_attention", interval)
    return [full if kind == "full_attention" else windowed for kind in kinds]


def _read_ropes(config: Config, size: int) -> tuple[RopeConfig, RopeConfig]:
    """transformers 5 has parameters for each type of layer. Older keys fill in or update them."""
    parameters = config.section("rope_parameters")
    full = parameters.section("full_attention")
    scaling = config.section("rope_scaling")
    if scaling.values:
        full.ignore("*")  # read below, as keys of rope_scaling
        full = replace(
            scaling, values={**(full.values or {"rope_type": "default"}), **scaling.values}
        )
    windowed = parameters.section("sliding_attention")
    local = RopeConfig.read(config, size, parameters=windowed, theta_key="rope_local_base_freq")
    if local.switch is not None:
        raise windowed.unsupported("rope_type", "is longrope, which cannot run in windowed layers")
    return RopeConfig.read(config, size, parameters=full), local


GEMMA3 = DecoderType(
    head_norm=True,
    norm_offset=1.0,
    norms=NormNames(
        mlp="pre_feedforward_layernorm",
        after_attention="post_attention_layernorm",
        after_mlp="post_feedforward_layernorm",
    ),
    scaled_embeddings=True,
    activation_key="hidden_activation",
    read_layers=_read_layers,
    read_ropes=_read_ropes,
).with_defaults(
    vocab_size=262208,
    hidden_size=2304,
    intermediate_size=9216,
    num_hidden_layers=26,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=256,
    hidden_activation="gelu_pytorch_tanh",
    max_position_embeddings=131072,
    rope_theta=1e6,
)
