"""The interface that each model family implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from foveate.models.layers.decoder import Decoder
from foveate.models.layers.decoder_config import DecoderConfig
from foveate.models.layers.tower import PatchEmbedding, PixelScale, TowerConfig
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.quantization.base import QuantFormat
from foveate.models.loading.weights import Weights

# For a tower that takes whole images, `max_num_batched_tiles` counts 256 image tokens as a tile.
CELLS_PER_TILE_SIDE = 16


class Model(ABC):
    """A model encodes each item on its own. The processor's layout says where each row goes."""

    decoder: Decoder
    separators: Tensor | None = None  # [separators, hidden]

    @abstractmethod
    def __init__(self, weights: Weights, config: "ModelConfig") -> None:
        """Builds the layers, which load their weights."""

    @abstractmethod
    def encode(self, items: Sequence[Tensor]) -> Tensor:
        """From items of [height, width, 3] to all their rows in order, [rows, image_row_width]."""

    def embed_separators(self) -> Tensor | None:
        """Override it if they go through a linear layer, since a LoRA adapter may change that."""
        return self.separators


class CapturableModel(Model):
    """A model whose tower a CUDA graph can hold. Any other model's tower runs eagerly."""

    config: "ModelConfig"

    @abstractmethod
    def tower_inputs(self, items: Sequence[Tensor]) -> dict[str, Tensor]:
        """Does all that depends on the items' shapes and types, in few launches.

        Each tensor's length is proportional to the items' rows, and a graph pads it with zeros.
        """

    @abstractmethod
    def run_tower(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Returns the rows. Reads no value on the host, and leaves its inputs unchanged."""

    def encode(self, items: Sequence[Tensor]) -> Tensor:
        return self.run_tower(self.tower_inputs(items))


class TiledModel(CapturableModel):
    """A model whose items are tiles of one size."""

    patch_embedding: PatchEmbedding

    @abstractmethod
    def encode_tiles(self, embedded: Tensor) -> Tensor:
        """From [tiles, patches, width] to [rows, image_row_width]."""

    def tower_inputs(self, items: Sequence[Tensor]) -> dict[str, Tensor]:
        return {"embedded": self.patch_embedding.of_tiles(items)}

    def run_tower(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return self.encode_tiles(inputs["embedded"])


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelConfig(ABC):
    """A model's sizes, which are read without loading the weights."""

    model_class: type[Model]
    decoder: DecoderConfig
    tower: TowerConfig
    tower_blocks: int  # how many run; a projector may take an earlier block's output
    pixel_scale: PixelScale
    shuffle: int = 1  # a cell of shuffle x shuffle patches becomes one embedding row
    overflows_float16: bool = False  # the published weights' activations exceed its range
    quant_format: QuantFormat | None = None  # of a quantized checkpoint. The loader sets it.

    @classmethod
    @abstractmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        """Reads the checkpoint's config files."""

    def build(self, weights: Weights) -> Model:
        return self.model_class(weights.in_format(self.quant_format), self)

    @property
    def cells_per_side(self) -> int:
        return -(-self.tower.side // self.shuffle)

    @property
    def rows_per_tile(self) -> int:
        return self.cells_per_side**2

    @property
    def max_item_rows(self) -> int:
        """The rows of the largest encoder item. A family that takes whole images overrides this."""
        return self.rows_per_tile
