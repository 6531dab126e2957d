"""The parts of a vision tower that takes each image whole, at its own size, as Qwen-VL's do.

All images' patches lie on one axis, cell by cell. A cell is the square of patches that becomes one
embedding row. Index tensors are computed on the device, so that nothing is copied to it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.models.layers.mlp import Projector
from foveate.models.layers.norm import LayerNorm, RmsNorm
from foveate.models.layers.rope import Rope, RopeConfig
from foveate.models.layers.tower import TowerConfig
from foveate.models.loading.weights import Weights


class CellGrid(NamedTuple):
    rows: int
    columns: int
    cell: int  # patches along a cell's edge

    @property
    def patches(self) -> int:
        return self.rows * self.columns * self.cell**2

    def in_cell_order(self, values: Tensor) -> Tensor:
        """From [patch rows, patch columns, width] to [patches, width]."""
        split = values.reshape(self.rows, self.cell, self.columns, self.cell, -1)
        return split.transpose(1, 2).reshape(self.patches, -1)


def cell_grids(items: Sequence[Tensor], patch_size: int, cell: int) -> list[CellGrid]:
    size = patch_size * cell
    return [CellGrid(item.shape[0] // size, item.shape[1] // size, cell) for item in items]


class AxialRope:
    """Half of the frequencies turn with a patch's row, and half with its column."""

    def __init__(self, config: TowerConfig, theta: float, device: torch.device) -> None:
        half = config.width // config.heads // 2
        frequencies = (1 / theta ** (torch.arange(0, half, 2, device="cpu") / half)).tolist()
        axes = (0,) * len(frequencies) + (1,) * len(frequencies)
        self._rope = Rope(RopeConfig(tuple(frequencies * 2), axes=axes), device, torch.float32)
        self._device = device

    def __call__(self, grids: Sequence[CellGrid]) -> tuple[Tensor, Tensor]:
        return self._rope(torch.cat([self._coordinates(grid) for grid in grids]))

    def _coordinates(self, grid: CellGrid) -> Tensor:
        rows = torch.arange(grid.rows * grid.cell, device=self._device)
        columns = torch.arange(grid.columns * grid.cell, device=self._device)
        return grid.in_cell_order(torch.stack(torch.meshgrid(rows, columns, indexing="ij"), -1))


class Windows(NamedTuple):
    cells: Tensor  # the packed cells' indices, window by window
    lengths: list[int]  # of each window, in patches

    @classmethod
    def of(cls, grids: Sequence[CellGrid], side: int, device: torch.device) -> "Windows":
        """Windows of side x side cells, cut short at an image's right and bottom edges.

        An image's windows of one shape are adjacent, so a GPU runs them in one launch.
        """
        parts = []
        lengths = []
        first = 0
        for grid in grids:
            end = first + grid.rows * grid.columns
            cells = torch.arange(first, end, device=device).view(grid.rows, grid.columns)
            first = end
            for band in cells.tensor_split([grid.rows // side * side]):
                for region in band.tensor_split([grid.columns // side * side], dim=1):
                    if not region.numel():
                        continue
                    height, width = (min(side, extent) for extent in region.shape)
                    split = region.reshape(-1, height, region.shape[1] // width, width)
                    parts.append(split.transpose(1, 2).flatten())
                    count = region.numel() // (height * width)
                    lengths += [height * width * grid.cell**2] * count
        return cls(torch.cat(parts), lengths)

    def gather(self, patches: Tensor) -> Tensor:
        """Reorders [patches, width] window by window."""
        return patches.view(len(self.cells), -1).index_select(0, self.cells).view(patches.shape)

    def scatter(self, rows: Tensor) -> Tensor:
        """Puts [cells, width] back in the images' order."""
        return rows.new_empty(rows.shape).index_copy_(0, self.cells, rows)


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
