"""Gemma 3: an image is one square tile, whose tokens see each other. Pan-and-scan adds crops."""

import math
import re
from collections.abc import Iterator
from functools import cached_property

from PIL import Image

from foveate.models.families.gemma3 import Gemma3Config
from foveate.models.loading.config import Config
from foveate.processors.errors import RequestError
from foveate.processors.families.base import (
    MAX_TILES,
    FamilyProcessor,
    Options,
    class_names,
    count_option,
    flag_option,
    resampling_filter,
)
from foveate.processors.layout import ImagePlan, Pixels, Size, Span, TileGrid, tiles_in_order
from foveate.processors.media.resize import resize

_START = "<start_of_image>"
_END = "<end_of_image>"
_SWITCH = "do_pan_and_scan"
_MIN_SIZE = "pan_and_scan_min_crop_size"
_MAX_CROPS = "pan_and_scan_max_num_crops"
_MIN_RATIO = "pan_and_scan_min_ratio_to_activate"
_DEFAULTS: Options = {_SWITCH: False, _MIN_SIZE: 256, _MAX_CROPS: 4, _MIN_RATIO: 1.2}
_LARGEST_CROP_SIZE = 2**20


class Gemma3Processor(FamilyProcessor[Gemma3Config]):
    image_tag = re.compile(_START)
    image_tag_example = _START
    image_token = "<image_soft_token>"
    end_tokens = ("<end_of_turn>",)
    option_names = tuple(_DEFAULTS)
    # There is no system role, so a system message opens the first user turn.
    fallback_template = (
        "{{ bos_token }}{% for m in messages %}"
        "{% if loop.first or loop.previtem.role != 'system' %}"
        "{{ '<start_of_turn>' ~ ('model' if m.role == 'assistant' else 'user') ~ '\\n' }}"
        "{% endif %}{% for part in m.content %}"
        "{{ part.text | trim if part.type == 'text' else '<start_of_image>' }}{% endfor %}"
        "{{ '\\n\\n' if m.role == 'system' else '<end_of_turn>\\n' }}{% endfor %}"
        "{{ '<start_of_turn>model\\n' if add_generation_prompt }}"
    )

    def read_settings(self) -> None:
        stored = self._checkpoint.image_processor_config()
        stored.expect_any("image_processor_type", *class_names("Gemma3ImageProcessor"))
        tile = self._tile_size
        stored.expect_any("size", {"height": tile, "width": tile}, tile)
        stored.expect(do_center_crop=False, do_resize=True)
        stored.ignore("default_to_square", "image_seq_length")
        stored.assume(**_DEFAULTS)  # transformers takes other values only as arguments
        self._filter = resampling_filter(stored, Image.Resampling.BILINEAR)
        processor = self._checkpoint.read("processor_config.json", required=False)
        processor.assume(image_seq_length=self._config.rows_per_tile)
        tokenizer = self._checkpoint.read("tokenizer_config.json", required=False)
        names = {"boi_token": _START, "eoi_token": _END, "image_token": self.image_token}
        for key in ("extra_special_tokens", "model_specific_special_tokens"):
            if isinstance(tokenizer.values.get(key), dict):
                Config(tokenizer.values[key], tokenizer.source).expect(**names)
        tokenizer.expect(**names)

    def candidate_plans(
        self, size: Size, image_count: int, options: Options
    ) -> Iterator[ImagePlan]:
        min_size = count_option(options, _MIN_SIZE, _DEFAULTS[_MIN_SIZE], _LARGEST_CROP_SIZE)
        max_crops = count_option(options, _MAX_CROPS, _DEFAULTS[_MAX_CROPS], MAX_TILES)
        min_ratio = options.get(_MIN_RATIO, _DEFAULTS[_MIN_RATIO])
        if type(min_ratio) not in (int, float) or not min_ratio >= 0:
            raise RequestError(
                f"{_MIN_RATIO} in mm_processor_kwargs must be a number such as 1.2, "
                f"not {min_ratio!r}."
            )
        long = max(size)
        short = min(size)
        if flag_option(options, _SWITCH, False) and long / short >= min_ratio:
            most = min(max(2, min(math.floor(long / short + 0.5), long // min_size)), max_crops)
            step = -(-long // most)
            if min(step, short) >= min_size:
                for crops in range(most, min(1, most - 1), -1):
                    if (crops - 1) * -(-long // crops) < long:  # no crop is empty
                        yield self._plan(
                            TileGrid(1, crops) if size[0] == long else TileGrid(crops, 1)
                        )
        yield self._plan(None)

    def make_items(self, image: Image.Image, plan: ImagePlan) -> list[Pixels]:
        items = [resize(image, self._one_tile, self._filter)]
        for grid in plan.grids:
            width = -(-image.width // grid.columns)
            height = -(-image.height // grid.rows)
            for top in range(0, image.height, height):
                for left in range(0, image.width, width):
                    corner = (min(left + width, image.width), min(top + height, image.height))
                    crop = image.crop((left, top, *corner))
                    items.append(resize(crop, self._one_tile, self._filter))
        return items

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The line breaks around an image may merge with the text's, so they are added first."""
        framed = text.replace(_START, f"\n\n{_START}{self.image_token}{_END}\n\n")
        return self.tokenizer.encode(framed, add_special_tokens)

    def text_before(self, plan: ImagePlan) -> str:
        return "Here is the original image " if plan.grids else ""

    def image_token_ids(self, plan: ImagePlan) -> list[int]:
        tile = [self.image_token_id] * self._config.rows_per_tile
        token_ids = tile.copy()
        for crop in range(len(plan.item_rows) - 1):
            token_ids += (self._between_crops if crop else self._before_crops) + tile
        return token_ids

    def token_count(self, plan: ImagePlan) -> int:
        return len(self.image_token_ids(plan) if plan.grids else plan.layout)

    @cached_property
    def _before_crops(self) -> list[int]:
        text = " and here are some crops to help you see better "
        return self.tokenizer.encode(f"{_END}\n\n{text}\n\n{_START}", False)

    @cached_property
    def _between_crops(self) -> list[int]:
        return self.tokenizer.encode(f"{_END}\n\n \n\n{_START}", False)

    def _plan(self, crops: TileGrid | None) -> ImagePlan:
        rows = self._config.rows_per_tile
        count = 1 + (crops.rows * crops.columns if crops else 0)
        return ImagePlan(
            item_rows=(rows,) * count,
            layout=tiles_in_order(count, rows),
            grids=[crops] if crops else [],
            spans=tuple(Span(n * rows, (n + 1) * rows) for n in range(count)),
        )
