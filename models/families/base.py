"""The interface that each model family implements."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from foveate.models.layers.decoder import Decoder, DecoderConfig
from foveate.models.layers.tower import PixelScale, TowerConfig
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.weights import Weights


class Model(ABC):
    """A model encodes single tiles. The processor's layout says where each output row goes."""

    decoder: Decoder
    separators: Tensor | None = None  # [separators, hidden]

    @abstractmethod
    def __init__(self, weights: Weights, config: "ModelConfig") -> None:
        """Builds the layers, which load their weights."""

    @abstractmethod
    def encode_tiles(self, tiles: Tensor) -> Tensor:
        """[tiles, height, width, 3] to [tiles, rows, hidden]."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelConfig(ABC):
    """A model's sizes, which are read without loading the weights."""

    model_class: type[Model]
    decoder: DecoderConfig
    tower: TowerConfig
    tower_blocks: int  # how many run; a projector may take an earlier block's output
    pixel_scale: PixelScale
    shuffle: int = 1  # a cell of shuffle x shuffle patches becomes one embedding row

    @classmethod
    @abstractmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        """Reads the checkpoint's config files."""

    def build(self, weights: Weights) -> Model:
        return self.model_class(weights, self)

    @property
    def cells_per_side(self) -> int:
        return -(-self.tower.side // self.shuffle)

    @property
    def rows_per_tile(self) -> int:
        return self.cells_per_side**2
