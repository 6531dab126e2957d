"""DeepSeek-VL2: an overview tile, then the tiles of the image padded with grey."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from foveate.models.families.deepseek_vl2 import AFTER_OVERVIEW, ROW_END, DeepseekVl2Config
from foveate.models.loading.checkpoint import Checkpoint
from foveate.processors.chat import TemplateMessages, as_text
from foveate.processors.families.base import FamilyProcessor, coarser_canvases, padded_grid
from foveate.processors.layout import (
    ImagePlan,
    Pixels,
    Size,
    TileGrid,
    cut_grid,
    separator,
    tile_grid,
    with_row_ends,
)
from foveate.processors.media.resize import pad_centred, resize
from foveate.processors.prompts import Message

_MAX_TILED_IMAGES = 2  # if a request has more images, none is split into tiles


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class DeepseekVl2Plan(ImagePlan):
    canvas: Size


class DeepseekVl2Processor(FamilyProcessor[DeepseekVl2Plan]):
    unescaped_tokens = ("<|ref|>", "<|/ref|>", "<|det|>", "<|/det|>", "<|grounding|>")
    tokenizer_as_stored = True
    fallback_template = (
        "{% for m in messages %}{% if m.role == 'user' %}<|User|>: {{ m.content | trim }}\n\n"
        "{% elif m.role == 'assistant' %}<|Assistant|>:{{ m.content | trim }}{{ eos_token }}"
        "{% else %}{{ m.content | trim }}{% endif %}{% endfor %}"
        "{{ '<|Assistant|>:' if add_generation_prompt }}"
    )

    def __init__(self, checkpoint: Checkpoint, config: DeepseekVl2Config) -> None:
        super().__init__(checkpoint, config)
        self._side = config.cells_per_side
        self._grey = tuple(int(mean * 255) for mean in config.pixel_scale.mean)
        # The publisher's processor uses the list in processor_config.json, if there is one.
        stored = checkpoint.read("processor_config.json", required=False)
        source = stored if "candidate_resolutions" in stored.values else checkpoint.config
        self._canvases = source.pairs(
            "candidate_resolutions", [[self._tile_size] * 2], self._tile_size
        )

    def plans(
        self, size: Size, image_count: int, options: Mapping[str, Any]
    ) -> Iterator[DeepseekVl2Plan]:
        one_tile = (self._tile_size, self._tile_size)
        canvases = self._canvases if image_count <= _MAX_TILED_IMAGES else [one_tile]
        for canvas in coarser_canvases(size, canvases):
            columns, rows = (length // self._tile_size for length in canvas)
            parts = [
                with_row_ends(tile_grid(0, 1, 1, self._side), ROW_END),
                separator(AFTER_OVERVIEW),
                with_row_ends(tile_grid(1, rows, columns, self._side), ROW_END),
            ]
            tile_rows = (self._side**2,) * (1 + rows * columns)
            yield DeepseekVl2Plan(tile_rows=tile_rows, layout=np.concatenate(parts), canvas=canvas)

    def grids(self, size: Size, plan: DeepseekVl2Plan) -> list[TileGrid]:
        return [padded_grid(size, plan.canvas, self._tile_size)]

    def cut(self, image: Image.Image, plan: DeepseekVl2Plan) -> list[Pixels]:
        one_tile = (self._tile_size, self._tile_size)
        overview = self._fit(image, one_tile)
        canvas = overview if plan.canvas == one_tile else self._fit(image, plan.canvas)
        return [overview, *cut_grid(canvas, self._tile_size)]

    def _fit(self, image: Image.Image, canvas: Size) -> Pixels:
        """Equivalent to Pillow's `ImageOps.pad`."""
        width, height = image.size
        if width / height > canvas[0] / canvas[1]:
            fitted = canvas[0], round(height / width * canvas[0])
        else:
            fitted = round(width / height * canvas[1]), canvas[1]
        if not min(fitted):
            # Thinner than half a pixel: Pillow 13 gives plain grey, and earlier releases raise.
            return np.asarray(Image.new("RGB", canvas, self._grey))
        return pad_centred(
            resize(image, fitted, Image.Resampling.BICUBIC), canvas, self._grey, round
        )

    def tokenize(self, text: str) -> list[int]:
        """Starts with the BOS token, and encodes each text segment between tags separately."""
        token_ids = [] if self.tokenizer.bos_id is None else [self.tokenizer.bos_id]
        for piece in self.image_tag.split(text):
            token_ids += [*self.tokenizer.encode(piece, False), self.image_token_id]
        return token_ids[:-1]

    def template_messages(self, messages: Sequence[Message]) -> TemplateMessages:
        return as_text(messages, itertools.repeat("<image>"), separator="\n")
