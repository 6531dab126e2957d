"""Phi-3-vision and Phi-3.5-vision: CLIP, 2x2 patches merged, a projector, and Phi-3."""

from typing import Self

import torch
from torch import Tensor

from foveate.models.families.base import ModelConfig, TiledModel
from foveate.models.layers.clip import CLIP_LARGE, CLIP_SCALE, ClipTower
from foveate.models.layers.decoder import Decoder
from foveate.models.layers.decoder_config import DecoderConfig, DecoderType, sliding_windows
from foveate.models.layers.mlp import Projector
from foveate.models.layers.tower import blocks_up_to, merge_patches
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.weights import Weights

ROW_END, BEFORE_OVERVIEW = range(2)  # the separators
_PHI3 = DecoderType(read_windows=sliding_windows, has_yarn=False).with_defaults(
    vocab_size=32064,
    hidden_size=3072,
    intermediate_size=8192,
    max_position_embeddings=4096,
    rms_norm_eps=1e-5,
)


class Phi3VisionConfig(ModelConfig):
    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        config = checkpoint.config
        config.section("embd_layer").expect(
            embedding_cls="image",
            hd_transform_order="sub_glb",
            projection_cls="mlp",
            use_hd_transform=True,
            with_learnable_separator=True,
        )
        features = config.section("img_processor")
        features.expect(name="clip_vision_model", type_feature="patch")
        features.ignore("image_dim_out", "model_name", "num_img_tokens")  # implied by the weights
        tower = CLIP_LARGE.updated(config.section("vision_config"))
        return cls(
            model_class=Phi3Vision,
            decoder=DecoderConfig.read(config, _PHI3),
            tower=tower,
            tower_blocks=blocks_up_to(features, "layer_idx", -2, tower),
            pixel_scale=CLIP_SCALE.updated(checkpoint.image_processor_config()),
            shuffle=2,
        )


class Phi3Vision(TiledModel):
    def __init__(self, weights: Weights, config: Phi3VisionConfig) -> None:
        self.config = config
        vision = weights / "model.vision_embed_tokens"
        merged = config.tower.width * config.shuffle**2
        self._tower = ClipTower(
            vision / "img_processor.vision_model",
            config.tower,
            config.pixel_scale,
            config.tower_blocks,
        )
        self.patch_embedding = self._tower.patch_embedding
        self._projector = Projector(
            vision / "img_projection",
            {"0": config.decoder.hidden, "2": config.decoder.hidden},
            merged,
        )
        learned = [vision.load("sub_GN", 1, 1, 1, merged)[0], vision.load("glb_GN", 1, 1, merged)]
        self._learned = torch.cat(learned).view(2, merged)
        vision.skip("wte")  # the text embedding under a second name
        self.decoder = Decoder(weights / "model", weights / "lm_head", config.decoder)

    def embed_separators(self) -> Tensor:
        return self._projector(self._learned)

    def encode_tiles(self, embedded: Tensor) -> Tensor:
        cells = merge_patches(self._tower(embedded), self.config.tower.side, self.config.shuffle)
        return self._projector(cells)
