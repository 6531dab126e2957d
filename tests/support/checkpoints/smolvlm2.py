"""A tiny SmolVLM2 checkpoint, and transformers' answers for any SmolVLM2 checkpoint."""

import transformers
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from tests.support.checkpoints.idefics3 import TEMPLATE
from tests.support.checkpoints.tiny_checkpoints import (
    DECODER_SIZES,
    PillowReference,
    byte_tokenizer,
    save_processor,
    save_random_model,
)

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
_SPECIAL_TOKENS = [
    *("<|endoftext|>", "<|im_start|>", "<end_of_utterance>"),
    *("<global-img>", "<fake_token_around_image>", "<image>"),
    *(f"<row_{y}_col_{x}>" for y in range(1, 7) for x in range(1, 7)),
]


def save_tiny_checkpoint(folder, *, tied=False, vision_config=None, **text_config):
    """Tiles of 32 pixels give 4 rows each. An image has up to 3 by 3 tiles, and a global one."""
    tokenizer = byte_tokenizer(
        transformers.GPT2Tokenizer,
        _SPECIAL_TOKENS,
        bos_token="<|im_start|>",
        eos_token="<end_of_utterance>",
    )
    images = SmolVLMImageProcessorPil(
        size={"longest_edge": 96}, max_image_size={"longest_edge": 32}
    )
    save_processor(folder, "SmolVLMProcessor", images, tokenizer, TEMPLATE, image_seq_len=4)
    pad_token_id = tokenizer.convert_tokens_to_ids("<|endoftext|>")
    config = transformers.SmolVLMConfig(
        text_config={
            "model_type": "llama",
            **DECODER_SIZES,
            "bos_token_id": tokenizer.bos_token_id,
            "eos_token_id": tokenizer.eos_token_id,
            "pad_token_id": pad_token_id,
            **text_config,
        },
        vision_config={
            "hidden_size": 32,
            "intermediate_size": 44,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 8,
            **(vision_config or {}),
        },
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=pad_token_id,
        tie_word_embeddings=tied,
    )
    save_random_model(folder, transformers.SmolVLMForConditionalGeneration, config)
    return folder


def reference(folder):
    return PillowReference(folder, transformers.SmolVLMProcessor, SmolVLMImageProcessorPil)
