"""Phi-3-vision's HD transform: crops of a white-padded image, then an overview tile."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from foveate.models.families.phi3_vision import BEFORE_OVERVIEW, ROW_END, Phi3VisionConfig
from foveate.processors.chat.template import AsText
from foveate.processors.errors import RequestError
from foveate.processors.families.base import (
    MAX_TILES,
    FamilyProcessor,
    Options,
    count_option,
    padded_grid,
)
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


class Phi3VisionProcessor(FamilyProcessor[Phi3VisionConfig]):
    image_tag = re.compile(r"<\|image_\d{1,9}\|>")
    image_tag_example = "<|image_1|>, <|image_2|> and so on"
    image_token = "<|image|>"
    end_tokens = ("<|end|>", "<|endoftext|>", "</s>")
    option_names = ("num_crops",)
    tokenizer_as_stored = True
    format_messages = AsText("<|image_{number}|>\n")
    fallback_template = (
        "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
    )

    def read_settings(self) -> None:
        stored = self._checkpoint.image_processor_config()
        stored.ignore("num_img_tokens")  # the publisher's code counts them from the grid
        self._crops = stored.size("num_crops", 1)

    def candidate_plans(
        self, size: Size, image_count: int, options: Options
    ) -> Iterator[ImagePlan]:
        crops = count_option(options, "num_crops", self._crops, MAX_TILES)
        aspect = max(size) / min(size)
        long_side_tiles = [n for n in range(1, crops + 1) if n * math.ceil(n / aspect) <= crops]
        for count in reversed(long_side_tiles):
            long = count * self._tile_size
            short = max(1, int(long / aspect))  # the publisher's code raises where this is 0
            yield self._plan((short, long) if size[0] < size[1] else (long, short))

    def _plan(self, resized: Size) -> ImagePlan:
        side = self._config.tower.side // 2
        columns, rows = (math.ceil(length / self._tile_size) for length in resized)
        canvas = TileGrid(rows, columns).canvas(self._tile_size)
        parts = [
            with_row_ends(tile_grid(0, rows, columns, side), ROW_END),
            separator(BEFORE_OVERVIEW),
            with_row_ends(tile_grid(rows * columns, 1, 1, side), ROW_END),
        ]
        return ImagePlan(
            item_rows=(side**2,) * (rows * columns + 1),
            layout=np.concatenate(parts),
            grids=[padded_grid(resized, canvas, self._tile_size)],
            resizes=(resized,),
        )

    def make_items(self, image: Image.Image, plan: ImagePlan) -> list[Pixels]:
        (size,) = plan.resizes
        if image.width < image.height:
            # The publisher transposes. Pillow rounds between its two passes, so the order matters.
            transposed = image.transpose(Image.Transpose.TRANSPOSE)
            resized = resize(transposed, size[::-1], Image.Resampling.BILINEAR).swapaxes(0, 1)
        else:
            resized = resize(image, size, Image.Resampling.BILINEAR)
        pixels = pad_centred(resized, plan.grids[0].canvas(self._tile_size), (255, 255, 255))
        return [*cut_grid(pixels, self._tile_size), self._overview(pixels)]

    def _overview(self, pixels: Pixels) -> Pixels:
        """Returns float32: the overview is interpolated after normalising, and is not clamped."""
        scale = self._config.pixel_scale
        mean, std = np.array([scale.mean, scale.std], np.float32)
        normalised = torch.from_numpy((pixels / np.float32(255) - mean) / std)
        small = functional.interpolate(
            normalised.permute(2, 0, 1)[None], self._one_tile, mode="bicubic"
        )
        return np.asarray(small[0].permute(1, 2, 0))

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Encodes each text segment between tags separately, with a BOS token for each."""
        pieces = self.image_tag.split(text)
        first, *rest = (self.tokenizer.encode(piece, add_special_tokens) for piece in pieces)
        return [*first, *(token for ids in rest for token in (self.image_token_id, *ids))]

    def image_order(self, text: str) -> Sequence[int]:
        numbers = [int(tag[len("<|image_") : -len("|>")]) for tag in self.image_tag.findall(text)]
        if sorted(numbers) != list(range(1, len(numbers) + 1)):
            raise RequestError(
                f"The prompt's image tags are numbered {numbers}: use each number from 1 to "
                f"{len(numbers)} once."
            )
        return [number - 1 for number in numbers]
