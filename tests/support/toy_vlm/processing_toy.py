import numpy as np
from transformers import BaseImageProcessor, BatchFeature, ProcessorMixin

from .toy_sizes import IMAGE_SIDE, IMAGE_TOKENS


class ToyImageProcessor(BaseImageProcessor):
    def preprocess(self, images, invert=False):
        pixels = np.stack([image.resize((IMAGE_SIDE, IMAGE_SIDE)) for image in images])
        return (255 - pixels if invert else pixels).astype(np.float32) / 255


class ToyProcessor(ProcessorMixin):
    image_token = "<image>"

    def __init__(self, image_processor, tokenizer, chat_template=None):
        super().__init__(image_processor, tokenizer, chat_template=chat_template)

    def __call__(self, text, images=None, return_tensors=None, **options):
        if text.count(self.image_token) != len(images or ()):
            raise ValueError("tags and images differ in number")
        ids = self.tokenizer.encode(text.replace(self.image_token, self.image_token * IMAGE_TOKENS))
        made = {"input_ids": [ids], "attention_mask": [[1] * len(ids)]}
        if images:
            made["pixel_values"] = self.image_processor.preprocess(images, **options)
        return BatchFeature(made, return_tensors)
