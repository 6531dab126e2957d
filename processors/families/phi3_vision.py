"""Phi-3-vision's HD transform: crops of a white-padded image, then an overview tile."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from foveate.models.families.phi3_vision import BEFORE_OVERVIEW, ROW_END, Phi3VisionConfig
from foveate.models.loading.checkpoint import Checkpoint
from foveate.processors.chat import TemplateMessages, as_text
from foveate.processors.errors import RequestError
from foveate.processors.families.base import MAX_TILES, FamilyProcessor, count_option, padded_grid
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


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Phi3VisionPlan(ImagePlan):
    resized: Size  # before padding
    rows: int
    columns: int


class Phi3VisionProcessor(FamilyProcessor[Phi3VisionPlan]):
    image_tag = re.compile(r"<\|image_\d{1,9}\|>")
    image_tag_example = "<|image_1|>, <|image_2|> and so on"
    image_token = "<|image|>"
    end_tokens = ("<|end|>", "<|endoftext|>", "</s>")
    option_names = ("num_crops",)
    tokenizer_as_stored = True
    fallback_template = (
        "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
    )

    def __init__(self, checkpoint: Checkpoint, config: Phi3VisionConfig) -> None:
        super().__init__(checkpoint, config)
        self._side = config.tower.side // 2
        self._scale = config.pixel_scale
        self._crops = checkpoint.image_processor_config().size("num_crops", 1)

    def plans(
        self, size: Size, image_count: int, options: Mapping[str, Any]
    ) -> Iterator[Phi3VisionPlan]:
        crops = count_option(options, "num_crops", self._crops, MAX_TILES)
        aspect = max(size) / min(size)
        long_side_tiles = 1
        while (long_side_tiles + 1) * math.ceil((long_side_tiles + 1) / aspect) <= crops:
            long_side_tiles += 1
        for count in range(long_side_tiles, 0, -1):
            long = count * self._tile_size
            short = max(1, int(long / aspect))  # the publisher's code raises where this is 0
            yield self._plan((short, long) if size[0] < size[1] else (long, short))

    def _plan(self, resized: Size) -> Phi3VisionPlan:
        columns, rows = (math.ceil(length / self._tile_size) for length in resized)
        count = rows * columns
        parts = [
            with_row_ends(tile_grid(0, rows, columns, self._side), ROW_END),
            separator(BEFORE_OVERVIEW),
            with_row_ends(tile_grid(count, 1, 1, self._side), ROW_END),
        ]
        return Phi3VisionPlan(
            tile_rows=(self._side**2,) * (count + 1),
            layout=np.concatenate(parts),
            resized=resized,
            rows=rows,
            columns=columns,
        )

    def grids(self, size: Size, plan: Phi3VisionPlan) -> list[TileGrid]:
        canvas = (plan.columns * self._tile_size, plan.rows * self._tile_size)
        return [padded_grid(plan.resized, canvas, self._tile_size)]

    def cut(self, image: Image.Image, plan: Phi3VisionPlan) -> list[Pixels]:
        size = self._tile_size
        if image.width < image.height:
            # The publisher transposes. Pillow rounds between its two passes, so the order matters.
            transposed = image.transpose(Image.Transpose.TRANSPOSE)
            resized = resize(transposed, plan.resized[::-1], Image.Resampling.BILINEAR).swapaxes(
                0, 1
            )
        else:
            resized = resize(image, plan.resized, Image.Resampling.BILINEAR)
        pixels = pad_centred(resized, (plan.columns * size, plan.rows * size), (255, 255, 255))
        return [*cut_grid(pixels, size), self._overview(pixels)]

    def _overview(self, pixels: Pixels) -> Pixels:
        """Returns float32: the overview is interpolated after normalising, and is not clamped."""
        mean, std = np.array([self._scale.mean, self._scale.std], np.float32)
        normalised = torch.from_numpy((pixels / np.float32(255) - mean) / std)
        size = (self._tile_size, self._tile_size)
        small = functional.interpolate(normalised.permute(2, 0, 1)[None], size, mode="bicubic")
        return np.asarray(small[0].permute(1, 2, 0))

    def tokenize(self, text: str) -> list[int]:
        """Encodes each text segment between tags separately, with a BOS token for each."""
        first, *rest = map(self.tokenizer.encode, self.image_tag.split(text))
        return [*first, *(token for ids in rest for token in (self.image_token_id, *ids))]

    def image_order(self, text: str) -> Sequence[int]:
        numbers = [int(tag[len("<|image_") : -len("|>")]) for tag in self.image_tag.findall(text)]
        if sorted(numbers) != list(range(1, len(numbers) + 1)):
            raise RequestError(
                f"The prompt's image tags are numbered {numbers}: use each number from 1 to "
                f"{len(numbers)} once."
            )
        return [number - 1 for number in numbers]

    def template_messages(self, messages: Sequence[Message]) -> TemplateMessages:
        return as_text(messages, (f"<|image_{number}|>\n" for number in itertools.count(1)))
