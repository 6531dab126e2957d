"""A tiny Gemma 3 checkpoint, and transformers' answers for any such one."""

import transformers
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

from tests.support.checkpoints.tiny_checkpoints import (
    DECODER_SIZES,
    PillowReference,
    save_processor,
    save_random_model,
)

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<start_of_turn>' + m.role.replace('assistant', 'model') + '\\n' }}"
    "{% for part in m.content %}{{ '<start_of_image>' if part.type == 'image' else part.text }}"
    "{% endfor %}{{ '<end_of_turn>\\n' }}{% endfor %}"
    "{{ '<start_of_turn>model\\n' if add_generation_prompt }}"
)
PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}
_IMAGE_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
# As in the real tokenizer, these merge across the edges of the text around an image.
_MERGES = [("\n", "\n"), ("\n\n", "\n"), ("▁", "H")]


def _tokenizer():
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_turn>", "<end_of_turn>"]
    tokens = [*specials, *_IMAGE_TOKENS.values(), *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += ["\n", "▁", "H", *map("".join, _MERGES)]
    tokenizer = transformers.GemmaTokenizer(
        vocab={token: n for n, token in enumerate(tokens)},
        merges=_MERGES,
        extra_special_tokens=_IMAGE_TOKENS,
    )
    tokenizer.add_tokens(specials, special_tokens=True)
    return tokenizer


def save_tiny_checkpoint(folder, *, image_tokens=9, tied=False, vision_config=None, **text_config):
    """The window is shorter than an image, and the layers make three KV cache groups.

    With a tied head, random weights repeat one token with certainty, which would hide faults.
    """
    tokenizer = _tokenizer()
    vision_config = {
        "hidden_size": 24,
        "intermediate_size": 44,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 24,
        "patch_size": 4,
        "vision_use_head": False,
        **(vision_config or {}),
    }
    side = vision_config["image_size"]
    images = Gemma3ImageProcessorPil(size={"height": side, "width": side})
    save_processor(
        folder, "Gemma3Processor", images, tokenizer, TEMPLATE, image_seq_length=image_tokens
    )
    config = transformers.Gemma3Config(
        text_config={
            **DECODER_SIZES,
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
            "head_dim": 12,
            "query_pre_attn_scalar": 90,
            "sliding_window": 7,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
            },
            "tie_word_embeddings": tied,
            **text_config,
        },
        vision_config=vision_config,
        mm_tokens_per_image=image_tokens,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
        tie_word_embeddings=tied,
    )
    save_random_model(folder, transformers.Gemma3ForConditionalGeneration, config)
    return folder


class _Reference(PillowReference):
    def _parts(self, images, tokenizer):
        return images, tokenizer


def reference(folder):
    return _Reference(folder, transformers.Gemma3Processor, Gemma3ImageProcessorPil)
