"""Gemma 3: a SigLIP tower, average pooling, one projection, and windowed and global layers."""

import math
from dataclasses import replace
from typing import Self

from torch import Tensor

from foveate.models.families.base import ModelConfig, TiledModel
from foveate.models.layers.decoder import Decoder
from foveate.models.layers.decoder_config import DecoderConfig
from foveate.models.layers.gemma_text import GEMMA3
from foveate.models.layers.linear import Linear
from foveate.models.layers.norm import RmsNorm
from foveate.models.layers.siglip import SiglipTower
from foveate.models.layers.tower import HALF_SCALE, TowerConfig
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.weights import Weights

_DEFAULT_TOWER = TowerConfig(
    width=768,
    layers=12,
    heads=12,
    mlp_width=3072,
    tile_size=224,
    patch_size=16,
    activation="gelu_tanh",
    eps=1e-6,
)


class Gemma3Config(ModelConfig):
    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        config = checkpoint.config
        text = config.section("text_config")
        text.expect(model_type="gemma3_text")
        decoder = DecoderConfig.read(text, GEMMA3)
        vision = config.section("vision_config")
        vision.expect(model_type="siglip_vision_model")
        vision.ignore("vision_use_head")  # the head's output is not used
        tower = _DEFAULT_TOWER.updated(vision)
        config.ignore("boi_token_i*", "eoi_token_i*")  # the tokenizer's
        if config.get("image_token_index", config.get("image_token_id", 0)) >= decoder.vocab_size:
            raise config.unsupported("image_token_index", "lies outside the vocabulary")
        side = math.isqrt(config.size("mm_tokens_per_image", 256))
        if side > tower.side:
            raise config.error("mm_tokens_per_image", f"exceeds a tile's {tower.side**2} patches")
        return cls(
            model_class=Gemma3,
            decoder=replace(decoder, tied_head=config.get("tie_word_embeddings", True)),
            tower=tower,
            tower_blocks=tower.layers,
            pixel_scale=HALF_SCALE.updated(checkpoint.image_processor_config()),
            shuffle=tower.side // side,
            overflows_float16=True,
        )

    @property
    def cells_per_side(self) -> int:
        """A cell's patches are averaged, and those past the last whole cell are dropped."""
        return self.tower.side // self.shuffle


class Gemma3(TiledModel):
    config: "Gemma3Config"

    def __init__(self, weights: Weights, config: Gemma3Config) -> None:
        self.config = config
        tower = config.tower
        # The published names come first. transformers 4.52 moved the parts under `model`, and
        # transformers 5 dropped `vision_model`.
        scopes = (
            f"{outer}vision_tower{inner}"
            for outer in ("", "model.")
            for inner in (".vision_model", "")
        )
        vision = weights.find_prefix("post_layernorm.weight", *scopes)
        self._tower = SiglipTower(vision, tower, config.pixel_scale)
        self.patch_embedding = self._tower.patch_embedding
        vision.skip("head")
        name = "mm_input_projection_weight"
        projector = weights.find_prefix(
            name, "multi_modal_projector", "model.multi_modal_projector"
        )
        self._norm = RmsNorm(projector / "mm_soft_emb_norm", tower.width, tower.eps, offset=1.0)
        matrix = projector.stored(name, tower.width, config.decoder.hidden)
        self._project = Linear(projector, matrix.T.contiguous())
        body = weights.find_prefix(
            "norm.weight", "language_model.model", "model.language_model", "language_model"
        )
        head = weights.find_prefix("weight", "language_model.lm_head", "lm_head")
        self.decoder = Decoder(body, head, config.decoder)

    def encode_tiles(self, embedded: Tensor) -> Tensor:
        config = self.config
        side = config.tower.side
        cells = config.cells_per_side
        cell = config.shuffle
        features = self._tower(embedded)
        grid = features.view(len(embedded), side, side, -1)[:, : cells * cell, : cells * cell]
        pooled = grid.reshape(len(embedded), cells, cell, cells, cell, -1).mean((2, 4))
        return self._project(self._norm(pooled.flatten(0, 2)))
