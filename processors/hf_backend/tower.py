"""The processor for transformers' tower with our decoder: each image becomes one encoder item."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from foveate.models.errors import UnsupportedVariantError
from foveate.models.files import ModelFiles
from foveate.models.hf_backend.miniature import SamplePrompt
from foveate.models.hf_backend.structure import on_meta_device
from foveate.models.hf_backend.tower import TransformersTowerConfig
from foveate.models.hf_backend.tower_inputs import image_token_ids, pack_inputs
from foveate.processors.cost import check_aborted
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.hf_backend.processor import Inputs, TransformersProcessor, load_processor
from foveate.processors.layout import (
    ImagePlan,
    ItemCollector,
    Positions,
    ProcessedPrompt,
    Size,
    text_positions,
    tiles_in_order,
)
from foveate.processors.processor import check_token_ids
from foveate.processors.settings import ProcessorSettings

_SAMPLE_SIZES = ((112, 84), (56, 140))
_LARGE_SIZES = [(4096, 4096), (3072, 4096), (2048, 4096), (1024, 4096)]
_PER_TOKEN = re.compile(r"input_ids|attention_mask|\w*token_type_ids")


def largest_image_tokens(files: ModelFiles, options: Mapping[str, Any]) -> int | None:
    """About the most tokens that an image takes. None if the processor cannot count by size."""
    processor = load_processor(files)
    try:
        counts = processor._get_num_multimodal_tokens(image_sizes=_LARGE_SIZES, **options)
        return int(max(counts["num_image_tokens"]))
    except Exception:  # not every processor has this method, and invalid options fail later
        return None


class TowerProcessor(TransformersProcessor):
    def __init__(
        self, files: ModelFiles, config: TransformersTowerConfig, settings: ProcessorSettings
    ) -> None:
        super().__init__(files, config.hf_config, settings)
        if self._tag is None:
            raise UnsupportedVariantError("The model's processor names no image token.")
        self._image_ids = image_token_ids(config.hf_config)
        self._rope_index = None
        if config.decoder.rope.axes is not None:  # the method reads only the config
            model = on_meta_device(config.hf_class, config.hf_config)
            self._rope_index = getattr(model.base_model, "get_rope_index", None)

    def sample_prompt(self) -> SamplePrompt:
        """Two unlike images among some text, or one if the processor takes no more."""
        noise = np.random.default_rng(0)
        images = [
            Image.fromarray(noise.integers(256, size=(height, width, 3), dtype=np.uint8))
            for width, height in _SAMPLE_SIZES
        ]
        options = self.settings.options({}, self._option_names)
        try:
            inputs = self._run(f"Is {self._tag} like {self._tag} or not?", images, options)
        except RequestError:
            images.pop()
            inputs = self._run(f"What is {self._tag} like?", images, options)
        positions = self._positions(inputs)
        if positions is None:
            positions = text_positions(np.arange(inputs["input_ids"].shape[1]))
        items = [pack_inputs(own) for own in self._split_by_image(inputs, images, options)]
        return SamplePrompt(
            inputs,
            [torch.from_numpy(item) for item in items],
            torch.from_numpy(self._image_indices(inputs)),
            torch.from_numpy(positions),
        )

    def image_tokens(self, size: Size) -> int:
        """For an image of this size, with the engine's mm_processor_kwargs."""
        options = self.settings.options({}, self._option_names)
        return len(self._image_indices(self._alone(Image.new("RGB", size), options)))

    def _split_by_image(
        self, inputs: Inputs, images: list[Image.Image], options: Mapping[str, Any]
    ) -> list[Inputs]:
        """Each image is processed again alone, so that its cache key depends on no other.

        If that changes the image tokens, the processor fits images to each other, and they stay
        together as one item.
        """
        if not images:
            return []
        together = self._without_text(inputs)
        if len(images) == 1:
            return [together]
        try:
            alone = [self._without_text(self._alone(image, options)) for image in images]
        except RequestError:
            return [together]
        token_ids = together["input_ids"][0]
        starts = self._image_indices(together)
        done = 0
        for own in alone:
            own_ids = own["input_ids"][0]
            if done >= len(starts) or not token_ids[starts[done] :][: len(own_ids)].equal(own_ids):
                return [together]
            done += len(self._image_indices(own))
        return alone if done == len(starts) else [together]

    def _for_engine(self, prompt: ProcessedPrompt, by_image: list[Inputs]) -> ProcessedPrompt:
        check_token_ids(prompt.token_ids, self.settings.vocab_size)  # a tokenizer may have more
        collector = ItemCollector(len(prompt.token_ids), prompt.image_indices)
        for inputs in by_image:
            rows = len(self._image_indices(inputs))
            if not self.settings.can_encode([rows]):
                raise RequestError(
                    f"An image takes {rows:,} tokens, and this engine encodes at most "
                    f"{self.settings.max_item_rows:,} at once: send a smaller image, or ask for "
                    "fewer tokens with the model's own mm_processor_kwargs.",
                    code=ErrorCode.IMAGE_TOO_LARGE,
                )
            plan = ImagePlan(item_rows=(rows,), layout=tiles_in_order(1, rows))
            collector.add(plan, [pack_inputs(inputs)])
        return replace(
            prompt,
            items=collector.items,
            layout=collector.layout,
            item_uses=sorted(collector.uses),
            positions=self._positions(prompt.model_inputs) if by_image else None,
            model_inputs={},
        )

    def _alone(self, image: Image.Image, options: Mapping[str, Any]) -> Inputs:
        check_aborted()
        return self._run(self._tag or "", [image], options)

    def _image_indices(self, inputs: Mapping[str, Any]) -> NDArray[np.int64]:
        return np.flatnonzero(np.isin(inputs["input_ids"][0].numpy(), self._image_ids))

    def _without_text(self, inputs: Inputs) -> Inputs:
        """Keeps the tokens from the first image token to the last."""
        indices = self._image_indices(inputs)
        if not len(indices):
            raise RequestError(f"The prompt has no image tokens: write {self._tag} for each image.")
        kept = slice(indices[0], indices[-1] + 1)
        return {
            name: value[:, kept] if _PER_TOKEN.fullmatch(name) else value
            for name, value in inputs.items()
        }

    def _positions(self, inputs: Mapping[str, Any]) -> Positions | None:
        if self._rope_index is None:
            return None
        accepted = inspect.signature(self._rope_index).parameters
        try:
            positions, _ = self._rope_index(**{k: v for k, v in inputs.items() if k in accepted})
        except Exception as error:
            raise RequestError(
                "The model cannot give this prompt's tokens their positions "
                f"({type(error).__name__}: {error}). Write each image's tag with the markers "
                "around it, as the model card shows."
            ) from None
        return np.ascontiguousarray(positions[:, 0].T, np.int64)
