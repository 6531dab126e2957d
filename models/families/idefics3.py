"""Idefics3, SmolVLM and SmolVLM2: a SigLIP tower, a pixel shuffle, one projection and Llama."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from foveate.models.families.base import ModelConfig, TiledModel
from foveate.models.layers.decoder import Decoder
from foveate.models.layers.decoder_config import DecoderConfig
from foveate.models.layers.linear import Linear
from foveate.models.layers.norm import LayerNorm
from foveate.models.layers.tower import (
    HALF_SCALE,
    TRANSFORMERS_BLOCK,
    PatchEmbedding,
    TowerConfig,
    load_blocks,
    merge_patches,
)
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
        self.patch_embedding = PatchEmbedding(
            vision / "embeddings.patch_embedding", tower, config.pixel_scale, bias=True
        )
        table = vision.load("embeddings.position_embedding.weight", tower.side**2, tower.width)
        self._positions = table.index_select(0, _position_ids(tower.side).to(table.device))
        self._blocks = load_blocks(
            vision / "encoder.layers", tower, TRANSFORMERS_BLOCK, config.tower_blocks
        )
        self._norm = LayerNorm(vision / "post_layernorm", tower.width, tower.eps)
        self._connector = Linear.load(
            weights / "model.connector.modality_projection",
            {"proj": config.decoder.hidden},
            tower.width * config.shuffle**2,
        )
        self.decoder = Decoder(weights / "model.text_model", weights / "lm_head", config.decoder)

    def encode_tiles(self, embedded: Tensor) -> Tensor:
        features = self._norm(self._blocks(embedded + self._positions).flatten(0, 1))
        cells = merge_patches(features, self.config.tower.side, self.config.shuffle)
        return self._connector(cells)


def _position_ids(side: int) -> Tensor:
    """The original code bucketizes float32 fractions. For some sides, such as 19 or 25,
    rounding gives a patch its neighbour's position."""
    fractions = torch.arange(side, dtype=torch.float32) * (1 / torch.tensor(side))
    buckets = torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True)
    return (buckets[:, None] * side + buckets).flatten()
