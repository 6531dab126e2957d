"""LLaVA-NeXT checkpoints of other sizes, types and tensor names, against transformers."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from foveate import LLM
from tests.support.answers import check_alone, check_together, check_with_drafts
from tests.support.checkpoints.idefics3 import Case, Reference
from tests.support.checkpoints.recipes import CARRIED
from tests.support.pictures import picture

PINPOINTS = [[56, 112], [112, 56], [112, 112], [56, 168]]
TEMPLATE = (
    "{% for part in messages[0].content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
)


def save_checkpoint(folder, decoder, head_size, tower_head_size, dtype, names, **text):
    stored = CARRIED / "llava_next/checkpoint"
    tokenizer = transformers.AutoTokenizer.from_pretrained(stored)
    images = transformers.LlavaNextImageProcessorPil(
        size={"shortest_edge": 56}, crop_size=56, image_grid_pinpoints=PINPOINTS
    )
    transformers.LlavaNextProcessor(
        images, tokenizer, 14, "default", TEMPLATE, num_additional_image_tokens=1
    ).save_pretrained(folder)
    shutil.copyfile(stored / "tokenizer.json", folder / "tokenizer.json")
    sizes = {"intermediate_size": 90, "num_hidden_layers": 3}
    config = transformers.LlavaNextConfig(
        text_config={
            "model_type": decoder,
            "vocab_size": 512,
            "hidden_size": 3 * head_size,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "rope_theta": 5e6,
            **sizes,
            **text,
        },
        vision_config={
            "model_type": "clip_vision_model",
            "image_size": 56,
            "patch_size": 14,
            "hidden_size": 2 * tower_head_size,
            "num_attention_heads": 2,
            **sizes,
        },
        image_grid_pinpoints=PINPOINTS,
        image_token_index=500,
    )
    model = transformers.LlavaNextForConditionalGeneration(config)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        mean = 1.0 if "norm" in name and name.endswith("weight") else 0.0
        weight.data = mean + 0.1 * torch.randn(weight.shape, generator=generator)
    model.to(dtype).save_pretrained(folder)
    if names == "new":
        save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
        assert "model.image_newline" in model.state_dict()
    return folder


@pytest.mark.parametrize(
    "variation",
    [
        ("llama", 96, 72, torch.float16, "old"),
        ("mistral", 80, 80, torch.bfloat16, "new"),
        ("llama", 72, 96, torch.float32, "new"),
    ],
    ids=str,
)
def test_matches_transformers(tmp_path, variation):
    folder = save_checkpoint(tmp_path, *variation)
    reference = Reference(folder)
    images = [picture(150, 50), picture(90, 100, 1)]
    cases = [Case("What is it?", images[:count]) for count in (0, 1, 2)]
    with LLM(folder, dtype="float32") as llm:
        check_together(llm, map(reference.answer, cases))


@pytest.mark.parametrize(
    ("decoder", "text"),
    [
        ("mistral", {"sliding_window": 21}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 2}),
    ],
)
def test_a_context_longer_than_the_sliding_window(tmp_path, decoder, text):
    folder = save_checkpoint(tmp_path, decoder, 32, 32, torch.float32, "new", **text)
    reference = Reference(folder)
    images = [picture(150, 50), picture(90, 100, 1)]
    cases = [reference.answer(Case("What is it? " * 9, images[:count])) for count in (0, 2)]
    options = {"max_num_batched_tokens": 24, "block_size": 4}
    if decoder == "mistral":  # all its layers have the window, so a small cache serves any length
        options["kv_cache_memory_bytes"] = 64 * 3 * 2 * 32 * 4  # 64 tokens
    with LLM(folder, dtype="float32", model_impl="native", **options) as llm:
        assert len(cases[1].prompt_token_ids) > 2 * 64
        check_together(llm, cases)
        assert check_alone(llm, cases[1:] * 2)[-1].num_cached_tokens > 64
        check_with_drafts(llm, cases)
