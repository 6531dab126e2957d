"""DeepSeek-VL2: an overview tile, then the tiles of the image padded with grey."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from foveate.models.families.deepseek_vl2 import AFTER_OVERVIEW, ROW_END, DeepseekVl2Config
from foveate.processors.chat.template import AsText
from foveate.processors.families.base import FamilyProcessor, Options, coarser_canvases, padded_grid
from foveate.processors.layout import (
    ImagePlan,
    Pixels,
    Size,
    cut_grid,
    separator,
    tile_grid,
    with_row_ends,
)
from foveate.processors.media.resize import pad_centred, resize

_MAX_TILED_IMAGES = 2  # if a request has more images, none is split into tiles


class DeepseekVl2Processor(FamilyProcessor[DeepseekVl2Config]):
    tokenizer_as_stored = True
    format_messages = AsText("<image>", separator="\n")
    fallback_template = (
        "{% for m in messages %}{% if m.role == 'user' %}<|User|>: {{ m.content | trim }}\n\n"
        "{% elif m.role == 'assistant' %}<|Assistant|>:{{ m.content | trim }}{{ eos_token }}"
        "{% else %}{{ m.content | trim }}{% endif %}{% endfor %}"
        "{{ '<|Assistant|>:' if add_generation_prompt }}"
    )

    def read_settings(self) -> None:
        self._grey = tuple(int(mean * 255) for mean in self._config.pixel_scale.mean)
        # The publisher's processor uses the list in processor_config.json, if there is one.
        stored = self._checkpoint.read("processor_config.json", required=False)
        stored.expect(
            downsample_ratio=self._config.shuffle,
            image_token=self.image_token,
            patch_size=self._config.tower.patch_size,
        )
        stored.assume(sft_format="deepseek")
        stored.ignore("add_special_token", "ignore_id", "mask_prompt", "pad_token")  # for training
        self._checkpoint.config.ignore("candidate_resolutions")
        source = stored if "candidate_resolutions" in stored.values else self._checkpoint.config
        self._canvases = source.pairs(
            "candidate_resolutions", [list(self._one_tile)], self._tile_size
        )

    def candidate_plans(
        self, size: Size, image_count: int, options: Options
    ) -> Iterator[ImagePlan]:
        side = self._config.cells_per_side
        canvases = self._canvases if image_count <= _MAX_TILED_IMAGES else [self._one_tile]
        for canvas in coarser_canvases(size, canvases):
            grid = padded_grid(size, canvas, self._tile_size)
            parts = [
                with_row_ends(tile_grid(0, 1, 1, side), ROW_END),
                separator(AFTER_OVERVIEW),
                with_row_ends(tile_grid(1, grid.rows, grid.columns, side), ROW_END),
            ]
            item_rows = (side**2,) * (1 + grid.rows * grid.columns)
            yield ImagePlan(item_rows=item_rows, layout=np.concatenate(parts), grids=[grid])

    def make_items(self, image: Image.Image, plan: ImagePlan) -> list[Pixels]:
        canvas = plan.grids[0].canvas(self._tile_size)
        overview = self._fit(image, self._one_tile)
        pixels = overview if canvas == self._one_tile else self._fit(image, canvas)
        return [overview, *cut_grid(pixels, self._tile_size)]

    def _fit(self, image: Image.Image, canvas: Size) -> Pixels:
        """Equivalent to Pillow's `ImageOps.pad`."""
        width, height = canvas
        if image.width / image.height > width / height:
            fitted = width, round(image.height / image.width * width)
        else:
            fitted = round(image.width / image.height * height), height
        if not min(fitted):
            # Thinner than half a pixel: Pillow 13 gives plain grey, and earlier releases raise.
            return np.asarray(Image.new("RGB", canvas, self._grey))
        return pad_centred(
            resize(image, fitted, Image.Resampling.BICUBIC), canvas, self._grey, round
        )

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Starts with the BOS token, and encodes each text segment between tags separately."""
        bos_id = self.tokenizer.bos_id
        token_ids = [bos_id] if add_special_tokens and bos_id is not None else []
        for piece in self.image_tag.split(text):
            token_ids += [*self.tokenizer.encode(piece, False), self.image_token_id]
        return token_ids[:-1]
