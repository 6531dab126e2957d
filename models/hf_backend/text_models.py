"""The text models that our decoder runs behind transformers' tower."""

from dataclasses import replace
from typing import Any

from foveate.models.errors import UnsupportedVariantError
from foveate.models.families.qwen2_vl import QWEN2_VL
from foveate.models.families.qwen3_5 import Qwen35Config, Qwen35MoeConfig
from foveate.models.families.qwen3_vl import Qwen3VlConfig, Qwen3VlMoeConfig
from foveate.models.layers.decoder_config import (
    DECODER_TYPES,
    MISTRAL,
    DecoderConfig,
    DecoderType,
    NormNames,
)
from foveate.models.layers.experts import ExpertsConfig
from foveate.models.layers.rope import MRope, rope_parameters
from foveate.models.loading.config import Config


def _deepseek_ocr_experts(config: Config, layers: int) -> ExpertsConfig | None:
    """transformers lists the layers with experts, and always takes the plain softmax."""
    experts = ExpertsConfig.read_deepseek(config, layers)
    kinds = config.require("mlp_layer_types", list)
    return experts and replace(
        experts,
        layers=frozenset(layer for layer, kind in enumerate(kinds) if kind == "sparse"),
        routing=replace(experts.routing, sigmoid=False, normalised=False),
    )


_GLM = DecoderType(
    partial_rope=True,
    interleaved_rope=True,
    mrope=MRope((8, 12, 12)),
    norms=NormNames(after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm"),
)

# By `model_type`. The check at startup uses a short prompt, so list a type only after reading its
# code for anything that depends on a sequence's length.
_TEXT_MODELS = {
    **DECODER_TYPES,
    "deepseek_ocr2_text": DecoderType(read_experts=_deepseek_ocr_experts),
    "glm4v_text": replace(_GLM, qkv_bias=True),
    "glm_ocr_text": _GLM,
    "ministral": MISTRAL,
    "ministral3": MISTRAL,
    "paddleocr_vl_text": DecoderType(mrope=MRope((16, 24, 24))),
    "qwen2_5_vl_text": QWEN2_VL,
    "qwen2_vl_text": QWEN2_VL,
    "qwen3_5_text": Qwen35Config.decoder_type,
    "qwen3_5_moe_text": Qwen35MoeConfig.decoder_type,
    "qwen3_vl_text": Qwen3VlConfig.decoder_type,
    "qwen3_vl_moe_text": Qwen3VlMoeConfig.decoder_type,
}


def read_decoder(text_config: Any, source: str, max_model_len: int | None) -> DecoderConfig:
    """Reads transformers' config object, in which every default is filled in."""
    kind = _TEXT_MODELS.get(text_config.model_type)
    if kind is None:
        raise UnsupportedVariantError(
            f"Foveate's decoder does not run text models of type {text_config.model_type!r}."
        )
    config = Config({"text_config": text_config.to_dict()}, source).section("text_config")
    decoder = DecoderConfig.read(config, kind)
    parameters = rope_parameters(config)
    if parameters.get("llama_4_scaling_beta", 0.0):
        unscaled = parameters.size("original_max_position_embeddings")
        if (max_model_len or decoder.max_positions) > unscaled:
            raise parameters.unsupported(
                "llama_4_scaling_beta",
                f"scales attention beyond {unscaled} tokens, which cannot run here: with "
                f"max_model_len={unscaled} or less, this model runs on Foveate's decoder",
            )
    return decoder
