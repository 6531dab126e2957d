"""The small blocks that towers, projectors and decoders share. Building one loads its weights."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from foveate.models.kernels.int8 import Int8Weight, quantize
from foveate.models.kernels.reference import Activation
from foveate.models.loading.weights import Weights

# By their names in config files.
ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
}


class Linear:
    def __init__(
        self,
        weights: Weights,
        weight: Tensor | Int8Weight,
        bias: Tensor | None = None,
        gated: bool = False,
    ) -> None:
        self._kernels = kernels = weights.kernels
        if isinstance(weight, Tensor) and weights.int8:
            weight = quantize(weight, kernels.device)
        if isinstance(weight, Int8Weight):
            self.matrix = kernels.pack(weight.values, bias, gated, weight.scales)
        else:
            self.matrix = kernels.pack(weight, bias, gated)

    @classmethod
    def load(
        cls,
        weights: Weights,
        outputs: Mapping[str, int],
        inputs: int,
        bias: bool = False,
        *,
        fused: str | None = None,
        rows: Sequence[slice] | None = None,
        gated: bool = False,
    ) -> "Linear":
        """Joins the named layers, each with its number of outputs, into one product.

        A checkpoint may store them already joined, as `fused`. `rows` is a rank's part of each.
        """

        def read(kind: str, *rest: int) -> Tensor:
            parts: Sequence[Tensor]
            if fused is not None and weights.has(f"{fused}.weight"):
                sizes = list(outputs.values())
                parts = weights.stored(f"{fused}.{kind}", sum(sizes), *rest).split(sizes)
            else:
                parts = [weights.stored(f"{name}.{kind}", n, *rest) for name, n in outputs.items()]
            if rows is not None:
                parts = [part[own] for part, own in zip(parts, rows, strict=True)]
            return torch.cat(list(parts)) if len(parts) > 1 else parts[0]

        return cls(weights, read("weight", inputs), read("bias") if bias else None, gated)

    @classmethod
    def load_columns(
        cls, weights: Weights, outputs: int, inputs: int, columns: slice, bias: bool = False
    ) -> "Linear":
        """A rank's part of the inputs. The ranks' results add up, so only one has the bias."""
        offsets = weights.stored("bias", outputs) if bias else None
        whole, device = weights.stored("weight", outputs, inputs), weights.kernels.device
        weight = quantize(whole, device, columns) if weights.int8 else whole[:, columns]
        return cls(weights, weight, offsets if weights.tp_group.rank == 0 else None)

    @classmethod
    def stack_columns(
        cls, weights: Weights, matrices: Sequence[Tensor], columns: slice
    ) -> "Linear":
        """A rank's part of the inputs of each matrix, as one stack."""
        if not weights.int8:
            return cls(weights, torch.stack([matrix[:, columns] for matrix in matrices]))
        parts = [quantize(matrix, weights.kernels.device, columns) for matrix in matrices]
        return cls(weights, Int8Weight(*map(torch.stack, zip(*parts, strict=True))))

    def __call__(
        self,
        x: Tensor,
        activation: Activation | None = None,
        residual: Tensor | None = None,
        group_ends: Tensor | None = None,
    ) -> Tensor:
        return self._kernels.linear(x, self.matrix, activation, residual, group_ends)


class RmsNorm:
    def __init__(self, weights: Weights, width: int, eps: float) -> None:
        self._kernels, self._eps = weights.kernels, eps
        self._weight = weights.load("weight", width)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._eps)


class LayerNorm:
    def __init__(self, weights: Weights, width: int, eps: float) -> None:
        self._kernels, self._eps = weights.kernels, eps
        self._weight, self._bias = weights.load("weight", width), weights.load("bias", width)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.layer_norm(x, self._weight, self._bias, self._eps)


class GatedMlp:
    """This rank's part of residual + down(activation(gate(x)) * up(x))."""

    def __init__(
        self, weights: Weights, hidden: int, width: int, activation: Activation, bias: bool = False
    ) -> None:
        own, names = weights.tp_group.share(width), {"gate_proj": width, "up_proj": width}
        self._gate_up = Linear.load(
            weights, names, hidden, bias, fused="gate_up_proj", rows=(own, own), gated=True
        )
        self._down = Linear.load_columns(weights / "down_proj", hidden, width, own, bias)
        self._activation = activation

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self._down(self._gate_up(x, self._activation), residual=residual)


class Projector:
    """Two layers, from a tower's features to the decoder's width."""

    def __init__(
        self,
        weights: Weights,
        names: tuple[str, str],
        sizes: tuple[int, int, int],
        activation: Activation = "gelu",
        bias: bool = True,
    ) -> None:
        inputs, middle, outputs = sizes
        self._first = Linear.load(weights, {names[0]: middle}, inputs, bias)
        self._second = Linear.load(weights, {names[1]: outputs}, middle, bias)
        self._activation = activation

    def __call__(self, x: Tensor) -> Tensor:
        return self._second(self._first(x, self._activation))


def merge_patches(grid: Tensor, factor: int) -> Tensor:
    """Joins the channels of each factor x factor cell, row by row.

    [tiles, side, side, width] becomes [tiles * cells, factor * factor * width].
    """
    tiles, side, _, width = grid.shape
    cells = grid.reshape(tiles, side // factor, factor, side // factor, factor * width)
    return cells.transpose(2, 3).reshape(-1, factor * factor * width)
