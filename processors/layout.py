"""A processor's output: token ids, encoder items, and a layout of their rows among the tokens."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveate.processors.reply_format import ReplyFormat

Size = tuple[int, int]  # width, height
Pixels = NDArray[Any]  # [height, width, 3]: 8-bit, or float32 where already normalised
# An item of a tower that takes several frames of a video at once is [frames, height, width, 3].
Layout = NDArray[np.int64]  # [image tokens, 2]: (item index, row), or (SEPARATOR, separator index)
Positions = NDArray[np.int64]  # [tokens, POSITION_AXES]. A text token has one value on all axes.
POSITION_AXES = 3  # time, height and width. A rope with one axis reads the first.
SEPARATOR = -1
KEY_BYTES = 16


@dataclass(frozen=True, slots=True, eq=False)
class EncoderItem:
    """Pixels that the vision tower encodes on their own: a tile, or a whole image of any size."""

    key: bytes  # a hash of the encoder's exact input, so caches cannot confuse two tilings
    pixels: Pixels
    rows: int  # of the encoder's output

    @classmethod
    def of(cls, pixels: Pixels, rows: int) -> "EncoderItem":
        pixels = np.ascontiguousarray(pixels)
        digest = hashlib.sha256(f"{pixels.dtype}{pixels.shape}".encode())
        digest.update(pixels.data)
        return cls(digest.digest()[:KEY_BYTES], pixels, rows)


class EncoderItems(tuple[EncoderItem, ...]):
    """The items of one image or video."""

    @classmethod
    def of(cls, pixels: Iterable[Pixels], item_rows: Iterable[int]) -> "EncoderItems":
        return cls(EncoderItem.of(*pair) for pair in zip(pixels, item_rows, strict=True))

    @property
    def nbytes(self) -> int:
        return sum(item.pixels.nbytes for item in self)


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


class Span(NamedTuple):
    """The tokens [start, end), which attend to each other in both directions."""

    start: int
    end: int


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class ImagePlan:
    """An image's encoder items and tokens, computed from its size alone."""

    item_rows: tuple[int, ...]  # the number of encoder output rows of each item
    layout: Layout
    grids: list[TileGrid] = field(default_factory=list)  # excludes the overview tile
    resizes: tuple[Size, ...] = ()  # in order, if `make_items` cannot derive them from the grids
    # Rope positions of the layout's entries, counted from the first. Text follows the largest.
    positions: Positions | None = None
    spans: tuple[Span, ...] = ()  # of the layout's entries, in order. None is longer than an item.

    @property
    def rows(self) -> int:
        return len(self.layout)


class ImageSize(NamedTuple):
    width: int
    height: int
    tokens: int
    tiles: int
    grids: list[TileGrid]  # excludes the overview tile


class VideoSize(NamedTuple):
    width: int
    height: int
    tokens: int
    frames: int  # that the model sees


class PromptSize(NamedTuple):
    token_ids: list[int]
    image_tokens: int
    images: list[ImageSize]  # empty for the transformers backend
    detail_reduced: bool = False
    previews: list[str] | None = None  # a data URL for each image, if requested
    videos: Sequence[VideoSize] = ()


class ItemUse(NamedTuple):
    """The prompt's tokens [start, end) use encoder rows of this item."""

    start: int
    end: int
    item: int


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class ProcessedPrompt:
    text: str | None
    token_ids: list[int]
    items: list[EncoderItem]  # distinct, and all used by the layout
    image_indices: NDArray[np.int64]  # of the image tokens, ascending
    layout: Layout  # one entry for each of `image_indices`
    item_uses: list[ItemUse]  # sorted by start
    positions: Positions | None = None  # None if each token's position is its index
    spans: list[Span] = field(default_factory=list)  # in order
    detail_reduced: bool = False
    cache_salt: str = ""
    text_layer: str = ""  # of the prompt's PDF pages, in order. It is in no cache key.
    reply: ReplyFormat | None = None  # None if the answer is only text
    # For the transformers backend, in place of items: the output of the model's processor.
    model_inputs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def pixel_bytes(self) -> int:
        arrays = (*(item.pixels for item in self.items), *self.model_inputs.values())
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


class ItemCollector:
    """Merges a prompt's images into one list of distinct items, one layout, positions and spans."""

    def __init__(self, length: int, image_indices: NDArray[np.int64]) -> None:
        self.items: list[EncoderItem] = []
        self.uses: list[ItemUse] = []
        self.layout: Layout = np.empty((len(image_indices), 2), np.int64)
        self.positions: Positions | None = None
        self.spans: list[Span] = []
        self._length = length
        self._image_indices = image_indices
        self._filled = 0
        self._index_of: dict[bytes, int] = {}

    def add(self, plan: ImagePlan, pixels: list[Pixels]) -> None:
        self.add_items(plan, EncoderItems.of(pixels, plan.item_rows))

    def add_items(self, plan: ImagePlan, items: Sequence[EncoderItem]) -> None:
        entries = slice(self._filled, self._filled + len(plan.layout))
        self._filled = entries.stop
        tokens = self._image_indices[entries]
        self.layout[entries] = plan.layout
        for local_index, item in enumerate(items):
            is_item = plan.layout[:, 0] == local_index
            if not is_item.any():
                continue
            index = self._index_of.setdefault(item.key, len(self.items))
            if index == len(self.items):
                self.items.append(item)
            self.layout[entries][is_item, 0] = index
            used = tokens[is_item]
            self.uses.append(ItemUse(int(used[0]), int(used[-1]) + 1, index))
        self.spans += [Span(int(tokens[s.start]), int(tokens[s.end - 1]) + 1) for s in plan.spans]
        if plan.positions is not None:
            self._place(tokens, plan.positions)

    def _place(self, tokens: NDArray[np.int64], relative: Positions) -> None:
        if self.positions is None:
            self.positions = text_positions(np.arange(self._length))
        self.positions[tokens] = self.positions[tokens[0]] + relative
        later = np.arange(self._length - tokens[-1] - 1) + self.positions[tokens].max() + 1
        self.positions[tokens[-1] + 1 :] = text_positions(later)


def text_positions(values: NDArray[np.int64]) -> Positions:
    return values[:, None].repeat(POSITION_AXES, axis=1)
