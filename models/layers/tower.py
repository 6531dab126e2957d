"""The vision transformer blocks that the families share. They run on packed patches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from foveate.models.kernels.reference import Activation, Replayer
from foveate.models.layers.linear import Linear
from foveate.models.layers.mlp import ACTIVATIONS
from foveate.models.layers.norm import LayerNorm, RmsNorm
from foveate.models.loading.config import Config
from foveate.models.loading.weights import Weights

# The lengths of tiles, or a `reach` as in `Kernels.segment_attention` for items of any size.
Segments = Sequence[int] | Tensor


@dataclass(frozen=True, slots=True, kw_only=True)
class TowerConfig:
    width: int
    layers: int
    heads: int
    mlp_width: int
    tile_size: int  # for a tower that takes any size, the unit of `max_num_batched_tiles`
    patch_size: int
    activation: Activation
    eps: float
    rms_norm: bool = False  # or LayerNorm
    gated_mlp: bool = False
    rope: bool = False
    qkv_bias: bool = True
    qk_norm_eps: float | None = None  # if set, queries and keys have an RMSNorm across all heads

    def updated(self, config: Config) -> "TowerConfig":
        """This config, overridden by a `vision_config` with transformers' key names."""
        config.expect(num_channels=3)
        tower = replace(
            self,
            width=config.size("hidden_size", self.width),
            layers=config.size("num_hidden_layers", self.layers),
            heads=config.size("num_attention_heads", self.heads),
            mlp_width=config.size("intermediate_size", self.mlp_width),
            tile_size=config.size("image_size", self.tile_size),
            patch_size=config.size("patch_size", self.patch_size),
            activation=config.choice("hidden_act", self.activation, ACTIVATIONS),
            eps=config.get("layer_norm_eps", self.eps),
        )
        if tower.width % tower.heads:
            raise config.error("num_attention_heads", f"must divide the width, {tower.width}")
        return tower

    @property
    def side(self) -> int:
        """Patches along a tile's edge."""
        return self.tile_size // self.patch_size


@dataclass(frozen=True, slots=True)
class PixelScale:
    """A value v of 0 to 255 becomes (v / 255 - mean) / std, channel by channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def updated(self, config: Config) -> "PixelScale":
        """This scale, overridden by a preprocessor's config."""
        config.expect(do_rescale=True, rescale_factor=1 / 255)
        if not config.get("do_normalize", True):
            config.ignore("image_mean", "image_std")
            return PixelScale((0.0,) * 3, (1.0,) * 3)
        return PixelScale(
            _per_channel(config, "image_mean", self.mean),
            _per_channel(config, "image_std", self.std),
        )


def _per_channel(config: Config, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
    value = config.optional(key, object)
    if value is None:
        return default
    values: list[Any] = value if isinstance(value, list) else [value] * 3
    if len(values) != 3 or any(type(number) not in (int, float) for number in values):
        raise config.error(key, f"must be one number or three, not {value!r}")
    return tuple(values)


HALF_SCALE = PixelScale((0.5,) * 3, (0.5,) * 3)


@dataclass(frozen=True, slots=True, kw_only=True)
class BlockNames:
    """A checkpoint's tensor names within a block."""

    attention_norm: str
    attention: str
    out: str
    mlp_norm: str
    mlp: tuple[str, ...] = ("mlp.fc1", "mlp.fc2")  # a gated one has gate, up and down
    scales: tuple[str, str] | None = None  # LayerScale of the attention and MLP branches


TRANSFORMERS_BLOCK = BlockNames(
    attention_norm="layer_norm1", attention="self_attn", out="out_proj", mlp_norm="layer_norm2"
)
TIMM_BLOCK = BlockNames(attention_norm="norm1", attention="attn", out="proj", mlp_norm="norm2")


class PatchEmbedding:
    """The convolution over patches, as a matrix product. Pixels past the last patch are unused."""

    def __init__(
        self,
        weights: Weights,
        config: TowerConfig,
        scale: PixelScale,
        bias: bool,
        frames: int | None = None,
    ) -> None:
        """With `frames`, the convolution also runs over time, and an image is every frame.

        An item may then be a clip of that many frames, [frames, height, width, 3].
        """
        self._patch = config.patch_size
        self._dtype = weights.kernels.dtype
        time_axis = () if frames is None else (frames,)
        kernel = weights.stored("weight", config.width, 3, *time_axis, self._patch, self._patch)
        bias_vector = weights.stored("bias", config.width) if bias else None
        if frames is not None:
            over_time = kernel.permute(0, 2, 3, 4, 1).flatten(1)
            self._project_clip = Linear(weights, over_time, bias_vector)
            kernel = kernel.float().sum(2)
        self._project = Linear(weights, kernel.permute(0, 2, 3, 1).flatten(1), bias_vector)
        self._mean = torch.tensor(scale.mean * self._patch**2, device=weights.kernels.device)
        self._std = torch.tensor(scale.std * self._patch**2, device=weights.kernels.device)

    def __call__(self, items: Sequence[Tensor], cell: int = 1) -> Tensor:
        """From items of [height, width, 3] to packed [patches, width]. Normalises only uint8 items.

        An item's cells of cell x cell patches come row by row, and so do the patches of a cell.
        Neighbours of one type and shape share their launches.
        """
        parts = [
            (self._project_clip if is_clip else self._project)(self._patches(list(run), cell))
            for (is_clip, _), run in groupby(items, lambda item: (item.ndim == 4, item.dtype))
        ]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def of_tiles(self, tiles: Sequence[Tensor]) -> Tensor:
        """[tiles, patches, width], for items of one size."""
        return torch.unflatten(self(tiles), 0, (len(tiles), -1))

    def _patches(self, items: list[Tensor], cell: int) -> Tensor:
        runs = [self._split(list(run), cell) for _, run in groupby(items, lambda item: item.shape)]
        sizes = [run.numel() for run in runs]
        values = self._mean.new_empty(sum(sizes))
        for part, run in zip(values.split(sizes), runs, strict=True):
            part.view(run.shape).copy_(run)
        patches = values.view(-1, len(self._mean))
        if items[0].dtype == torch.uint8:
            patches.div_(255).sub_(self._mean).div_(self._std)
        return patches.view(-1, runs[0].shape[-3:].numel()).to(self._dtype)

    def _split(self, items: list[Tensor], cell: int) -> Tensor:
        """[items, rows, columns, cell, cell, frames, patch, patch * 3], for items of one shape."""
        patch = self._patch
        pixels = torch.stack(items) if len(items) > 1 else items[0]
        rows, columns = (side // (cell * patch) for side in pixels.shape[-3:-1])
        pixels = pixels[..., : rows * cell * patch, : columns * cell * patch, :]
        split = pixels.reshape(len(items), -1, rows, cell, patch, columns, cell, patch * 3)
        return split.permute(0, 2, 5, 3, 6, 1, 4, 7)


class TowerBlock:
    def __init__(self, weights: Weights, config: TowerConfig, names: BlockNames) -> None:
        width = config.width
        self._kernels = weights.kernels
        self._config = config
        norm = RmsNorm if config.rms_norm else LayerNorm
        self._attention_norm = norm(weights / names.attention_norm, width, config.eps)
        attention = weights / names.attention
        qkv = dict.fromkeys(("q_proj", "k_proj", "v_proj"), width)
        self._qkv = Linear.load(attention, qkv, width, config.qkv_bias, fused="qkv")
        self._qk_norms = None
        if (eps := config.qk_norm_eps) is not None:
            self._qk_norms = [RmsNorm(attention / f"{name}_norm", width, eps) for name in "qk"]
        self._out = Linear.load(attention, {names.out: width}, width, bias=True)
        self._mlp_norm = norm(weights / names.mlp_norm, width, config.eps)
        *up, down = names.mlp
        self._up = Linear.load(
            weights, dict.fromkeys(up, config.mlp_width), width, bias=True, gated=config.gated_mlp
        )
        self._down = Linear.load(weights, {down: width}, config.mlp_width, bias=True)
        self._scales = [weights.load(name, width) for name in names.scales or ()]

    def __call__(
        self, x: Tensor, segments: Segments, rope: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """Patches attend within their segment. `rope` is their cosines and sines."""
        x = self._add(x, self._out, self._attend(x, segments, rope), 0)
        return self._add(x, self._down, self._up(self._mlp_norm(x), self._config.activation), 1)

    def _attend(self, x: Tensor, segments: Segments, rope: tuple[Tensor, Tensor] | None) -> Tensor:
        qkv = self._qkv(self._attention_norm(x))
        if self._qk_norms:
            for norm, part in zip(self._qk_norms, qkv.chunk(3, dim=1), strict=False):
                part.copy_(norm(part.contiguous()))
        if rope is not None:
            qkv = self._kernels.rotate_packed(qkv, *rope)
        if isinstance(segments, Tensor):
            return self._kernels.segment_attention(qkv, segments, self._config.heads)
        return self._kernels.packed_attention(qkv, segments, self._config.heads)

    def _add(self, x: Tensor, layer: Linear, branch: Tensor, number: int) -> Tensor:
        if self._scales:
            return torch.addcmul(x, layer(branch), self._scales[number])
        return layer(branch, residual=x)


def load_blocks(weights: Weights, config: TowerConfig, names: BlockNames, count: int) -> Replayer:
    """The tower's first `count` blocks, as a function. Later blocks are never loaded or run."""
    blocks = [TowerBlock(weights / i, config, names) for i in range(count)]
    weights.skip(*map(str, range(count, config.layers)))
    return weights.kernels.replayer(partial(_run_blocks, blocks))


def _run_blocks(blocks: list[TowerBlock], embedded: Tensor) -> Tensor:
    """[tiles, positions, width], in and out."""
    tiles, positions, _ = embedded.shape
    x = embedded.flatten(0, 1)
    for block in blocks:
        x = block(x, [positions] * tiles)
    return x.view(embedded.shape)


def merge_patches(features: Tensor, side: int, factor: int) -> Tensor:
    """Pixel shuffle: concatenates the channels of each factor x factor cell, row by row.

    From tiles of side x side patches, [..., width], to [tiles * cells, factor * factor * width].
    """
    width = features.shape[-1]
    cells = features.reshape(-1, factor, side // factor, factor * width)
    return cells.transpose(1, 2).reshape(-1, factor * factor * width)


def with_class_position(class_vector: Tensor, patches: Tensor) -> Tensor:
    return torch.cat([class_vector.expand(len(patches), 1, -1), patches], dim=1)


def blocks_up_to(config: Config, key: str, default: int, tower: TowerConfig) -> int:
    """Blocks to run for a hidden state's index: 0 is the embeddings, -1 the last block's output."""
    layer = config.get(key, default)
    if not -tower.layers - 1 <= layer <= tower.layers:
        raise config.error(key, f"is {layer}, but the tower has {tower.layers} layers")
    return layer % (tower.layers + 1)
