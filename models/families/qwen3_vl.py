"""Qwen3-VL, dense or mixture of experts: a tower over whole images, and Qwen3 with M-RoPE.

DeepStack: features from some of the tower's blocks are added to the first decoder layers' outputs.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor

from foveate.models.families.base import CapturableModel
from foveate.models.families.qwen2_vl import QwenVlConfig, read_decoder, read_vision
from foveate.models.layers.decoder import Decoder
from foveate.models.layers.decoder_config import QWEN3, DecoderType, no_windows
from foveate.models.layers.experts import ExpertsConfig
from foveate.models.layers.packed_tower import AxialRope, PatchMerger, Places
from foveate.models.layers.rope import MRope
from foveate.models.layers.tower import TIMM_BLOCK, PatchEmbedding, TowerBlock
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.config import Config
from foveate.models.loading.weights import Weights

_MROPE = MRope((24, 20, 20), interleaved=True)
_DENSE = replace(QWEN3, mrope=_MROPE, read_windows=no_windows).with_defaults(
    max_position_embeddings=128000, rope_theta=5e5
)
_EXPERTS = DecoderType(
    head_norm=True,
    mrope=_MROPE,
    read_experts=partial(ExpertsConfig.read_qwen, always_normalised=True),
).with_defaults(
    vocab_size=151936,
    hidden_size=2048,
    intermediate_size=5632,
    num_hidden_layers=24,
    num_attention_heads=16,
    num_key_value_heads=16,
    max_position_embeddings=128000,
    rope_theta=5e5,
    moe_intermediate_size=1408,
    num_experts=60,
    num_experts_per_tok=4,
)
_BLOCK = replace(TIMM_BLOCK, mlp=("mlp.linear_fc1", "mlp.linear_fc2"))
_MERGER = ("norm", "linear_fc1", "linear_fc2")


@dataclass(frozen=True, slots=True, kw_only=True)
class Qwen3VlConfig(QwenVlConfig):
    decoder_type: ClassVar[DecoderType] = _DENSE
    position_embeddings: int  # a square table, which is resized to each image
    deepstack_blocks: tuple[int, ...]

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        vision = checkpoint.config.section("vision_config")
        vision.ignore("out_hidden_size")  # the decoder's
        shared = read_vision(
            checkpoint,
            width=vision.size("hidden_size", 1152),
            depth=27,
            patch_size=16,
            activation="gelu_pytorch_tanh",
            mlp_width=vision.size("intermediate_size", 4304),
        )
        decoder = read_decoder(checkpoint.config, cls.decoder_type)
        blocks = cls._read_deepstack_blocks(vision)
        # An index past the last block has weights, and no effect.
        reached = set(blocks).intersection(range(shared["tower_blocks"]))
        return cls(
            model_class=Qwen3Vl,
            decoder=replace(decoder, deepstack_layers=len(reached)),
            position_embeddings=vision.size("num_position_embeddings", 2304),
            deepstack_blocks=blocks,
            **shared,
        )

    @staticmethod
    def _read_deepstack_blocks(vision: Config) -> tuple[int, ...]:
        return tuple(vision.get("deepstack_visual_indexes", [8, 16, 24]))


class Qwen3VlMoeConfig(Qwen3VlConfig):
    decoder_type = _EXPERTS


class Qwen3Vl(CapturableModel):
    config: Qwen3VlConfig

    def __init__(self, weights: Weights, config: Qwen3VlConfig) -> None:
        self.config = config
        tower = config.tower
        # Some releases of transformers 5 saved Qwen3.5 with further `language_model` scopes.
        vision = weights.find_prefix(
            "pos_embed.weight", "model.visual", "model.language_model.visual"
        )
        self._patches = PatchEmbedding(
            vision / "patch_embed.proj", tower, config.pixel_scale, True, config.frames
        )
        side = math.isqrt(config.position_embeddings)
        table = vision.load("pos_embed.weight", config.position_embeddings, tower.width)
        self._positions = table[: side**2].float().view(side, side, -1)
        self._rope = AxialRope(tower, config.tower_theta, weights.kernels.device)
        self._blocks = [
            TowerBlock(vision / "blocks" / i, tower, _BLOCK) for i in range(tower.layers)
        ]
        merger = partial(
            PatchMerger,
            names=_MERGER,
            config=tower,
            cell=config.shuffle,
            outputs=config.decoder.hidden,
        )
        self._merger = merger(vision / "merger")
        self._deepstack = [
            merger(vision / "deepstack_merger_list" / number, norms_cells=True)
            for number in range(len(config.deepstack_blocks))
        ]
        scopes = ("model" + ".language_model" * depth for depth in (1, 2, 3))
        body = weights.find_prefix("norm.weight", *scopes)
        self.decoder = Decoder(body, weights / "lm_head", config.decoder)

    def tower_inputs(self, items: Sequence[Tensor]) -> dict[str, Tensor]:
        return {
            "embedded": self._patches(items, self.config.shuffle),
            "places": Places.table(items, self.config.tower.patch_size, self.config.shuffle),
        }

    def run_tower(self, inputs: Mapping[str, Tensor]) -> Tensor:
        config = self.config
        places = Places.of(inputs["places"])
        x = inputs["embedded"]
        x = places.resized(self._positions).to(x.dtype).add_(x)
        rope = self._rope(places)
        features = []
        for index, block in enumerate(self._blocks):
            x = block(x, places.image_reach, rope)
            if index in config.deepstack_blocks:
                features.append(self._deepstack[config.deepstack_blocks.index(index)](x))
        return torch.cat([self._merger(x), *features], dim=1)
