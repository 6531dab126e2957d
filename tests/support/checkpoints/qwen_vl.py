"""Tiny Qwen-VL checkpoints of each generation, and transformers' answers for any such one."""

import torch
import transformers
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.checkpoints.tiny_checkpoints import (
    DECODER_SIZES,
    PillowReference,
    byte_tokenizer,
    chatml_template,
    save_processor,
    save_random_model,
)

TEMPLATE = chatml_template("<|vision_start|><|image_pad|><|vision_end|>")
_SPECIAL_TOKENS = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
]
# By model type: the prefix of transformers' classes, and the tiny tower.
_QWEN3_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 44,
    "deepstack_visual_indexes": [0, 1],
    "num_position_embeddings": 25,
}
KINDS = {
    "qwen2_vl": ("Qwen2VL", {"embed_dim": 32, "mlp_ratio": 2}),
    "qwen2_5_vl": (
        "Qwen2_5_VL",
        {
            "hidden_size": 32,
            "intermediate_size": 44,
            "fullatt_block_indexes": [1],
            "window_size": 16,
        },
    ),
    "qwen3_vl": ("Qwen3VL", _QWEN3_TOWER),
    "qwen3_vl_moe": ("Qwen3VLMoe", _QWEN3_TOWER),
}
_QWEN3_5_TOWER = _QWEN3_TOWER | {"deepstack_visual_indexes": []}
RECURRENT_KINDS = {
    "qwen3_5": ("Qwen3_5", _QWEN3_5_TOWER),
    "qwen3_5_moe": ("Qwen3_5Moe", _QWEN3_5_TOWER),
}
_ALL_KINDS = KINDS | RECURRENT_KINDS
# Two ranks get uneven shares of these heads and of an expert's width.
_QWEN3_DECODER = {
    "head_dim": 16,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "num_hidden_layers": 3,
}
_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 21,
    "mlp_only_layers": [1],
}


_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
    "partial_rotary_factor": 0.5,
}


def model_class(kind):
    return getattr(transformers, f"{_ALL_KINDS[kind][0]}ForConditionalGeneration")


def _processor_name(kind):
    return (
        "Qwen3VLProcessor"
        if kind in RECURRENT_KINDS
        else KINDS[kind][0].removesuffix("Moe") + "Processor"
    )


def save_tiny_checkpoint(
    folder, kind="qwen2_5_vl", *, tied=False, vision_config=None, **text_config
):
    """A token is 8 by 8 pixels, a window 2 by 2 tokens, and an image has 4 to 48 tokens."""
    tokenizer = byte_tokenizer(transformers.Qwen2Tokenizer, _SPECIAL_TOKENS, eos_token="<|im_end|>")
    images = Qwen2VLImageProcessorPil(
        patch_size=4, size={"shortest_edge": 4 * 64, "longest_edge": 48 * 64}
    )
    save_processor(folder, _processor_name(kind), images, tokenizer, TEMPLATE)
    token_id = tokenizer.convert_tokens_to_ids
    sections = [4, 2, 2] if kind.startswith("qwen3") else [2, 3, 3]
    recurrent = {}
    if kind in RECURRENT_KINDS:
        sections = [2, 1, 1]
        recurrent = _DELTA_NET
        if kind.endswith("moe"):
            recurrent = recurrent | {"mlp_only_layers": [], "shared_expert_intermediate_size": 27}
    text_config = {
        **DECODER_SIZES,
        **(_QWEN3_DECODER if kind.startswith("qwen3") else {}),
        **(_EXPERTS if kind.endswith("moe") else {}),
        **recurrent,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections},
        "bos_token_id": token_id("<|endoftext|>"),
        "eos_token_id": tokenizer.eos_token_id,
        **text_config,
    }
    output_width = "hidden_size" if kind == "qwen2_vl" else "out_hidden_size"
    config = model_class(kind).config_class(
        text_config=text_config,
        vision_config={
            "depth": 3,
            "num_heads": 2,
            "patch_size": 4,
            output_width: text_config["hidden_size"],
            **_ALL_KINDS[kind][1],
            **(vision_config or {}),
        },
        image_token_id=token_id("<|image_pad|>"),
        video_token_id=token_id("<|video_pad|>"),
        vision_start_token_id=token_id("<|vision_start|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
        tie_word_embeddings=tied,
    )
    save_random_model(folder, model_class(kind), config)
    return folder


def reference(folder, dtype=torch.float32):
    kind = transformers.AutoConfig.from_pretrained(folder).model_type
    processor_class = getattr(transformers, _processor_name(kind))
    opened = PillowReference(folder, processor_class, Qwen2VLImageProcessorPil, dtype)
    opened.model.set_experts_implementation("eager")  # torch's grouped matmul refuses an odd width
    return opened
