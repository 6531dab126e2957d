"""A tiny InternVL checkpoint in transformers' format, and transformers' answers for any such."""

import transformers
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import GotOcr2ImageProcessorPil

from tests.support.checkpoints.tiny_checkpoints import (
    DECODER_SIZES,
    PillowReference,
    byte_tokenizer,
    chatml_template,
    save_processor,
    save_random_model,
)

TEMPLATE = chatml_template("<IMG_CONTEXT>\n")
_IMAGE_TOKENS = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": "<IMG_CONTEXT>",
    "video_token": "<video>",
}
# How the 6B tower differs from the 300M.
TOWER_6B = {"norm_type": "rms_norm", "use_qk_norm": True, "attention_bias": False}
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e6}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def save_tiny_checkpoint(
    folder, *, tied=False, vision_config=None, tile=32, images=None, top_config=None, **text_config
):
    """A tile gives a row for every 16 by 16 pixels. An image has up to 6 tiles, and a thumbnail."""
    tokenizer = byte_tokenizer(
        transformers.Qwen2Tokenizer,
        ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *_IMAGE_TOKENS.values()],
        eos_token="<|im_end|>",
        extra_special_tokens=dict(_IMAGE_TOKENS),
    )
    settings = {"size": {"height": tile, "width": tile}, "max_patches": 6, **(images or {})}
    images = GotOcr2ImageProcessorPil(**settings)
    rows = (tile // 16) ** 2
    save_processor(folder, "InternVLProcessor", images, tokenizer, TEMPLATE, image_seq_length=rows)
    config = transformers.InternVLConfig(
        text_config={
            "model_type": "qwen2",
            **DECODER_SIZES,
            "eos_token_id": tokenizer.eos_token_id,
            **text_config,
        },
        vision_config={
            "hidden_size": 32,
            "intermediate_size": 44,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "attention_bias": True,
            "image_size": [32, 32],
            "patch_size": [8, 8],
            **(vision_config or {}),
        },
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=rows,
        tie_word_embeddings=tied,
        **(top_config or {}),
    )
    save_random_model(folder, transformers.InternVLForConditionalGeneration, config)
    return folder


def reference(folder):
    return PillowReference(folder, transformers.InternVLProcessor, GotOcr2ImageProcessorPil)
