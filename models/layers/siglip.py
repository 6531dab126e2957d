"""The SigLIP tower of Gemma 3 and Idefics3."""

from torch import Tensor

from foveate.models.layers.norm import LayerNorm
from foveate.models.layers.tower import (
    TRANSFORMERS_BLOCK,
    PatchEmbedding,
    PixelScale,
    TowerConfig,
    load_blocks,
)
from foveate.models.loading.weights import Weights


class SiglipTower:
    def __init__(
        self,
        weights: Weights,
        config: TowerConfig,
        scale: PixelScale,
        position_ids: Tensor | None = None,
    ) -> None:
        """`position_ids` is each patch's row of the position table, if that is not its index."""
        embeddings = weights / "embeddings"
        self.patch_embedding = PatchEmbedding(
            embeddings / "patch_embedding", config, scale, bias=True
        )
        table = embeddings.load("position_embedding.weight", config.side**2, config.width)
        if position_ids is not None:
            table = table.index_select(0, position_ids.to(table.device))
        self._positions = table
        self._blocks = load_blocks(
            weights / "encoder.layers", config, TRANSFORMERS_BLOCK, config.layers
        )
        self._norm = LayerNorm(weights / "post_layernorm", config.width, config.eps)

    def __call__(self, embedded: Tensor) -> Tensor:
        """From [tiles, patches, width] to [tiles * patches, width]."""
        return self._norm(self._blocks(embedded + self._positions).flatten(0, 1))
