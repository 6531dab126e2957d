"""H2O-VL Mississippi: InternViT, a pixel shuffle, a projector, and Llama or Mistral."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from torch import Tensor

from foveate.models.families.base import Model, ModelConfig
from foveate.models.layers.decoder import Decoder
from foveate.models.layers.decoder_config import DecoderConfig
from foveate.models.layers.mlp import Projector
from foveate.models.layers.norm import LayerNorm
from foveate.models.layers.tower import (
    TIMM_BLOCK,
    PatchEmbedding,
    PixelScale,
    TowerConfig,
    blocks_up_to,
    load_blocks,
    merge_patches,
    with_class_position,
)
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.weights import Weights

_INTERN_VIT = TowerConfig(
    width=1024,
    layers=24,
    heads=16,
    mlp_width=4096,
    tile_size=448,
    patch_size=14,
    activation="gelu",
    eps=1e-6,
)
_IMAGENET_SCALE = PixelScale((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_PROJECTOR_EPS = 1e-5  # unlike the tower's


class H2oVlConfig(ModelConfig):
    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        config = checkpoint.config
        vision = config.section("vision_config")
        vision.expect(norm_type="layer_norm", qk_normalization=False)
        vision.ignore("qkv_bias")  # implied by the weights
        config.expect(use_backbone_lora=0, use_llm_lora=0)
        tower = _INTERN_VIT.updated(vision)
        config.expect(force_image_size=tower.tile_size, ps_version="v2")
        ratio = config.get("downsample_ratio", 0.5)
        if not 0 < ratio <= 1 or tower.side % round(1 / ratio):
            raise config.error("downsample_ratio", f"must divide {tower.side} patches into cells")
        return cls(
            model_class=H2oVl,
            decoder=DecoderConfig.read(config.section("llm_config")),
            tower=tower,
            tower_blocks=blocks_up_to(config, "select_layer", -1, tower),
            pixel_scale=_IMAGENET_SCALE,
            shuffle=round(1 / ratio),
        )


class H2oVl(Model):
    def __init__(self, weights: Weights, config: H2oVlConfig) -> None:
        self._config = config
        tower = config.tower
        embeddings = weights / "vision_model.embeddings"
        self._patches = PatchEmbedding(
            embeddings / "patch_embedding", tower, config.pixel_scale, True
        )
        self._class = embeddings.load("class_embedding", 1, 1, tower.width)
        self._positions = embeddings.load("position_embedding", 1, tower.side**2 + 1, tower.width)
        self._blocks = load_blocks(
            weights / "vision_model.encoder.layers",
            tower,
            replace(TIMM_BLOCK, scales=("ls1", "ls2")),
            config.tower_blocks,
        )
        merged = tower.width * config.shuffle**2
        self._norm = LayerNorm(weights / "mlp1.0", merged, _PROJECTOR_EPS)
        self._projector = Projector(
            weights / "mlp1", {"1": config.decoder.hidden, "3": config.decoder.hidden}, merged
        )
        self.decoder = Decoder(
            weights / "language_model.model", weights / "language_model.lm_head", config.decoder
        )

    def encode(self, items: Sequence[Tensor]) -> Tensor:
        x = self._blocks(
            with_class_position(self._class, self._patches.of_tiles(items)) + self._positions
        )
        cells = merge_patches(x[:, 1:], self._config.tower.side, self._config.shuffle)
        return self._projector(self._norm(cells))
