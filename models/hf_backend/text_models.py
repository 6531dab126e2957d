"""The text models that our decoder runs behind transformers' tower."""

from dataclasses import replace
from typing import Any, NamedTuple

from foveate.models.errors import UnsupportedVariantError
from foveate.models.families.qwen3_5 import Qwen35Config, Qwen35MoeConfig
from foveate.models.families.qwen3_vl import Qwen3VlConfig, Qwen3VlMoeConfig
from foveate.models.layers.decoder_config import (
    MISTRAL,
    QWEN2,
    DecoderConfig,
    DecoderType,
    NormNames,
)
from foveate.models.layers.experts import ExpertsConfig
from foveate.models.layers.rope import mrope_axes, rope_parameters
from foveate.models.loading.config import Config


class _TextModel(NamedTuple):
    kind: DecoderType | None = None  # None for a type that the native families know
    mrope_section: list[int] | None = None  # the default, if positions have three axes
    interleaved_axes: bool = False  # the axes take turns among the frequencies
    interleaved_rope: bool = False  # adjacent dimensions rotate as pairs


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
    norms=NormNames(after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm"),
)

# By `model_type`. The check at startup uses a short prompt, so list a type only after reading its
# code for anything that depends on a sequence's length.
_TEXT_MODELS = {
    "deepseek_ocr2_text": _TextModel(DecoderType(read_experts=_deepseek_ocr_experts)),
    "glm4v_text": _TextModel(replace(_GLM, qkv_bias=True), [8, 12, 12], interleaved_rope=True),
    "glm_ocr_text": _TextModel(_GLM, [8, 12, 12], interleaved_rope=True),
    "ministral": _TextModel(MISTRAL),
    "ministral3": _TextModel(MISTRAL),
    "paddleocr_vl_text": _TextModel(DecoderType(), [16, 24, 24]),
    "qwen2_5_vl_text": _TextModel(QWEN2, [16, 24, 24]),
    "qwen2_vl_text": _TextModel(QWEN2, [16, 24, 24]),
    "qwen3_5_text": _TextModel(Qwen35Config.decoder_type, [11, 11, 10], True),
    "qwen3_5_moe_text": _TextModel(Qwen35MoeConfig.decoder_type, [11, 11, 10], True),
    "qwen3_vl_text": _TextModel(Qwen3VlConfig.decoder_type, [24, 20, 20], True),
    "qwen3_vl_moe_text": _TextModel(Qwen3VlMoeConfig.decoder_type, [24, 20, 20], True),
}


def read_decoder(text_config: Any, source: str, max_model_len: int | None) -> DecoderConfig:
    """Reads transformers' config object, in which every default is filled in."""
    values = {"text_config": text_config.to_dict()}
    config = Config(values, source).section("text_config")
    model = _TEXT_MODELS.get(text_config.model_type, _TextModel())
    try:
        decoder = DecoderConfig.read(config, model.kind)
    except UnsupportedVariantError as error:
        if not str(error).startswith("text_config.model_type "):
            raise
        raise UnsupportedVariantError(
            f"Foveate's decoder does not run text models of type {text_config.model_type!r}."
        ) from None
    parameters = rope_parameters(config)
    if parameters.get("llama_4_scaling_beta", 0.0):
        unscaled = parameters.size("original_max_position_embeddings")
        if (max_model_len or decoder.max_positions) > unscaled:
            raise parameters.unsupported(
                "llama_4_scaling_beta",
                f"scales attention beyond {unscaled} tokens, which cannot run here: with "
                f"max_model_len={unscaled} or less, this model runs on Foveate's decoder",
            )
    if model.interleaved_rope:
        change: dict[str, Any] = {"interleaved_rope": 2 * len(decoder.rope.frequencies)}
        specs = tuple(replace(spec, **change) for spec in decoder.attention)
        decoder = replace(decoder, attention=specs)
    if model.mrope_section is None:
        return decoder
    frequencies = len(decoder.rope.frequencies)
    axes = mrope_axes(parameters, frequencies, model.mrope_section, model.interleaved_axes)
    return replace(decoder, rope=replace(decoder.rope, axes=axes))
