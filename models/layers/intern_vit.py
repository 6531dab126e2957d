"""InternViT with its pixel shuffle and projector: the image encoder of InternVL and H2O-VL."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from foveate.models.kernels.reference import Activation
from foveate.models.layers.mlp import Projector
from foveate.models.layers.norm import LayerNorm
from foveate.models.layers.tower import (
    TIMM_BLOCK,
    BlockNames,
    PatchEmbedding,
    PixelScale,
    TowerConfig,
    blocks_up_to,
    load_blocks,
    merge_patches,
    with_class_position,
)
from foveate.models.loading.config import Config
from foveate.models.loading.weights import Weights

INTERN_VIT_300M = TowerConfig(
    width=1024,
    layers=24,
    heads=16,
    mlp_width=4096,
    tile_size=448,
    patch_size=14,
    activation="gelu",
    eps=1e-6,
)
IMAGENET_SCALE = PixelScale((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_PROJECTOR_EPS = 1e-5  # unlike the tower's


@dataclass(frozen=True, slots=True, kw_only=True)
class InternVitNames:
    """A checkpoint's tensor names. `tower` and `projector` are the prefixes of the others."""

    tower: str
    patches: str
    class_vector: str
    positions: str
    blocks: str
    block: BlockNames
    projector: str
    projector_layers: tuple[str, str, str]  # a LayerNorm and two linear layers


_ORIGINAL_NAMES = InternVitNames(
    tower="vision_model",
    patches="embeddings.patch_embedding",
    class_vector="embeddings.class_embedding",
    positions="embeddings.position_embedding",
    blocks="encoder.layers",
    block=replace(TIMM_BLOCK, scales=("ls1", "ls2")),
    projector="mlp1",
    projector_layers=("0", "1", "3"),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class InternVitConfig:
    names: InternVitNames
    tower: TowerConfig
    blocks: int  # how many run
    shuffle: int
    position_side: int | None  # of the stored position table, if there is one
    pixel_scale: PixelScale = IMAGENET_SCALE
    final_norm: bool = False
    projector_activation: Activation = "gelu"

    @classmethod
    def read_original(cls, config: Config, default: TowerConfig) -> "InternVitConfig":
        """From a config.json with the keys of InternVL's own code."""
        vision = config.section("vision_config")
        config.expect(use_backbone_lora=0, use_llm_lora=0, ps_version="v2")
        stored = default.updated(vision)
        has_qk_norm = vision.get("qk_normalization", default.qk_norm_eps is not None)
        tower = replace(
            stored,
            tile_size=config.size("force_image_size", stored.tile_size),
            rms_norm=uses_rms_norm(vision, default),
            qkv_bias=vision.get("qkv_bias", default.qkv_bias),
            qk_norm_eps=stored.eps if has_qk_norm else None,
        )
        return cls(
            names=_ORIGINAL_NAMES,
            tower=tower,
            blocks=blocks_up_to(config, "select_layer", -1, tower),
            shuffle=read_shuffle(config, tower),
            position_side=stored.side,
        )


def uses_rms_norm(vision: Config, default: TowerConfig) -> bool:
    name = "rms_norm" if default.rms_norm else "layer_norm"
    return vision.choice("norm_type", name, {"layer_norm": False, "rms_norm": True})


def read_shuffle(config: Config, tower: TowerConfig) -> int:
    ratio = config.get("downsample_ratio", 0.5)
    if not 0 < ratio <= 1 or tower.side % round(1 / ratio):
        raise config.error("downsample_ratio", f"must divide {tower.side} patches into cells")
    return round(1 / ratio)


class InternVit:
    def __init__(self, weights: Weights, config: InternVitConfig, hidden: int) -> None:
        self._config = config
        tower = config.tower
        names = config.names
        vision = weights / names.tower
        self.patch_embedding = PatchEmbedding(
            vision / names.patches, tower, config.pixel_scale, bias=True
        )
        self._class = vision.load(names.class_vector, 1, 1, tower.width)
        self._positions = None
        if config.position_side is not None:
            table = vision.load(names.positions, 1, config.position_side**2 + 1, tower.width)
            self._positions = _resized_positions(table, config.position_side, tower.side)
        self._blocks = load_blocks(vision / names.blocks, tower, names.block, config.blocks)
        self._final_norm = None
        if config.final_norm:
            self._final_norm = LayerNorm(vision / "layernorm", tower.width, tower.eps)

        merged = tower.width * config.shuffle**2
        projector = weights / names.projector
        norm, *layers = names.projector_layers
        self._norm = LayerNorm(projector / norm, merged, _PROJECTOR_EPS)
        self._projector = Projector(
            projector, dict.fromkeys(layers, hidden), merged, config.projector_activation
        )

    def __call__(self, embedded: Tensor) -> Tensor:
        """From [tiles, patches, width] to [tiles * cells, hidden]."""
        x = with_class_position(self._class, embedded)
        x = self._blocks(x if self._positions is None else x + self._positions)[:, 1:]
        if self._final_norm:
            x = self._final_norm(x.flatten(0, 1))
        cells = merge_patches(x, self._config.tower.side, self._config.shuffle)
        return self._projector(self._norm(cells))


def _resized_positions(table: Tensor, stored_side: int, side: int) -> Tensor:
    """Interpolates the patches' part of [1, 1 + patches, width], for tiles of another size."""
    if side == stored_side:
        return table
    grid = table[:, 1:].float().unflatten(1, (stored_side, stored_side)).permute(0, 3, 1, 2)
    grid = functional.interpolate(grid, (side, side), mode="bicubic")  # [1, width, side, side]
    return torch.cat([table[:, :1], grid.flatten(2).transpose(1, 2).to(table.dtype)], dim=1)
