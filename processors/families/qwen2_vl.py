"""Qwen2-VL and Qwen2.5-VL: an image is one encoder item, resized to a whole number of tokens."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image

from foveate.models.families.qwen2_vl import QwenVlConfig
from foveate.processors.chat import AsText, MessageFormatter, as_parts
from foveate.processors.errors import RequestError
from foveate.processors.families.base import (
    FamilyProcessor,
    Options,
    class_names,
    count_option,
    resampling_filter,
)
from foveate.processors.layout import ImagePlan, Pixels, Size, TileGrid, tiles_in_order
from foveate.processors.media.resize import resize

# ChatML, without a default system message.
TURNS_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\\n' }}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
_MAX_PUBLISHED_RATIO = 200  # the publisher's code refuses a thinner image
_LOW_DETAIL_TOKENS = 256
_REDUCTION = 0.9  # of the pixels, from one candidate plan to the next
_LARGEST_MIN_PIXELS = 2**24  # the largest published max_pixels
_LARGEST_MAX_PIXELS = 2**40


class _PixelLimits(NamedTuple):
    least: int
    most: int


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

    def read_settings(self) -> None:
        config = self._config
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
        cell_area = self._config.cell_size**2
        grid = self._grid(size, limits)
        yield self._plan(grid)
        area = grid.rows * grid.columns * cell_area
        most = area
        while (most := int(most * _REDUCTION)) >= max(limits.least, cell_area):
            grid = self._grid_within(size, most)
            if limits.least <= grid.rows * grid.columns * cell_area < area:
                area = grid.rows * grid.columns * cell_area
                yield self._plan(grid)

    def low_detail_plan(self, size: Size, image_count: int, options: Options) -> ImagePlan:
        least, most = self._limits(options)
        low = min(_LOW_DETAIL_TOKENS * self._config.cell_size**2, most // 4)
        return self._plan(self._grid(size, _PixelLimits(least, min(most, max(low, least)))))

    def page_size(self, size: Size, image_count: int, options: Options) -> Size:
        """The model takes any size, so this is the default one, within the limits on pixels."""
        return self._grid(size, self._limits(options)).canvas(self._config.cell_size)

    def make_items(self, image: Image.Image, plan: ImagePlan) -> list[Pixels]:
        return [resize(image, plan.grids[0].canvas(self._config.cell_size), self._filter)]

    def _limits(self, options: Options) -> _PixelLimits:
        """As in transformers, `size` gives areas under the names of edges, and the others win."""
        size = options.get("size", {})
        if not isinstance(size, Mapping) or size.keys() - {"shortest_edge", "longest_edge"}:
            raise RequestError(
                "size in mm_processor_kwargs must be like {'shortest_edge': 65536, 'longest_edge': "
                f"1048576}}, which are the fewest and the most pixels, not {size!r}."
            )
        least = count_option(size, "shortest_edge", self._config.min_pixels, _LARGEST_MIN_PIXELS)
        most = count_option(size, "longest_edge", self._config.max_pixels, _LARGEST_MAX_PIXELS)
        return _PixelLimits(
            count_option(options, "min_pixels", least, _LARGEST_MIN_PIXELS),
            count_option(options, "max_pixels", most, _LARGEST_MAX_PIXELS),
        )

    def _grid(self, size: Size, limits: _PixelLimits) -> TileGrid:
        """The publisher's grid of tokens: the nearest to the image's size within the limits."""
        cell = self._config.cell_size
        width, height = size
        grid = TileGrid(round(height / cell), round(width / cell))
        area = grid.rows * grid.columns * cell**2
        if area > limits.most:
            grid = self._grid_within(size, limits.most)
        elif area < limits.least:
            scale = math.sqrt(limits.least / (width * height))
            grid = TileGrid(math.ceil(height * scale / cell), math.ceil(width * scale / cell))
        if max(size) / min(size) <= _MAX_PUBLISHED_RATIO:
            return grid
        longest = max(1, max(limits) // cell**2 // min(grid.rows, grid.columns))
        return TileGrid(min(grid.rows, longest), min(grid.columns, longest))

    def _grid_within(self, size: Size, most: int) -> TileGrid:
        cell = self._config.cell_size
        width, height = size
        scale = math.sqrt(width * height / most)
        return TileGrid(*(max(1, math.floor(side / scale / cell)) for side in (height, width)))

    def _plan(self, grid: TileGrid) -> ImagePlan:
        """A token's position is its frame, which is 0 in a still image, its row and its column."""
        count = grid.rows * grid.columns
        return ImagePlan(
            item_rows=(count,),
            layout=tiles_in_order(1, count),
            grids=[grid],
            positions=np.indices((1, grid.rows, grid.columns), np.int64).reshape(3, count).T,
        )
