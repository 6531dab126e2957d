"""What a processor hands to the engine: token ids, tiles, and where the tiles' rows go."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Size = tuple[int, int]  # width, height
Pixels = NDArray[Any]  # [height, width, 3]: 8-bit, or float32 where already normalised
Layout = NDArray[np.int64]  # [positions, 2]: a tile and a row of it, or SEPARATOR and which one
SEPARATOR = -1
KEY_BYTES = 16


@dataclass(frozen=True, slots=True, eq=False)
class Tile:
    key: bytes  # a hash of exactly what the encoder sees, so no cache can confuse two tilings
    pixels: Pixels
    rows: int

    @classmethod
    def of(cls, pixels: Pixels, rows: int) -> "Tile":
        pixels = np.ascontiguousarray(pixels)
        digest = hashlib.sha256(f"{pixels.dtype}{pixels.shape}".encode())
        digest.update(pixels.data)
        return cls(digest.digest()[:KEY_BYTES], pixels, rows)


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class ImagePlan:
    """How one image will be cut, known from its size alone. Families add their own geometry."""

    tile_rows: tuple[int, ...]  # rows that the encoder gives for each tile
    layout: Layout


class TileGrid(NamedTuple):
    """Tiles over an image. `width` and `height` are in image sizes, and over 1 where it is padded.

    The grid and the image have the same centre.
    """

    rows: int
    columns: int
    width: float = 1.0
    height: float = 1.0


class ImageSize(NamedTuple):
    width: int
    height: int
    tokens: int
    tiles: int
    grids: list[TileGrid]  # without the view of the whole


class PromptSize(NamedTuple):
    token_ids: list[int]
    image_tokens: int
    images: list[ImageSize]  # empty where only the model's own processor knows
    detail_reduced: bool = False


class TileUse(NamedTuple):
    """Prompt positions from `start` up to `end` take rows of this tile."""

    start: int
    end: int
    tile: int


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class ProcessedPrompt:
    text: str | None
    token_ids: list[int]
    tiles: list[Tile]  # distinct, and each named by the layout
    image_positions: NDArray[np.int64]  # rising
    layout: Layout  # one entry for each of `image_positions`
    tile_uses: list[TileUse]  # by rising start
    detail_reduced: bool = False
    cache_salt: str = ""
    # For the transformers back end, in place of tiles: what the model's own processor made.
    model_inputs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def pixel_bytes(self) -> int:
        arrays = (*(tile.pixels for tile in self.tiles), *self.model_inputs.values())
        return sum(getattr(array, "nbytes", 0) for array in arrays)


def tile_grid(first_tile: int, rows: int, columns: int, side: int) -> Layout:
    """Tiles of side x side cells, stitched into one [rows * side, columns * side, 2] map."""
    y, x = np.indices((rows * side, columns * side))
    tiles = first_tile + y // side * columns + x // side
    return np.stack([tiles, y % side * side + x % side], axis=-1)


def separator(number: int) -> Layout:
    return np.array([[SEPARATOR, number]])


def with_row_ends(grid: Layout, number: int) -> Layout:
    """A map read row by row, with that separator after each."""
    ends = np.broadcast_to(separator(number), (len(grid), 1, 2))
    return np.concatenate([grid, ends], axis=1).reshape(-1, 2)


def tiles_in_order(count: int, rows: int) -> Layout:
    """Every row of the first tile, then of the second, and so on."""
    return np.stack(np.divmod(np.arange(count * rows), rows), axis=-1)


def cut_grid(pixels: Pixels, size: int) -> list[Pixels]:
    """Square tiles, row by row."""
    height, width, _ = pixels.shape
    corners = ((y, x) for y in range(0, height, size) for x in range(0, width, size))
    return [pixels[y : y + size, x : x + size] for y, x in corners]


class TileCollector:
    """Joins a prompt's images into one list of distinct tiles and one layout."""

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
        for number, (tile_pixels, rows) in enumerate(zip(pixels, plan.tile_rows, strict=True)):
            named = plan.layout[:, 0] == number
            if not named.any():
                continue
            tile = Tile.of(tile_pixels, rows)
            index = self._index_of.setdefault(tile.key, len(self.tiles))
            if index == len(self.tiles):
                self.tiles.append(tile)
            self.layout[span][named, 0] = index
            positions = self._positions[span][named]
            self.uses.append(TileUse(int(positions[0]), int(positions[-1]) + 1, index))
