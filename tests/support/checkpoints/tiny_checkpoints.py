"""What the builders of tiny checkpoints share, and transformers' answers for those checkpoints."""

import contextlib
import json
from unittest import mock

import torch
import transformers
from tokenizers import pre_tokenizers
from transformers.models.smolvlm import processing_smolvlm

from tests.support.checkpoints.idefics3 import Reference

DECODER_SIZES = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}


def chatml_template(image):
    """`image` is the text that stands for each image."""
    return (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        f"{{{{ {image!r} if part.type == 'image' else part.text }}}}"
        "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
        "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )


def byte_tokenizer(tokenizer_class, special_tokens, **named_tokens):
    """Its tokens are single bytes, and then the special tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocab = {token: n for n, token in enumerate([*alphabet, *special_tokens])}
    tokenizer = tokenizer_class(vocab=vocab, merges=[], **named_tokens)
    tokenizer.add_tokens(special_tokens, special_tokens=True)
    return tokenizer


def save_random_model(folder, model_class, config):
    """The weights are large enough that every input changes the answer."""
    model = model_class(config)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        is_scale = ("norm" in name or "ln_q" in name) and name.endswith("weight")
        mean = 1.0 if is_scale or "lambda" in name else 0.0
        mean = -3.0 if name.endswith("A_log") else mean  # a recurrent state then fades slowly
        weight.data = mean + 0.2 * torch.randn(weight.shape, generator=generator)
    model.to(torch.bfloat16).save_pretrained(folder)


def save_processor(folder, processor_class, images, tokenizer, template, **settings):
    """Writes the files that the published checkpoints have."""
    tokenizer.save_pretrained(folder)
    name = {"processor_class": processor_class}
    (folder / "preprocessor_config.json").write_text(
        json.dumps(json.loads(images.to_json_string()) | name)
    )
    (folder / "processor_config.json").write_text(json.dumps(settings | name))
    (folder / "chat_template.jinja").write_text(template)


class PillowReference(Reference):
    """transformers' answers, from a processor that is put together by hand, with no video part.

    So it needs no torchvision, and shares no loading code with Foveate.
    """

    def __init__(self, folder, processor_class, images_class, dtype=torch.float32):
        stored, _ = processor_class.get_processor_dict(folder)
        settings = {k: v for k, v in stored.items() if k.startswith(("image_seq", "chat_template"))}
        with contextlib.ExitStack() as patches:
            patches.enter_context(
                mock.patch.object(processor_class, "check_argument_for_proper_class")
            )
            patches.enter_context(mock.patch.object(processing_smolvlm, "num2words", str))
            self.processor = processor_class(
                *self._parts(
                    images_class.from_pretrained(folder),
                    transformers.AutoTokenizer.from_pretrained(folder),
                ),
                **settings,
            )
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
        self.model.generation_config.eos_token_id = None

    def _parts(self, images, tokenizer):
        return images, tokenizer, None

    def prompt(self, case):
        text = self.processor.tokenizer.apply_chat_template(
            case.messages,
            chat_template=self.processor.chat_template,
            add_generation_prompt=True,
            tokenize=False,
        )
        return {
            "prompt": text,
            "multi_modal_data": {"image": case.images},
            "mm_processor_kwargs": case.options,
        }
