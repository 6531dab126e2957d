"""Phi-3-vision and Phi-3.5-vision: CLIP, 2x2 patches merged, a projector, and Phi-3."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from foveate.models.families.base import ModelConfig
from foveate.models.layers.clip import CLIP_LARGE, CLIP_SCALE, ClipTower
from foveate.models.layers.decoder import Decoder, DecoderConfig, DecoderDefaults
from foveate.models.layers.mlp import Projector
from foveate.models.layers.tower import PixelScale, blocks_up_to, merge_patches
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.weights import Weights

ROW_END, BEFORE_OVERVIEW = range(2)  # the separators
_DECODER = DecoderDefaults(
    vocab_size=32064, hidden=3072, mlp_width=8192, max_positions=4096, eps=1e-5
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Phi3VisionConfig(ModelConfig):
    tower_blocks: int
    pixel_scale: PixelScale

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        config = checkpoint.config
        embedding = config.section("embd_layer")
        embedding.expect("hd_transform_order", "sub_glb")
        embedding.expect("projection_cls", "mlp")
        embedding.expect("use_hd_transform", True)
        tower = CLIP_LARGE.updated(config.section("vision_config"))
        return cls(
            decoder=DecoderConfig.read(config, _DECODER),
            tower=tower,
            tower_blocks=blocks_up_to(config.section("img_processor"), "layer_idx", -2, tower),
            pixel_scale=CLIP_SCALE.updated(checkpoint.image_processor_config()),
        )

    def build(self, weights: Weights) -> "Phi3Vision":
        return Phi3Vision(weights, self)


class Phi3Vision:
    def __init__(self, weights: Weights, config: Phi3VisionConfig) -> None:
        self._side = config.tower.side
        vision = weights / "model.vision_embed_tokens"
        merged = 4 * config.tower.width
        hidden = config.decoder.hidden
        self._tower = ClipTower(
            vision / "img_processor.vision_model",
            config.tower,
            config.pixel_scale,
            config.tower_blocks,
        )
        self._projector = Projector(vision / "img_projection", ("0", "2"), (merged, hidden, hidden))
        learned = [vision.load("sub_GN", 1, 1, 1, merged)[0], vision.load("glb_GN", 1, 1, merged)]
        self.separators: Tensor | None = self._projector(torch.cat(learned).view(2, merged))
        vision.skip("wte")  # the text embedding under a second name
        self.decoder = Decoder(weights / "model", weights / "lm_head", config.decoder)

    def encode_tiles(self, tiles: Tensor) -> Tensor:
        cells = merge_patches(self._tower(tiles), self._side, 2)
        return self._projector(cells).view(len(tiles), (self._side // 2) ** 2, -1)
