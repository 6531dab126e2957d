"""Idefics3, SmolVLM and SmolVLM2: a SigLIP tower, a pixel shuffle, one projection and Llama."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from foveate.models.families.base import ModelConfig, TiledModel
from foveate.models.layers.decoder import Decoder
from foveate.models.layers.decoder_config import DecoderConfig
from foveate.models.layers.linear import Linear
from foveate.models.layers.siglip import SiglipTower
from foveate.models.layers.tower import HALF_SCALE, TowerConfig, merge_patches
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.weights import Weights

_DEFAULT_TOWER = TowerConfig(
    width=1152,
    layers=12,
    heads=16,
    mlp_width=3072,
    tile_size=224,
    patch_size=32,
    activation="gelu_tanh",
    eps=1e-6,
)


class Idefics3Config(ModelConfig):
    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        config = checkpoint.config
        text = config.section("text_config")
        vision = config.section("vision_config")
        config.ignore("image_seq_len", "image_token_id")  # the layout and tokenizer give these
        # Left from training. transformers reads none of them.
        config.ignore("use_reentrant_checkpointing")
        text.ignore("is_llama_config", "perceiver_config", "pixel_shuffle_factor", "qk_layer_norms")
        text.ignore("rope_interleaved", "use_resampler")
        vision.ignore("max_image_size", "size", "use_base_siglip")
        decoder = DecoderConfig.read(text)
        tower = _DEFAULT_TOWER.updated(vision)
        shuffle = config.size("scale_factor", 2)
        if tower.side % shuffle:
            raise config.error("scale_factor", f"must divide a tile's {tower.side} patches a side")
        return cls(
            model_class=Idefics3,
            decoder=replace(decoder, tied_head=config.get("tie_word_embeddings", False)),
            tower=tower,
            tower_blocks=tower.layers,
            pixel_scale=HALF_SCALE.updated(checkpoint.image_processor_config()),
            shuffle=shuffle,
        )


class Idefics3(TiledModel):
    """Has no separators: the row and column markers are ordinary tokens."""

    def __init__(self, weights: Weights, config: Idefics3Config) -> None:
        self.config = config
        tower = config.tower
        vision = weights / "model.vision_model"
        self._tower = SiglipTower(vision, tower, config.pixel_scale, _position_ids(tower.side))
        self.patch_embedding = self._tower.patch_embedding
        self._connector = Linear.load(
            weights / "model.connector.modality_projection",
            {"proj": config.decoder.hidden},
            tower.width * config.shuffle**2,
        )
        self.decoder = Decoder(weights / "model.text_model", weights / "lm_head", config.decoder)

    def encode_tiles(self, embedded: Tensor) -> Tensor:
        cells = merge_patches(self._tower(embedded), self.config.tower.side, self.config.shuffle)
        return self._connector(cells)


def _position_ids(side: int) -> Tensor:
    """The original code bucketizes float32 fractions. For some sides, such as 19 or 25,
    rounding gives a patch its neighbour's position."""
    fractions = torch.arange(side, dtype=torch.float32) * (1 / torch.tensor(side))
    buckets = torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True)
    return (buckets[:, None] * side + buckets).flatten()
