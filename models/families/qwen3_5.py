"""Qwen3.5, dense or mixture of experts: Qwen3-VL's tower, and a mostly recurrent decoder.

Three layers in four are gated delta-nets. The fourth has attention with an output gate.
"""

from dataclasses import replace
from typing import ClassVar, Self

from foveate.models.families.qwen3_vl import Qwen3Vl, Qwen3VlConfig
from foveate.models.layers.attention import AttentionConfig, GroupedAttentionConfig
from foveate.models.layers.decoder_config import DecoderType, read_layer_types
from foveate.models.layers.delta_net import DeltaNetConfig
from foveate.models.layers.experts import ExpertsConfig
from foveate.models.layers.rope import MRope
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.config import Config
from foveate.models.loading.weights import Weights


def _read_layers(config: Config, attention: AttentionConfig, layers: int) -> list[AttentionConfig]:
    assert isinstance(attention, GroupedAttentionConfig)
    config.expect(attn_output_gate=True)
    config.expect_any("output_gate_type", "silu", "swish")
    config.assume(mamba_ssm_dtype="float32", mlp_only_layers=[])
    config.ignore("mtp_*")  # the draft layer, which is not run
    specs = {
        "linear_attention": DeltaNetConfig.read(config),
        "full_attention": replace(attention, output_gate=True),
    }
    interval = config.size("full_attention_interval", 4)
    return [specs[kind] for kind in read_layer_types(config, layers, "linear_attention", interval)]


def _read_experts(config: Config, layers: int) -> ExpertsConfig | None:
    """Every layer has experts, whatever the keys of earlier generations say."""
    dense_keys = {"decoder_sparse_step": 1, "mlp_only_layers": []}
    config.assume(**dense_keys)
    values = {key: value for key, value in config.values.items() if key not in dense_keys}
    experts = ExpertsConfig.read_qwen(
        replace(config, values=values), layers, always_normalised=True
    )
    width = config.size("shared_expert_intermediate_size", 512)
    return experts and replace(experts, gated_shared_width=width)


_DENSE = DecoderType(
    head_norm=True,
    norm_offset=1.0,
    partial_rope=True,
    mrope=MRope((11, 11, 10), interleaved=True),
    read_layers=_read_layers,
).with_defaults(
    vocab_size=248320,
    intermediate_size=12288,
    num_attention_heads=16,
    num_key_value_heads=4,
    head_dim=256,
    max_position_embeddings=32768,
    partial_rotary_factor=0.25,
)
_EXPERTS = replace(_DENSE, read_experts=_read_experts).with_defaults(
    hidden_size=2048,
    intermediate_size=1,  # no layer has a dense MLP
    num_hidden_layers=40,
    num_key_value_heads=2,
    moe_intermediate_size=512,
    num_experts=256,
    num_experts_per_tok=8,
)


class Qwen35Config(Qwen3VlConfig):
    decoder_type: ClassVar[DecoderType] = _DENSE

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        checkpoint.config.assume(language_model_only=False)
        return replace(super().read(checkpoint), model_class=Qwen35)

    @staticmethod
    def _read_deepstack_blocks(vision: Config) -> tuple[int, ...]:
        vision.assume(deepstack_visual_indexes=[])
        return ()


class Qwen35MoeConfig(Qwen35Config):
    decoder_type = _EXPERTS


class Qwen35(Qwen3Vl):
    def __init__(self, weights: Weights, config: Qwen35Config) -> None:
        super().__init__(weights, config)
        weights.skip("mtp")
