"""A tiny Idefics3 checkpoint, and transformers' answers for any Idefics3 checkpoint."""

from dataclasses import dataclass, field
from unittest import mock

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.support.answers import Expected
from tests.support.pictures import picture

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<end_of_utterance>"
    "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


def save_tiny_checkpoint(folder, *, tile=32, shard_size="1GB", tied=False, **text_config):
    """Tiles of 32 pixels give 4 rows each, and the tokens are single bytes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    marks = [f"<row_{y}_col_{x}>" for y in range(1, 7) for x in range(1, 7)]
    backend.add_special_tokens(["<|im_start|>", "<end_of_utterance>", "<global-img>", *marks])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|im_start|>", eos_token="<end_of_utterance>"
    )
    images = Idefics3ImageProcessorPil(
        size={"longest_edge": 3 * tile}, max_image_size={"longest_edge": tile}
    )
    shuffle = 2 if tile // 8 % 2 == 0 else 1
    processor = transformers.Idefics3Processor(
        images, tokenizer, image_seq_len=(tile // 8 // shuffle) ** 2, chat_template=TEMPLATE
    )
    sizes = {"hidden_size": 48, "intermediate_size": 100, "num_hidden_layers": 2}
    config = transformers.Idefics3Config(
        text_config={
            "model_type": "llama",
            "vocab_size": 320,
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "max_position_embeddings": 512,
            "bos_token_id": tokenizer.bos_token_id,
            "eos_token_id": tokenizer.eos_token_id,
            **sizes,
            **text_config,
        },
        vision_config={"image_size": tile, "patch_size": 8, "num_attention_heads": 2, **sizes},
        scale_factor=shuffle,
        image_token_id=processor.image_token_id,
        tie_word_embeddings=tied,
    )
    model = transformers.Idefics3ForConditionalGeneration(config)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        mean = 1.0 if "norm" in name and name.endswith("weight") else 0.0
        weight.data = mean + 0.2 * torch.randn(weight.shape, generator=generator)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size=shard_size)
    processor.save_pretrained(folder)
    return folder


@dataclass
class Case:
    question: str
    images: list = field(default_factory=list)
    options: dict = field(default_factory=dict)

    @property
    def messages(self):
        parts = [{"type": "image", "image": image} for image in self.images]
        return [{"role": "user", "content": [*parts, {"type": "text", "text": self.question}]}]


def few_cases():
    images = [picture(90, 50), picture(40, 70, 1)]
    return [
        Case("What is this?", images[:1]),
        Case("And what, if anything, is this one?", images[1:]),
        Case("Compare them.", images),
        Case("Say something."),
    ]


def _pillow_processor(model):
    if transformers.AutoConfig.from_pretrained(model).model_type != "idefics3":
        return transformers.AutoProcessor.from_pretrained(model, backend="pil")
    # Loaded by class, since transformers 5.17 wrongly requires torchvision for it.
    images = Idefics3ImageProcessorPil.from_pretrained(model)
    with mock.patch.object(AutoImageProcessor, "from_pretrained", return_value=images):
        return transformers.AutoProcessor.from_pretrained(model)


class Reference:
    def __init__(self, model):
        self.processor = _pillow_processor(model)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            model, dtype=torch.float32
        )
        self.model.generation_config.eos_token_id = None

    def prompt(self, case):
        """The case as a prompt for `LLM.generate`."""
        return {
            "prompt": self.processor.apply_chat_template(case.messages, add_generation_prompt=True),
            "multi_modal_data": {"image": case.images},
            "mm_processor_kwargs": case.options,
        }

    def inputs(self, case):
        text = self.prompt(case)["prompt"]
        images = case.images or None
        return self.processor(text=text, images=images, return_tensors="pt", **case.options)

    def answer(self, case, tokens=12, **generation):
        inputs = self.inputs(case)
        prompt_ids = inputs["input_ids"][0].tolist()  # BLIP's `generate` overwrites the first
        result = self.model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=tokens,
            output_logits=True,
            return_dict_in_generate=True,
            **generation,
        )
        token_ids = result.sequences[0, -len(result.logits) :].tolist()
        rows = torch.cat(result.logits).log_softmax(-1)
        logprobs = [row[token].item() for row, token in zip(rows, token_ids, strict=True)]
        return Expected(self.prompt(case), prompt_ids, token_ids, logprobs)
