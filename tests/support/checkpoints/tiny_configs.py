"""Shrinks the default config of any of transformers' architectures.

Image geometry and the text model's head size stay, so the default processor and rope still fit.
"""

import contextlib
import re

import transformers

VOCAB_SIZE = 512
TEXT_WIDTH = "the text model's width"  # as a value in `changes`
_TOWER_WIDTH = 64
_MAX_LAYERS = 4

# Patterns of whole key names.
_TO_TEXT = "out_hidden_size|text_hidden_size|projection_dim|output_dim|llm_hidden_size"
_SIZES = {
    r"\w*intermediate_size\w*|\w*ffn_dim|\w*ffn_hidden_size|mlp_dim|d_ff|dff": 96,
    r"\w*num_(attention_)?heads|\w*attention_heads|n_heads?|resampler_n_heads": 2,
    r"(n_routed|num|num_local|moe_num)_experts": 8,
    r"num_experts_per_tok|moe_k|top_k_experts|moe_topk": 2,
    r"n_group|topk_group|first_k_dense_replace|num_key_value_heads": 1,
    r"vocab_size\w*": VOCAB_SIZE,
    r"sliding_window": 24,
}
_WIDTHS = r"hidden_size|embed_dim|d_model|encoder_hidden_size|word_embed_proj_dim"
_DEPTHS = r"num_hidden_layers|depth|num_layers|layers|(en|de)coder_layers|num_global_layers"
_LAYER_INDICES = r"\w*(_indexes|_indices|_layers)"


def tiny_config(model_type, token_ids, start_from, changes):
    """`token_ids` gives the id for a key such as `image_token_id`. `changes` are merged in last."""
    default = transformers.AutoConfig.for_model(model_type, **start_from)
    text = default.get_text_config(decoder=True)
    head_size = _TOWER_WIDTH // 2
    with contextlib.suppress(AttributeError, RuntimeError, ValueError):
        head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    width = 2 * head_size

    def shrunk(values):
        is_text = values.get("model_type") in (text.model_type, model_type)
        layers = _kept_layers(values)
        return {key: entry(key, value, values, is_text, layers) for key, value in values.items()}

    def entry(key, value, values, is_text, layers):
        if key == "per_layer_config":
            return {
                str(n): own
                for n, old in enumerate(layers)
                for k, own in value.items()
                if int(k) == old
            }
        if isinstance(value, dict):
            return shrunk(value) if key.endswith(("config", "coder")) else value
        if re.fullmatch(r"\w+_token_(id|index)", key):
            return token_ids(key, value)
        if isinstance(value, list) and len(value) == _depth(values) > 2:
            return [value[n] for n in layers]
        if isinstance(value, list) and re.fullmatch(_LAYER_INDICES, key):
            return list(range(len(layers)))[-min(len(value), 1) :] if value else value
        if type(value) is not int or value <= 0:
            return value
        if re.fullmatch(_DEPTHS, key):
            return len(layers)
        if re.fullmatch(_WIDTHS, key):
            return width if is_text else _TOWER_WIDTH
        if re.fullmatch(_TO_TEXT, key):
            return width
        if key == "head_dim" and not is_text:
            return _TOWER_WIDTH // 2
        if key == "num_key_value_heads" and (not is_text or "kv_lora_rank" in values):
            return 2
        return next((size for names, size in _SIZES.items() if re.fullmatch(names, key)), value)

    values = merged(shrunk(default.to_dict()), changes)
    return type(default).from_dict(_with_width(values, width))


def _depth(values):
    depths = (value for key, value in values.items() if re.fullmatch(_DEPTHS, key))
    return next((depth for depth in depths if type(depth) is int), 2)


def _kept_layers(values):
    """The first layer of each kind, and at least two."""
    depth = _depth(values)
    lists = [v for k, v in values.items() if k.endswith("layer_types") and v and len(v) == depth]
    kinds = list(zip(*lists, strict=True))
    first = sorted({kinds.index(kind) for kind in kinds})[:_MAX_LAYERS]
    return first if len(first) > 1 else [0, min(1, depth - 1)]


def merged(values, changes):
    nested = {k: merged(values.get(k) or {}, v) for k, v in changes.items() if isinstance(v, dict)}
    return values | changes | nested


def _with_width(value, width):
    if isinstance(value, dict):
        return {key: _with_width(own, width) for key, own in value.items()}
    return width if value == TEXT_WIDTH else value
