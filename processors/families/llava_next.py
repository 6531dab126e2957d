"""LLaVA-NeXT: an overview, then tiles on a black canvas. The padding's features are dropped."""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from foveate.models.families.llava_next import ROW_END, LlavaNextConfig
from foveate.models.loading.checkpoint import Checkpoint
from foveate.processors.chat import stored_template
from foveate.processors.families.base import FamilyProcessor, coarser_canvases, padded_grid
from foveate.processors.layout import (
    ImagePlan,
    Pixels,
    Size,
    TileGrid,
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


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class LlavaNextPlan(ImagePlan):
    canvas: Size | None  # None for the overview alone
    resized: Size


class LlavaNextProcessor(FamilyProcessor[LlavaNextPlan]):
    end_tokens = ("<|im_end|>",)
    fallback_template = _MISTRAL_TEMPLATE

    def __init__(self, checkpoint: Checkpoint, config: LlavaNextConfig) -> None:
        super().__init__(checkpoint, config)
        self._side = config.tower.side
        self._canvases = config.canvases
        self._filter = Image.Resampling(checkpoint.image_processor_config().get("resample", 3))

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

    def plans(
        self, size: Size, image_count: int, options: Mapping[str, Any]
    ) -> Iterator[LlavaNextPlan]:
        rows_per_tile = self._side**2
        overview = tiles_in_order(1, rows_per_tile)
        for canvas in coarser_canvases(size, self._canvases):
            columns, rows = (length // self._tile_size for length in canvas)
            grid = tile_grid(1, rows, columns, self._side)
            kept = grid[_without_padding(size, columns * self._side, rows * self._side)]
            yield LlavaNextPlan(
                tile_rows=(rows_per_tile,) * (1 + rows * columns),
                layout=np.concatenate([overview, with_row_ends(kept, ROW_END)]),
                canvas=canvas,
                resized=_fitted(size, canvas),
            )
        yield LlavaNextPlan(tile_rows=(rows_per_tile,), layout=overview, canvas=None, resized=size)

    def grids(self, size: Size, plan: LlavaNextPlan) -> list[TileGrid]:
        return [padded_grid(size, plan.canvas, self._tile_size)] if plan.canvas else []

    def cut(self, image: Image.Image, plan: LlavaNextPlan) -> list[Pixels]:
        overview = resize(image, (self._tile_size,) * 2, self._filter)
        if plan.canvas is None:
            return [overview]
        canvas = pad_centred(resize(image, plan.resized, self._filter), plan.canvas, (0, 0, 0))
        return [overview, *cut_grid(canvas, self._tile_size)]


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
