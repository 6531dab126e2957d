"""Qwen2-VL and Qwen2.5-VL: a tower over whole images, a patch merger, and Qwen2 with M-RoPE.

Qwen2.5-VL's tower has RMSNorm and gated MLPs, and most of its blocks attend within windows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from foveate.models.families.base import CELLS_PER_TILE_SIDE, CapturableModel, ModelConfig
from foveate.models.layers.clip import CLIP_SCALE
from foveate.models.layers.decoder import Decoder
from foveate.models.layers.decoder_config import QWEN2, DecoderConfig, DecoderType
from foveate.models.layers.mlp import ACTIVATIONS
from foveate.models.layers.packed_tower import AxialRope, PatchMerger, Places
from foveate.models.layers.rope import MRope, rope_parameters
from foveate.models.layers.tower import TIMM_BLOCK, PatchEmbedding, TowerBlock, TowerConfig
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.config import Config
from foveate.models.loading.weights import Weights

QWEN2_VL = replace(QWEN2, mrope=MRope((16, 24, 24))).with_defaults(
    vocab_size=152064,
    hidden_size=8192,
    intermediate_size=29568,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    rms_norm_eps=1e-5,
    max_window_layers=80,
    rope_theta=1e6,
)
_GATED_BLOCK = replace(TIMM_BLOCK, mlp=("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"))
_MAX_IMAGE_TOKENS = 16384  # as published. A request may raise a lower limit to this.
_DEFAULT_PIXELS = {"min_pixels": 56 * 56, "max_pixels": 28 * 28 * 1280}


@dataclass(frozen=True, slots=True, kw_only=True)
class QwenVlConfig(ModelConfig):
    """What all Qwen-VL generations share."""

    frames: int  # of a video, in one patch
    tower_theta: float
    min_pixels: int
    max_pixels: int

    @property
    def cell_size(self) -> int:
        """The side of an image token, in pixels."""
        return self.tower.patch_size * self.shuffle

    @property
    def max_item_rows(self) -> int:
        return max(_MAX_IMAGE_TOKENS, self.max_pixels // self.cell_size**2)


def read_decoder(config: Config, kind: DecoderType) -> DecoderConfig:
    """The text model's keys are in `text_config`, or in older checkpoints at the top level."""
    text = config.section("text_config")
    # hf_overrides may have put a few keys in the `text_config` of a flat config.
    if text.values and ("hidden_size" in text.values or "hidden_size" not in config.values):
        config.assume(**text.values)  # transformers 4.53 to 4.57 saved them in both places
        config.ignore("sliding_window")
    else:
        text = config
    for section in (config, text):
        section.ignore("image_token_id", "video_token_id", "vision_*token_id")  # the tokenizer's
    decoder = DecoderConfig.read(text, kind)
    tied = decoder.tied_head or config.get("tie_word_embeddings", False)
    return replace(decoder, tied_head=tied)


def read_vision(
    checkpoint: Checkpoint,
    *,
    width: int,
    depth: int,
    patch_size: int,
    activation: str,
    **tower: Any,
) -> dict[str, Any]:
    """The fields of a `QwenVlConfig` about images. `depth` to `activation` are defaults."""
    vision = checkpoint.config.section("vision_config")
    vision.expect(in_channels=3, in_chans=3)
    patch_size = vision.size("patch_size", patch_size)
    vision.ignore("spatial_patch_size", "tokens_per_second")  # a copy, and a setting for video
    merge = vision.size("spatial_merge_size", 2)
    heads = vision.size("num_heads", 16)
    if width % (4 * heads):
        raise vision.error("num_heads", f"must divide the width, {width}, into multiples of 4")
    rope = rope_parameters(vision)
    rope.expect_any("rope_type", "axial", "default")
    images = checkpoint.image_processor_config()
    config = TowerConfig(
        width=width,
        layers=vision.size("depth", depth),
        heads=heads,
        tile_size=patch_size * merge * CELLS_PER_TILE_SIDE,
        patch_size=patch_size,
        activation=vision.choice("hidden_act", activation, ACTIVATIONS),
        eps=1e-6,
        rope=True,
        **tower,
    )
    return {
        "tower": config,
        "tower_blocks": config.layers,
        "pixel_scale": CLIP_SCALE.updated(images),
        "shuffle": merge,
        "frames": vision.size("temporal_patch_size", 2),
        "tower_theta": rope.get("rope_theta", 10000.0),
        "min_pixels": _pixel_limit(images, "min_pixels", "shortest_edge"),
        "max_pixels": _pixel_limit(images, "max_pixels", "longest_edge"),
    }


def _pixel_limit(images: Config, name: str, edge: str) -> int:
    """`size` holds areas, under the names of edges. The older key beside it wins."""
    size = images.section("size")
    return images.size(name, size.size(edge, size.size(name, _DEFAULT_PIXELS[name])))


@dataclass(frozen=True, slots=True, kw_only=True)
class Qwen2VlConfig(QwenVlConfig):
    window_cells: int | None = None  # along a window's edge
    full_blocks: tuple[int, ...] = ()  # those that attend beyond the windows

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        vision = checkpoint.config.section("vision_config")
        width = vision.size("embed_dim", 1280)
        vision.ignore("hidden_size")  # the decoder's
        return cls(
            model_class=Qwen2Vl,
            decoder=read_decoder(checkpoint.config, QWEN2_VL),
            **read_vision(
                checkpoint,
                width=width,
                depth=32,
                patch_size=14,
                activation="quick_gelu",
                mlp_width=int(width * vision.get("mlp_ratio", 4.0)),
            ),
        )


class Qwen25VlConfig(Qwen2VlConfig):
    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        vision = checkpoint.config.section("vision_config")
        vision.ignore("out_hidden_size")  # the decoder's
        config = cls(
            model_class=Qwen2Vl,
            decoder=read_decoder(checkpoint.config, QWEN2_VL),
            full_blocks=tuple(vision.get("fullatt_block_indexes", [7, 15, 23, 31])),
            **read_vision(
                checkpoint,
                width=vision.size("hidden_size", 3584),
                depth=32,
                patch_size=14,
                activation="silu",
                mlp_width=vision.size("intermediate_size", 3420),
                rms_norm=True,
                gated_mlp=True,
            ),
        )
        window_cells = vision.size("window_size", 112) // config.cell_size
        if not window_cells:
            raise vision.error("window_size", f"must be at least {config.cell_size} pixels")
        return replace(config, window_cells=window_cells)


class Qwen2Vl(CapturableModel):
    config: Qwen2VlConfig

    def __init__(self, weights: Weights, config: Qwen2VlConfig) -> None:
        self.config = config
        tower = config.tower
        # The published names come first. transformers 4.52 moved both parts under `model`.
        vision = weights.find_prefix("patch_embed.proj.weight", "visual", "model.visual")
        self._patches = PatchEmbedding(
            vision / "patch_embed.proj", tower, config.pixel_scale, False, config.frames
        )
        self._rope = AxialRope(tower, config.tower_theta, weights.kernels.device)
        names = _GATED_BLOCK if tower.gated_mlp else TIMM_BLOCK
        self._blocks = [
            TowerBlock(vision / "blocks" / i, tower, names) for i in range(tower.layers)
        ]
        self._merger = PatchMerger(
            vision / "merger",
            ("ln_q", "mlp.0", "mlp.2"),
            tower,
            config.shuffle,
            config.decoder.hidden,
        )
        body = weights.find_prefix("norm.weight", "model", "model.language_model")
        self.decoder = Decoder(body, weights / "lm_head", config.decoder)

    def tower_inputs(self, items: Sequence[Tensor]) -> dict[str, Tensor]:
        config = self.config
        return {
            "embedded": self._patches(items, config.shuffle),
            "places": Places.table(
                items, config.tower.patch_size, config.shuffle, config.window_cells
            ),
        }

    def run_tower(self, inputs: Mapping[str, Tensor]) -> Tensor:
        has_windows = self.config.window_cells is not None
        places = Places.of(inputs["places"])
        x = places.gather(inputs["embedded"]) if has_windows else inputs["embedded"]
        rope = self._rope(places)
        for index, block in enumerate(self._blocks):
            is_full = index in self.config.full_blocks or not has_windows
            x = block(x, places.image_reach if is_full else places.window_reach, rope)
        rows = self._merger(x)
        return places.scatter(rows) if has_windows else rows
