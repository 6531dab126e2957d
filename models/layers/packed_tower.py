"""The parts of a vision tower that takes each image whole, at its own size, as Qwen-VL's do.

All images' patches lie on one axis, cell by cell. A cell is the square of patches that becomes one
embedding row. Whatever depends on the images' shapes is in one tensor, `Places`, so a CUDA graph
serves any images that fit it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn import functional

from foveate.models.layers.mlp import Projector
from foveate.models.layers.norm import LayerNorm, RmsNorm
from foveate.models.layers.rope import Rope, RopeConfig
from foveate.models.layers.tower import TowerConfig
from foveate.models.loading.weights import Weights


class Places(NamedTuple):
    """Each patch's place in its image. With windows, patches come window by window.

    Every field is [patches, 2]. A row of zeros is padding: a patch that sees only itself.
    """

    coordinates: Tensor  # its row and column
    last: Tensor  # the last row and column of its image
    image_reach: Tensor  # as in `Kernels.segment_attention`
    window_reach: Tensor
    shifts: Tensor  # from this index to the one that `gather` reads, and that `scatter` reads

    @classmethod
    def table(
        cls, items: Sequence[Tensor], patch_size: int, cell: int, window: int | None = None
    ) -> Tensor:
        """All fields side by side, on the items' device. `window` is a window's side in cells."""
        size = patch_size * cell
        parts = [_places(i.shape[-3] // size, i.shape[-2] // size, cell, window) for i in items]
        shape = (sum(map(len, parts)), 2 * len(cls._fields))
        host = torch.empty(shape, dtype=torch.int32, device="cpu", pin_memory=items[0].is_cuda)
        np.concatenate(parts, out=host.numpy())
        return host.to(items[0].device, non_blocking=True)

    @classmethod
    def of(cls, table: Tensor) -> "Places":
        return cls(*table.split(2, dim=1))

    def gather(self, patches: Tensor) -> Tensor:
        """Reorders [patches, width] window by window."""
        return patches.index_select(0, self._indices(0))

    def scatter(self, rows: Tensor) -> Tensor:
        """Puts [cells, width] back in the images' order."""
        per_cell = len(self.shifts) // len(rows)
        return rows.index_select(0, self._indices(1)[::per_cell] // per_cell)

    def resized(self, table: Tensor) -> Tensor:
        """Each patch's entry of [side, side, width], resized bilinearly with aligned corners."""
        side = len(table)
        points = self.coordinates * ((side - 1) / self.last.clamp(min=1))
        low = points.long()
        fractions = points - low
        ends = torch.stack([low, (low + 1).clamp_(max=side - 1)], dim=2)  # [patches, axis, end]
        shares = torch.stack([1 - fractions, fractions], dim=2)
        corners = (ends[:, 0, :, None] * side + ends[:, 1, None]).flatten(1)
        weights = (shares[:, 0, :, None] * shares[:, 1, None]).flatten(1)
        return functional.embedding_bag(
            corners, table.flatten(0, 1), mode="sum", per_sample_weights=weights
        )

    def _indices(self, column: int) -> Tensor:
        return torch.arange(len(self.shifts), device=self.shifts.device) + self.shifts[:, column]


def _places(rows: int, columns: int, cell: int, window: int | None) -> NDArray[np.int32]:
    """The table for an image of rows x columns cells. Windows are cut short at its far edges."""
    side = window or max(rows, columns)
    cell_rows, cell_columns = np.indices((rows, columns)).reshape(2, -1, 1)
    windows = (cell_rows // side * -(-columns // side) + cell_columns // side).ravel()
    order = windows.argsort(kind="stable")
    within = np.arange(cell**2)
    index = np.arange(rows * columns * cell**2)
    lengths = np.bincount(windows) * cell**2
    ends = lengths.cumsum()
    cells = np.arange(rows * columns)
    fields: list[ArrayLike] = [
        (cell_rows[order] * cell + within // cell).ravel(),
        (cell_columns[order] * cell + within % cell).ravel(),
        rows * cell - 1,
        columns * cell - 1,
        index,
        index[::-1],
        index - (ends - lengths).repeat(lengths),
        ends.repeat(lengths) - 1 - index,
        ((order - cells) * cell**2).repeat(cell**2),
        ((order.argsort() - cells) * cell**2).repeat(cell**2),
    ]
    return np.stack(np.broadcast_arrays(*fields), axis=1, dtype=np.int32)


class AxialRope:
    """Half of the frequencies turn with a patch's row, and half with its column."""

    def __init__(self, config: TowerConfig, theta: float, device: torch.device) -> None:
        half = config.width // config.heads // 2
        frequencies = (1 / theta ** (torch.arange(0, half, 2, device="cpu") / half)).tolist()
        axes = (0,) * len(frequencies) + (1,) * len(frequencies)
        self._rope = Rope(RopeConfig(tuple(frequencies * 2), axes=axes), device, torch.float32)

    def __call__(self, places: Places) -> tuple[Tensor, Tensor]:
        return self._rope(places.coordinates)


class PatchMerger:
    """A norm, of each patch or of each whole cell, then a projector from a cell to one row."""

    def __init__(
        self,
        weights: Weights,
        names: tuple[str, str, str],
        config: TowerConfig,
        cell: int,
        outputs: int,
        norms_cells: bool = False,
    ) -> None:
        """`names` are those of the norm and of the two layers."""
        norm, first, second = names
        self._merged = config.width * cell**2
        self._normed = self._merged if norms_cells else config.width
        norm_class = RmsNorm if config.rms_norm else LayerNorm
        self._norm = norm_class(weights / norm, self._normed, config.eps)
        self._projector = Projector(weights, {first: self._merged, second: outputs}, self._merged)

    def __call__(self, patches: Tensor) -> Tensor:
        return self._projector(self._norm(patches.view(-1, self._normed)).view(-1, self._merged))
