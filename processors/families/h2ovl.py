"""H2O-VL: the image stretched over a grid of tiles, and for a lone image over a second grid too."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from foveate.models.families.h2ovl import H2oVlConfig
from foveate.models.loading.checkpoint import Checkpoint
from foveate.processors.chat import TemplateMessages, as_text
from foveate.processors.families.base import MAX_TILES, FamilyProcessor, count_option, flag_option
from foveate.processors.layout import ImagePlan, Pixels, Size, TileGrid, cut_grid, tiles_in_order
from foveate.processors.media.resize import resize
from foveate.processors.prompts import Message

Grid = tuple[int, int]  # columns, rows
_WHOLE: Grid = (1, 1)
_LEAST_SECOND_GRID = 3


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class H2oVlPlan(ImagePlan):
    grids: tuple[Grid, ...]  # in the order of their tiles, with the thumbnail last


class H2oVlProcessor(FamilyProcessor[H2oVlPlan]):
    image_token = "<IMG_CONTEXT>"
    end_tokens = ("<|end|>",)
    option_names = ("max_dynamic_patch", "use_msac")
    fallback_template = (
        "{% for m in messages %}"
        "{{ raise_exception('this model has no system role') if m.role == 'system' }}"
        "{{ '<|prompt|>' if m.role == 'user' else '<|answer|>' }}{{ m.content | trim }}<|end|>"
        "{% endfor %}{{ '<|answer|>' if add_generation_prompt }}"
    )
    tokenizer_as_stored = True

    def __init__(self, checkpoint: Checkpoint, config: H2oVlConfig) -> None:
        super().__init__(checkpoint)
        stored = checkpoint.config
        stored.expect("use_thumbnail", True)
        stored.expect("dynamic_image_size", True)
        stored.expect("min_dynamic_patch", 1)
        self._tile_size, self._rows_per_tile = config.tower.tile_size, config.rows_per_tile
        self._most_tiles = stored.size("max_dynamic_patch", 6)
        self._multi_scale = stored.get("use_msac", False)

    def plans(
        self, size: Size, image_count: int, options: Mapping[str, Any]
    ) -> Iterator[H2oVlPlan]:
        most = count_option(options, "max_dynamic_patch", self._most_tiles, MAX_TILES)
        multi_scale = flag_option(options, "use_msac", self._multi_scale) and image_count == 1
        grid = self._closest(size, _grids(1, most))
        if multi_scale:
            unrelated = [
                (columns, rows)
                for columns, rows in _grids(_LEAST_SECOND_GRID, most)
                if grid[0] % columns and grid[1] % rows
            ]
            if unrelated:
                yield self._plan(self._closest(size, unrelated), grid)
        yield self._plan(grid)
        while grid != _WHOLE:
            grid = self._closest(size, _grids(1, math.prod(grid) - 1))
            yield self._plan(grid)

    def _closest(self, size: Size, grids: Sequence[Grid]) -> Grid:
        """By aspect ratio. A tie goes to a later grid if the image has half of its pixels."""
        aspect, area = size[0] / size[1], size[0] * size[1]
        best, least = grids[0], math.inf
        for columns, rows in grids:
            gap = abs(aspect - columns / rows)
            if gap < least or (gap == least and 2 * area > self._tile_size**2 * columns * rows):
                best, least = (columns, rows), gap
        return best

    def _plan(self, *tiled: Grid) -> H2oVlPlan:
        grids = (*(grid for grid in tiled if grid != _WHOLE), _WHOLE)
        count = sum(map(math.prod, grids))
        layout = tiles_in_order(count, self._rows_per_tile)
        return H2oVlPlan(tile_rows=(self._rows_per_tile,) * count, layout=layout, grids=grids)

    def grids(self, size: Size, plan: H2oVlPlan) -> list[TileGrid]:
        return [TileGrid(rows, columns) for columns, rows in plan.grids if rows * columns > 1]

    def cut(self, image: Image.Image, plan: H2oVlPlan) -> list[Pixels]:
        size, tiles = self._tile_size, []
        for columns, rows in plan.grids:
            stretched = resize(image, (columns * size, rows * size), Image.Resampling.BICUBIC)
            tiles += cut_grid(stretched, size)
        return tiles

    def tokenize(self, text: str) -> list[int]:
        # The tag is ordinary text to the tokenizer, which could merge it with its neighbours.
        return self.tokenizer.encode(self.image_tag.sub(f"<img>{self.image_token}</img>", text))

    def template_messages(self, messages: Sequence[Message]) -> TemplateMessages:
        return as_text(messages, itertools.repeat("<image>\n"))


def _grids(least: int, most: int) -> list[Grid]:
    """By rising tile count."""
    counts = range(least, most + 1)
    return [(n, count // n) for count in counts for n in range(1, count + 1) if count % n == 0]
