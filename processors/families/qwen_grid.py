"""Qwen-VL's grid of tokens for an image or a frame: the nearest to its size, within limits."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np

from foveate.processors.errors import RequestError
from foveate.processors.families.base import Options, count_option
from foveate.processors.layout import ImagePlan, Size, TileGrid, tiles_in_order

_MAX_PUBLISHED_RATIO = 200  # the publisher's code refuses a thinner image
_REDUCTION = 0.9  # of the pixels, from one grid to the next
_LARGEST_MIN_PIXELS = 2**24  # the largest published max_pixels
_LARGEST_MAX_PIXELS = 2**40


class PixelLimits(NamedTuple):
    least: int
    most: int

    def with_size(self, options: Options) -> Self:
        """As in transformers, `size` gives areas under the names of edges."""
        size = options.get("size", {})
        if not isinstance(size, Mapping) or size.keys() - {"shortest_edge", "longest_edge"}:
            raise RequestError(
                "size in mm_processor_kwargs must be like {'shortest_edge': 65536, 'longest_edge': "
                f"1048576}}, which are the fewest and the most pixels, not {size!r}."
            )
        return self._replace(
            least=count_option(size, "shortest_edge", self.least, _LARGEST_MIN_PIXELS),
            most=count_option(size, "longest_edge", self.most, _LARGEST_MAX_PIXELS),
        )

    def with_pixels(self, options: Options, frames: int = 1) -> Self:
        """`min_pixels` and `max_pixels` are for each of the `frames` that the limits cover."""
        least = count_option(options, "min_pixels", 1, _LARGEST_MIN_PIXELS) * frames
        most = count_option(options, "max_pixels", 1, _LARGEST_MAX_PIXELS) * frames
        return self._replace(
            least=least if "min_pixels" in options else self.least,
            most=most if "max_pixels" in options else self.most,
        )


def token_grid(size: Size, limits: PixelLimits, cell: int, frames: int = 1) -> TileGrid:
    """`cell` is a token's side in pixels. The limits are for all `frames` together."""
    width, height = size
    grid = TileGrid(round(height / cell), round(width / cell))
    area = frames * grid.rows * grid.columns * cell**2
    if area > limits.most:
        grid = _grid_within(size, limits.most, cell, frames)
    elif area < limits.least:
        scale = math.sqrt(limits.least / (frames * width * height))
        grid = TileGrid(math.ceil(height * scale / cell), math.ceil(width * scale / cell))
    if max(size) / min(size) <= _MAX_PUBLISHED_RATIO:
        return grid
    longest = max(1, max(limits) // frames // cell**2 // min(grid.rows, grid.columns))
    return TileGrid(min(grid.rows, longest), min(grid.columns, longest))


def smaller_grids(size: Size, grid: TileGrid, least: int, cell: int) -> Iterator[TileGrid]:
    """Ever smaller than `grid`, down to `least` pixels."""
    area = grid.rows * grid.columns * cell**2
    most = area
    while (most := int(most * _REDUCTION)) >= max(least, cell**2):
        grid = _grid_within(size, most, cell)
        if least <= grid.rows * grid.columns * cell**2 < area:
            area = grid.rows * grid.columns * cell**2
            yield grid


def grid_plan(grid: TileGrid, times: tuple[int, ...] = (0,)) -> ImagePlan:
    """An item for each time. A token's position is its item's time, its row and its column."""
    count = grid.rows * grid.columns
    positions = np.indices((len(times), grid.rows, grid.columns), np.int64).reshape(3, -1).T
    positions[:, 0] = np.repeat(times, count)
    return ImagePlan(
        item_rows=(count,) * len(times),
        layout=tiles_in_order(len(times), count),
        grids=[grid],
        positions=positions,
    )


def _grid_within(size: Size, most: int, cell: int, frames: int = 1) -> TileGrid:
    width, height = size
    scale = math.sqrt(frames * width * height / most)
    return TileGrid(*(max(1, math.floor(side / scale / cell)) for side in (height, width)))
