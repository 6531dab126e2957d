"""A processor's output: token ids, tiles, and a layout that maps positions to encoder rows."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Size = tuple[int, int]  # width, height
Pixels = NDArray[Any]  # [height, width, 3]: 8-bit, or float32 where already normalised
Layout = NDArray[np.int64]  # [positions, 2]: (tile index, row), or (SEPARATOR, separator index)
SEPARATOR = -1
KEY_BYTES = 16


@dataclass(frozen=True, slots=True, eq=False)
class Tile:
    key: bytes  # a hash of the encoder's exact input, so caches cannot confuse two tilings
    pixels: Pixels
    rows: int  # of the encoder's output

    @classmethod
    def of(cls, pixels: Pixels, rows: int) -> "Tile":
        pixels = np.ascontiguousarray(pixels)
        digest = hashlib.sha256(f"{pixels.dtype}{pixels.shape}".encode())
        digest.update(pixels.data)
        return cls(digest.digest()[:KEY_BYTES], pixels, rows)


class TileGrid(NamedTuple):
    """A grid of tiles, centred on an image.

    `width` and `height` are relative to the image's, and exceed 1 where the image is padded.
    """

    rows: int
    columns: int
    width: float = 1.0
    height: float = 1.0

    def canvas(self, tile_size: int) -> Size:
        """The grid's size in pixels."""
        return self.columns * tile_size, self.rows * tile_size


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class ImagePlan:
    """An image's tiling, computed from its size alone."""

    tile_rows: tuple[int, ...]  # the number of encoder output rows of each tile
    layout: Layout
    grids: list[TileGrid] = field(default_factory=list)  # excludes the overview tile
    resizes: tuple[Size, ...] = ()  # in order, if `make_tiles` cannot derive them from the grids


class ImageSize(NamedTuple):
    width: int
    height: int
    tokens: int
    tiles: int
    grids: list[TileGrid]  # excludes the overview tile


class PromptSize(NamedTuple):
    token_ids: list[int]
    image_tokens: int
    images: list[ImageSize]  # empty for the transformers backend
    detail_reduced: bool = False
    previews: list[str] | None = None  # a data URL for each image, if requested


class TileUse(NamedTuple):
    """The prompt positions [start, end) use encoder rows of this tile."""

    start: int
    end: int
    tile: int


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class ProcessedPrompt:
    text: str | None
    token_ids: list[int]
    tiles: list[Tile]  # distinct, and all used by the layout
    image_positions: NDArray[np.int64]  # ascending
    layout: Layout  # one entry for each of `image_positions`
    tile_uses: list[TileUse]  # sorted by start
    detail_reduced: bool = False
    cache_salt: str = ""
    # For the transformers backend, in place of tiles: the output of the model's processor.
    model_inputs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def pixel_bytes(self) -> int:
        arrays = (*(tile.pixels for tile in self.tiles), *self.model_inputs.values())
        return sum(getattr(array, "nbytes", 0) for array in arrays)


def tile_grid(first_tile: int, rows: int, columns: int, side: int) -> Layout:
    """The layout of a grid of side x side tiles, with shape [rows * side, columns * side, 2]."""
    y, x = np.indices((rows * side, columns * side))
    tiles = first_tile + y // side * columns + x // side
    return np.stack([tiles, y % side * side + x % side], axis=-1)


def separator(index: int) -> Layout:
    return np.array([[SEPARATOR, index]])


def with_row_ends(grid: Layout, index: int) -> Layout:
    """Flattens a grid's layout row by row, with separator `index` after each row."""
    ends = np.broadcast_to(separator(index), (len(grid), 1, 2))
    return np.concatenate([grid, ends], axis=1).reshape(-1, 2)


def tiles_in_order(count: int, rows: int) -> Layout:
    """The layout with every row of the first tile, then of the second, and so on."""
    return np.stack(np.divmod(np.arange(count * rows), rows), axis=-1)


def cut_grid(pixels: Pixels, size: int) -> list[Pixels]:
    """Splits the pixels into square tiles, in row-major order."""
    height, width, _ = pixels.shape
    corners = ((y, x) for y in range(0, height, size) for x in range(0, width, size))
    return [pixels[y : y + size, x : x + size] for y, x in corners]


class TileCollector:
    """Merges a prompt's images into one list of distinct tiles and one layout."""

    def __init__(self, image_positions: NDArray[np.int64]) -> None:
        self.tiles: list[Tile] = []
        self.uses: list[TileUse] = []
        self.layout: Layout = np.empty((len(image_positions), 2), np.int64)
        self._positions = image_positions
        self._filled = 0
        self._index_of: dict[bytes, int] = {}

    def add(self, plan: ImagePlan, pixels: list[Pixels]) -> None:
        span = slice(self._filled, self._filled + len(plan.layout))
        self._filled = span.stop
        self.layout[span] = plan.layout
        for local_index, (tile_pixels, rows) in enumerate(zip(pixels, plan.tile_rows, strict=True)):
            is_tile = plan.layout[:, 0] == local_index
            if not is_tile.any():
                continue
            tile = Tile.of(tile_pixels, rows)
            index = self._index_of.setdefault(tile.key, len(self.tiles))
            if index == len(self.tiles):
                self.tiles.append(tile)
            self.layout[span][is_tile, 0] = index
            positions = self._positions[span][is_tile]
            self.uses.append(TileUse(int(positions[0]), int(positions[-1]) + 1, index))
