"""The interface that each model family implements."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol, Self

from torch import Tensor

from foveate.models.layers.decoder import Decoder, DecoderConfig
from foveate.models.layers.tower import TowerConfig
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.weights import Weights


class Model(Protocol):
    """A model encodes single tiles. The processor's layout says where each output row goes."""

    decoder: Decoder
    separators: Tensor | None  # [separators, hidden]

    def encode_tiles(self, tiles: Tensor) -> Tensor:
        """[tiles, height, width, 3] to [tiles, rows, hidden]."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelConfig(ABC):
    """A model's sizes, which are read without loading the weights."""

    decoder: DecoderConfig
    tower: TowerConfig

    @classmethod
    @abstractmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        """Reads the checkpoint's config files."""

    @abstractmethod
    def build(self, weights: Weights) -> Model:
        """Builds the model, which loads its weights."""
