"""What a model family offers the engine."""

from typing import Protocol, Self

from torch import Tensor

from foveate.models.layers.decoder import Decoder, DecoderConfig
from foveate.models.layers.tower import TowerConfig
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.weights import Weights


class Model(Protocol):
    """It knows nothing of grids: a processor's layout says where each row goes."""

    decoder: Decoder
    separators: Tensor | None  # [separators, hidden]

    def encode_tiles(self, tiles: Tensor) -> Tensor:
        """[tiles, height, width, 3] to [tiles, rows, hidden]."""


class ModelConfig(Protocol):
    """A family's sizes, read without touching the weights."""

    @property
    def decoder(self) -> DecoderConfig: ...

    @property
    def tower(self) -> TowerConfig: ...

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self: ...

    def build(self, weights: Weights) -> Model: ...
