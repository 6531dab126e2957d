"""LLaVA-NeXT: an overview, then tiles on a black canvas. The padding's features are dropped."""

import logging
import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from PIL import Image

from foveate.models.families.llava_next import PINPOINTS, ROW_END, LlavaNextConfig
from foveate.processors.chat.template import stored_template
from foveate.processors.families.base import (
    FamilyProcessor,
    Options,
    class_names,
    coarser_canvases,
    padded_grid,
    resampling_filter,
)
from foveate.processors.layout import (
    ImagePlan,
    Pixels,
    Size,
    cut_grid,
    tile_grid,
    tiles_in_order,
    with_row_ends,
)
from foveate.processors.media.resize import pad_centred, resize

logger = logging.getLogger(__name__)

# A message's images come before its text, whatever their order.
_CONTENT = (
    "{% macro content(m) %}{{ '<image>\\n' * (m.content | selectattr('type', 'eq', 'image') "
    "| list | length) }}{{ m.content | map(attribute='text', default='') | join }}{% endmacro %}"
)
_MISTRAL_TEMPLATE = _CONTENT + (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ content(m) }} [/INST]"
    "{% elif m.role == 'assistant' %}{{ ' ' ~ content(m) ~ '</s> ' }}"
    "{% else %}<<SYS>>\n{{ content(m) }}\n<</SYS>>\n\n{% endif %}{% endfor %}"
)
_YI_TEMPLATE = _CONTENT + (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nAnswer the questions.<|im_end|>"
    "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ content(m) }}<|im_end|>"
    "{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
_VICUNA_TEMPLATE = _CONTENT + (
    "{% for m in messages %}{{ m.role | upper ~ ': ' if m.role != 'system' }}{{ content(m) ~ ' ' }}"
    "{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}"
)


class LlavaNextProcessor(FamilyProcessor[LlavaNextConfig]):
    end_tokens = ("<|im_end|>",)

    def read_settings(self) -> None:
        stored = self._checkpoint.image_processor_config()
        stored.expect_any("image_processor_type", *class_names("LlavaNextImageProcessor"))
        tile = self._tile_size
        square = {"height": tile, "width": tile}
        stored.expect_any("size", {"shortest_edge": tile}, square, tile)
        stored.expect_any("crop_size", square, tile)
        # In transformers this list cuts the tiles, and the one in config.json arranges them.
        arranged = self._checkpoint.read("config.json").get("image_grid_pinpoints", PINPOINTS)
        stored.expect_any(
            "image_grid_pinpoints",
            arranged,
            self._checkpoint.config.get("image_grid_pinpoints", PINPOINTS),
        )
        # At these sizes, resizing and cropping a tile change nothing.
        stored.ignore(
            "aspect_ratio_setting", "default_to_square", "do_center_crop", "do_pad", "do_resize"
        )
        self._filter = resampling_filter(stored, Image.Resampling.BICUBIC)
        processor = self._checkpoint.read("processor_config.json", required=False)
        processor.expect(image_token=self.image_token)
        # These only predict the number of image tokens, which is the layout's length here.
        processor.ignore(
            "num_additional_image_tokens", "patch_size", "vision_feature_select_strategy"
        )

    @cached_property
    def image_token_id(self) -> int:
        token_id = self.tokenizer.require(self.image_token)
        if (configured := self._checkpoint.config.get("image_token_index", token_id)) != token_id:
            logger.warning(
                "<image> has the id %d in config.json and %d in the tokenizer. The latter is used.",
                configured,
                token_id,
            )
        return token_id

    @cached_property
    def chat_template(self) -> str:
        # A template that came with the decoder's tokenizer does not handle images.
        if (stored := stored_template(self._checkpoint)) and "image" in stored:
            return stored
        if self.tokenizer.find("<|im_start|>") is not None:
            return _YI_TEMPLATE
        decoder = self._checkpoint.config.section("text_config").get("model_type", "llama")
        return _MISTRAL_TEMPLATE if decoder == "mistral" else _VICUNA_TEMPLATE

    def candidate_plans(
        self, size: Size, image_count: int, options: Options
    ) -> Iterator[ImagePlan]:
        side = self._config.tower.side
        overview = tiles_in_order(1, side**2)
        for canvas in coarser_canvases(size, self._config.canvases):
            grid = padded_grid(size, canvas, self._tile_size)
            cells = tile_grid(1, grid.rows, grid.columns, side)
            kept = cells[_without_padding(size, grid.columns * side, grid.rows * side)]
            yield ImagePlan(
                item_rows=(side**2,) * (1 + grid.rows * grid.columns),
                layout=np.concatenate([overview, with_row_ends(kept, ROW_END)]),
                grids=[grid],
                resizes=(_fitted(size, canvas),),
            )
        yield ImagePlan(item_rows=(side**2,), layout=overview)

    def make_items(self, image: Image.Image, plan: ImagePlan) -> list[Pixels]:
        overview = resize(image, self._one_tile, self._filter)
        if not plan.grids:
            return [overview]
        resized = resize(image, plan.resizes[0], self._filter)
        pixels = pad_centred(resized, plan.grids[0].canvas(self._tile_size), (0, 0, 0))
        return [overview, *cut_grid(pixels, self._tile_size)]


def _fitted(size: Size, canvas: Size) -> Size:
    scale_x = canvas[0] / size[0]
    scale_y = canvas[1] / size[1]
    if scale_x < scale_y:
        return canvas[0], min(math.ceil(size[1] * scale_x), canvas[1])
    return min(math.ceil(size[0] * scale_y), canvas[0]), canvas[1]


def _without_padding(size: Size, columns: int, rows: int) -> tuple[slice, slice]:
    """The cells that the image covers. Uses integers: floats lose two rows for 198x176."""
    width, height = size
    if width * rows > height * columns:
        margin = (rows - height * columns // width) // 2
        return slice(margin, rows - margin), slice(None)
    margin = (columns - width * rows // height) // 2
    return slice(None), slice(margin, columns - margin)
