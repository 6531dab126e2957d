"""Qwen2-VL and Qwen2.5-VL: an image is one encoder item, resized to a whole number of tokens."""

import re
from collections.abc import Iterator
from typing import Any

from PIL import Image

from foveate.models.families.qwen2_vl import Qwen25VlConfig, QwenVlConfig
from foveate.processors.chat.template import AsText, MessageFormatter, as_parts
from foveate.processors.families.base import (
    FamilyProcessor,
    Options,
    class_names,
    resampling_filter,
)
from foveate.processors.families.qwen_grid import PixelLimits, grid_plan, smaller_grids, token_grid
from foveate.processors.families.qwen_video import Qwen2VlVideoProcessor, Qwen25VlVideoProcessor
from foveate.processors.layout import ImagePlan, Pixels, Size
from foveate.processors.media.resize import resize

# ChatML, without a default system message.
TURNS_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\\n' }}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
_LOW_DETAIL_TOKENS = 256


class Qwen2VlProcessor(FamilyProcessor[QwenVlConfig]):
    image_tag = re.compile(re.escape("<|image_pad|>"))
    image_tag_example = "<|vision_start|><|image_pad|><|vision_end|>"
    image_token = "<|image_pad|>"
    end_tokens = ("<|im_end|>",)
    option_names = ("min_pixels", "max_pixels", "size")
    fallback_template = (
        "{% if messages[0].role != 'system' %}"
        "{{ '<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n' }}{% endif %}"
    ) + TURNS_TEMPLATE
    video_class: Any = Qwen2VlVideoProcessor

    def read_settings(self) -> None:
        config = self._config
        self._cell = config.cell_size
        if isinstance(config, Qwen25VlConfig):
            self.video_class = Qwen25VlVideoProcessor
        stored = self._checkpoint.image_processor_config()
        stored.expect_any(
            "image_processor_type",
            *class_names("Qwen2VLImageProcessor", "Qwen2_5_VLImageProcessor"),
        )
        stored.expect(
            do_center_crop=False,
            do_resize=True,
            merge_size=config.shuffle,
            patch_size=config.tower.patch_size,
            temporal_patch_size=config.frames,
        )
        stored.ignore("default_to_square", "do_pad", "vision_token_id")
        # transformers saves the arguments of a processor's `from_pretrained` here too.
        self._checkpoint.read("tokenizer_config.json", required=False).assume(
            min_pixels=config.min_pixels, max_pixels=config.max_pixels
        )
        self._filter = resampling_filter(stored, Image.Resampling.BICUBIC)

    def formatter_for(self, template: str) -> MessageFormatter:
        """Qwen2.5-VL's tokenizer has the text model's template, and some tunes keep only that."""
        return as_parts if "image" in template else AsText(self.image_tag_example)

    def candidate_plans(
        self, size: Size, image_count: int, options: Options
    ) -> Iterator[ImagePlan]:
        limits = self._limits(options)
        grid = token_grid(size, limits, self._cell)
        yield grid_plan(grid)
        yield from map(grid_plan, smaller_grids(size, grid, limits.least, self._cell))

    def low_detail_plan(self, size: Size, image_count: int, options: Options) -> ImagePlan:
        least, most = self._limits(options)
        low = min(_LOW_DETAIL_TOKENS * self._cell**2, most // 4)
        limits = PixelLimits(least, min(most, max(low, least)))
        return grid_plan(token_grid(size, limits, self._cell))

    def page_size(self, size: Size, image_count: int, options: Options) -> Size:
        """The model takes any size, so this is the default one, within the limits on pixels."""
        return token_grid(size, self._limits(options), self._cell).canvas(self._cell)

    def filling_size(self, size: Size, plan: ImagePlan) -> Size:
        return plan.grids[0].canvas(self._cell)

    def make_items(self, image: Image.Image, plan: ImagePlan) -> list[Pixels]:
        return [resize(image, plan.grids[0].canvas(self._cell), self._filter)]

    def _limits(self, options: Options) -> PixelLimits:
        stored = PixelLimits(self._config.min_pixels, self._config.max_pixels)
        return stored.with_size(options).with_pixels(options)
