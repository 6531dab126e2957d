"""DeepSeek-VL2: SigLIP, 2x2 patches merged, a projector, and a mixture of experts."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from foveate.models.families.base import ModelConfig, TiledModel
from foveate.models.layers.decoder import Decoder
from foveate.models.layers.decoder_config import DecoderConfig, DecoderType
from foveate.models.layers.experts import ExpertsConfig
from foveate.models.layers.latent_attention import LatentAttentionConfig
from foveate.models.layers.mlp import Projector
from foveate.models.layers.norm import LayerNorm
from foveate.models.layers.tower import (
    HALF_SCALE,
    TIMM_BLOCK,
    PatchEmbedding,
    TowerConfig,
    load_blocks,
)
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.config import Config
from foveate.models.loading.weights import Weights

ROW_END, AFTER_OVERVIEW = range(2)  # the separators
_DEEPSEEK = DecoderType(read_experts=ExpertsConfig.read_deepseek, has_yarn=False).with_defaults(
    vocab_size=102400, num_hidden_layers=30
)


@dataclass(frozen=True, slots=True, kw_only=True)
class DeepseekVl2Config(ModelConfig):
    projector_width: int

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        config = checkpoint.config
        config.expect(tile_tag="2D", global_view_pos="head")
        projector = config.section("projector_config")
        language = config.section("language_config")
        projector.expect(projector_type="downsample_mlp_gelu", depth=2, token_pooling=False)
        projector.ignore("input_dim")  # the tower's width
        language.ignore("lm_head", "rm_head")  # the publisher's code reads neither
        latent = LatentAttentionConfig.read(language) if language.get("use_mla", True) else None
        if latent is None:
            language.ignore("*_lora_rank", "qk_*_head_dim", "v_head_dim")
        processor = checkpoint.read("processor_config.json", required=False)
        processor.expect(normalize=True)
        tower = _read_tower(config.section("vision_config"))
        return cls(
            model_class=DeepseekVl2,
            decoder=DecoderConfig.read(language, _DEEPSEEK, latent),
            tower=tower,
            tower_blocks=tower.layers,
            pixel_scale=HALF_SCALE.updated(processor),
            shuffle=projector.size("downsample_ratio", 2),
            projector_width=projector.size("n_embed", 2048) * projector.size("mlp_ratio", 1),
        )


def _read_tower(config: Config) -> TowerConfig:
    config.expect(class_token=False, ignore_head=True)
    # Labels, settings for training, and the pooling head, which never runs.
    config.ignore("model_name", "deterministic", "num_recomputing_layers", "weight_init")
    config.ignore("global_pool", "num_classes", "use_checkpoint")
    width = config.size("width", 1024)
    return TowerConfig(
        width=width,
        layers=config.size("layers", 24),
        heads=config.size("heads", 16),
        mlp_width=int(width * config.get("mlp_ratio", 4.0)),
        tile_size=config.size("image_size", 384),
        patch_size=config.size("patch_size", 16),
        activation="gelu_tanh",
        eps=1e-6,
    )


class DeepseekVl2(TiledModel):
    def __init__(self, weights: Weights, config: DeepseekVl2Config) -> None:
        self.config = config
        tower = config.tower
        vision = weights / "vision"
        self.patch_embedding = PatchEmbedding(
            vision / "patch_embed.proj", tower, config.pixel_scale, True
        )
        self._positions = vision.load("pos_embed", 1, tower.side**2, tower.width)
        self._blocks = load_blocks(vision / "blocks", tower, TIMM_BLOCK, config.tower_blocks)
        self._norm = LayerNorm(vision / "norm", tower.width, tower.eps)
        vision.skip("attn_pool")
        self._projector = Projector(
            weights / "projector.layers",
            {"0": config.projector_width, "2": config.decoder.hidden},
            tower.width * config.shuffle**2,
        )
        learned = [
            weights.load(name, config.decoder.hidden)
            for name in ("image_newline", "view_seperator")
        ]
        self.separators = torch.stack(learned)
        self.decoder = Decoder(
            weights / "language.model", weights / "language.lm_head", config.decoder
        )

    def encode_tiles(self, embedded: Tensor) -> Tensor:
        side = self.config.tower.side
        cells = self.config.cells_per_side
        factor = self.config.shuffle
        x = self._norm(self._blocks(embedded + self._positions).flatten(0, 1))
        padding = cells * factor - side
        grid = functional.pad(x.view(len(embedded), side, side, -1), (0, 0, 0, padding, 0, padding))
        # Channel-major, unlike the other families: [tile, y, x, channel, row, column]
        merged = grid.view(len(embedded), cells, factor, cells, factor, -1).permute(
            0, 1, 3, 5, 2, 4
        )
        return self._projector(merged.flatten(3).flatten(0, 2))
