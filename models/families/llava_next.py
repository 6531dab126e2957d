"""LLaVA-NeXT: CLIP, a projector for each patch, and Mistral, Llama or Yi."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from foveate.models.families.base import ModelConfig, TiledModel
from foveate.models.kernels.reference import Activation
from foveate.models.layers.clip import CLIP_BASE, CLIP_LARGE, CLIP_SCALE, ClipTower
from foveate.models.layers.decoder import Decoder
from foveate.models.layers.decoder_config import DecoderConfig
from foveate.models.layers.mlp import ACTIVATIONS, Projector
from foveate.models.layers.tower import blocks_up_to
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.weights import Weights

ROW_END = 0  # the only separator
PINPOINTS = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]


@dataclass(frozen=True, slots=True, kw_only=True)
class LlavaNextConfig(ModelConfig):
    projector_activation: Activation
    projector_bias: bool
    canvases: list[tuple[int, int]]  # width, height

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        config = checkpoint.config
        vision = config.section("vision_config")
        config.expect(vision_feature_select_strategy="default")
        vision.expect(model_type="clip_vision_model")
        config.ignore("image_seq_length", "image_token_i*", "use_image_newline_parameter")
        vision.ignore("projection_dim")
        tower = (CLIP_BASE if vision.values else CLIP_LARGE).updated(vision)
        decoder = DecoderConfig.read(config.section("text_config"))
        tied = decoder.tied_head or config.get("tie_word_embeddings", False)
        pinpoints = config.pairs("image_grid_pinpoints", PINPOINTS, tower.tile_size)
        return cls(
            model_class=LlavaNext,
            decoder=replace(decoder, tied_head=tied),
            tower=tower,
            tower_blocks=blocks_up_to(config, "vision_feature_layer", -2, tower),
            pixel_scale=CLIP_SCALE.updated(checkpoint.image_processor_config()),
            projector_activation=config.choice("projector_hidden_act", "gelu", ACTIVATIONS),
            projector_bias=config.get("multimodal_projector_bias", True),
            canvases=[(width, height) for height, width in pinpoints],
        )


class LlavaNext(TiledModel):
    def __init__(self, weights: Weights, config: LlavaNextConfig) -> None:
        self.config = config
        # The published names come first. transformers 4.52 and 5 each renamed some tensors.
        root = weights.find_prefix("image_newline", "", "model")
        vision = root.find_prefix("pre_layrnorm.bias", "vision_tower.vision_model", "vision_tower")
        body = root.find_prefix("norm.weight", "language_model.model", "language_model")
        head = weights.find_prefix("weight", "language_model.lm_head", "lm_head")

        self._tower = ClipTower(vision, config.tower, config.pixel_scale, config.tower_blocks)
        self.patch_embedding = self._tower.patch_embedding
        self._projector = Projector(
            root / "multi_modal_projector",
            {"linear_1": config.decoder.hidden, "linear_2": config.decoder.hidden},
            config.tower.width,
            config.projector_activation,
            config.projector_bias,
        )
        self.separators = root.load("image_newline", config.decoder.hidden)[None]
        self.decoder = Decoder(body, head, config.decoder)

    def encode_tiles(self, embedded: Tensor) -> Tensor:
        return self._projector(self._tower(embedded).flatten(0, 1))
