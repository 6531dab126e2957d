"""H2O-VL: the image is stretched to a grid of tiles. A single image also gets a second grid."""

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
_SINGLE_TILE: Grid = (1, 1)
_MIN_SECOND_GRID_TILES = 3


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
        super().__init__(checkpoint, config)
        stored = checkpoint.config
        stored.expect(use_thumbnail=True, dynamic_image_size=True, min_dynamic_patch=1)
        self._rows_per_tile = config.rows_per_tile
        self._max_tiles = stored.size("max_dynamic_patch", 6)
        self._multi_scale = stored.get("use_msac", False)

    def plans(
        self, size: Size, image_count: int, options: Mapping[str, Any]
    ) -> Iterator[H2oVlPlan]:
        max_tiles = count_option(options, "max_dynamic_patch", self._max_tiles, MAX_TILES)
        multi_scale = flag_option(options, "use_msac", self._multi_scale) and image_count == 1
        grid = self._closest_grid(size, _grids(1, max_tiles))
        if multi_scale:
            non_divisors = [
                (columns, rows)
                for columns, rows in _grids(_MIN_SECOND_GRID_TILES, max_tiles)
                if grid[0] % columns and grid[1] % rows
            ]
            if non_divisors:
                yield self._plan(self._closest_grid(size, non_divisors), grid)
        yield self._plan(grid)
        while grid != _SINGLE_TILE:
            grid = self._closest_grid(size, _grids(1, math.prod(grid) - 1))
            yield self._plan(grid)

    def _closest_grid(self, size: Size, grids: Sequence[Grid]) -> Grid:
        """The grid with the nearest aspect ratio.

        A later grid wins a tie if the image has more than half as many pixels as that grid.
        """
        width, height = size
        best = grids[0]
        best_gap = math.inf
        for columns, rows in grids:
            gap = abs(width / height - columns / rows)
            if gap < best_gap or (
                gap == best_gap and 2 * width * height > self._tile_size**2 * columns * rows
            ):
                best = (columns, rows)
                best_gap = gap
        return best

    def _plan(self, *tiled: Grid) -> H2oVlPlan:
        grids = (*(grid for grid in tiled if grid != _SINGLE_TILE), _SINGLE_TILE)
        count = sum(map(math.prod, grids))
        layout = tiles_in_order(count, self._rows_per_tile)
        return H2oVlPlan(tile_rows=(self._rows_per_tile,) * count, layout=layout, grids=grids)

    def grids(self, size: Size, plan: H2oVlPlan) -> list[TileGrid]:
        return [TileGrid(rows, columns) for columns, rows in plan.grids if rows * columns > 1]

    def cut(self, image: Image.Image, plan: H2oVlPlan) -> list[Pixels]:
        tiles = []
        for columns, rows in plan.grids:
            stretched = resize(
                image, (columns * self._tile_size, rows * self._tile_size), Image.Resampling.BICUBIC
            )
            tiles += cut_grid(stretched, self._tile_size)
        return tiles

    def tokenize(self, text: str) -> list[int]:
        # The tag is ordinary text to the tokenizer, which could merge it with its neighbours.
        return self.tokenizer.encode(self.image_tag.sub(f"<img>{self.image_token}</img>", text))

    def template_messages(self, messages: Sequence[Message]) -> TemplateMessages:
        return as_text(messages, itertools.repeat("<image>\n"))


def _grids(min_tiles: int, max_tiles: int) -> list[Grid]:
    """All grids whose tile count is in this range, by ascending count."""
    counts = range(min_tiles, max_tiles + 1)
    return [(n, count // n) for count in counts for n in range(1, count + 1) if count % n == 0]
