"""A tiny Qwen2.5-VL checkpoint, and transformers' answers for any Qwen2.5-VL checkpoint."""

import transformers
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.tiny_checkpoints import (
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


def save_tiny_checkpoint(folder, *, tied=False, vision_config=None, **text_config):
    """A token is 8 by 8 pixels, a window 2 by 2 tokens, and an image has 4 to 48 tokens."""
    tokenizer = byte_tokenizer(transformers.Qwen2Tokenizer, _SPECIAL_TOKENS, eos_token="<|im_end|>")
    images = Qwen2VLImageProcessorPil(
        patch_size=4, size={"shortest_edge": 4 * 64, "longest_edge": 48 * 64}
    )
    save_processor(folder, "Qwen2_5_VLProcessor", images, tokenizer, TEMPLATE)
    token_id = tokenizer.convert_tokens_to_ids
    text_config = {
        **DECODER_SIZES,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]},
        "bos_token_id": token_id("<|endoftext|>"),
        "eos_token_id": tokenizer.eos_token_id,
        **text_config,
    }
    config = transformers.Qwen2_5_VLConfig(
        text_config=text_config,
        vision_config={
            "depth": 2,
            "fullatt_block_indexes": [1],
            "hidden_size": 32,
            "intermediate_size": 44,
            "num_heads": 2,
            "out_hidden_size": text_config["hidden_size"],
            "patch_size": 4,
            "window_size": 16,
            **(vision_config or {}),
        },
        image_token_id=token_id("<|image_pad|>"),
        video_token_id=token_id("<|video_pad|>"),
        vision_start_token_id=token_id("<|vision_start|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
        tie_word_embeddings=tied,
    )
    save_random_model(folder, transformers.Qwen2_5_VLForConditionalGeneration, config)
    return folder


def reference(folder):
    return PillowReference(folder, transformers.Qwen2_5_VLProcessor, Qwen2VLImageProcessorPil)
