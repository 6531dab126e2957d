"""The CLIP tower of Phi-3-vision and LLaVA-NeXT."""

from dataclasses import replace

from torch import Tensor

from foveate.models.layers.norm import LayerNorm
from foveate.models.layers.tower import (
    TRANSFORMERS_BLOCK,
    PatchEmbedding,
    PixelScale,
    TowerConfig,
    load_blocks,
    with_class_position,
)
from foveate.models.loading.weights import Weights

CLIP_LARGE = TowerConfig(
    width=1024,
    layers=24,
    heads=16,
    mlp_width=4096,
    tile_size=336,
    patch_size=14,
    activation="quick_gelu",
    eps=1e-5,
)
# transformers' defaults for the keys that a `vision_config` leaves out.
CLIP_BASE = replace(
    CLIP_LARGE, width=768, layers=12, heads=12, mlp_width=3072, tile_size=224, patch_size=32
)
CLIP_SCALE = PixelScale((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))


class ClipTower:
    def __init__(
        self, weights: Weights, config: TowerConfig, scale: PixelScale, blocks: int
    ) -> None:
        embeddings = weights / "embeddings"
        self.patch_embedding = PatchEmbedding(
            embeddings / "patch_embedding", config, scale, bias=False
        )
        self._class = embeddings.load("class_embedding", config.width)
        self._positions = embeddings.load(
            "position_embedding.weight", config.side**2 + 1, config.width
        )
        self._norm = LayerNorm(weights / "pre_layrnorm", config.width, config.eps)  # sic
        self._blocks = load_blocks(weights / "encoder.layers", config, TRANSFORMERS_BLOCK, blocks)
        weights.skip("post_layernorm", "embeddings.position_ids")

    def __call__(self, embedded: Tensor) -> Tensor:
        """[tiles, patches, width], in and out. The class position is left out."""
        x = with_class_position(self._class, embedded) + self._positions
        return self._blocks(self._norm(x.flatten(0, 1)).view(x.shape))[:, 1:]
