"""The small blocks that towers, projectors and decoders share. Building one loads its weights."""

from collections.abc import Mapping

import torch
from torch import Tensor

from foveate.models.kernels.twins import Activation
from foveate.models.weights import Weights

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
        self, weights: Weights, weight: Tensor, bias: Tensor | None = None, gated: bool = False
    ) -> None:
        self._kernels = weights.kernels
        self._matrix = weights.kernels.pack(weight, bias, gated)

    @classmethod
    def load(
        cls,
        weights: Weights,
        outputs: Mapping[str, int],
        inputs: int,
        bias: bool = False,
        gated: bool = False,
    ) -> "Linear":
        """Joins the named layers, each with its number of outputs, into one product."""
        rows = [weights.stored(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [weights.stored(f"{name}.bias", size) for name, size in outputs.items() if bias]
        weight = torch.cat(rows) if len(rows) > 1 else rows[0]
        return cls(weights, weight, torch.cat(biases) if bias else None, gated)

    def __call__(
        self,
        x: Tensor,
        activation: Activation | None = None,
        residual: Tensor | None = None,
        group_ends: Tensor | None = None,
    ) -> Tensor:
        return self._kernels.linear(x, self._matrix, activation, residual, group_ends)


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
    """residual + down(activation(gate(x)) * up(x))"""

    def __init__(
        self, weights: Weights, hidden: int, width: int, activation: Activation, bias: bool = False
    ) -> None:
        fused = weights.has("gate_up_proj.weight")
        names = {"gate_up_proj": 2 * width} if fused else {"gate_proj": width, "up_proj": width}
        self._gate_up = Linear.load(weights, names, hidden, bias, gated=True)
        self._down = Linear.load(weights, {"down_proj": hidden}, width, bias)
        self._activation = activation

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._down(self._gate_up(x, self._activation), residual=residual)


def merge_patches(grid: Tensor, factor: int) -> Tensor:
    """Joins the channels of each factor x factor cell, row by row.

    [tiles, side, side, width] becomes [tiles * cells, factor * factor * width].
    """
    tiles, side, _, width = grid.shape
    cells = grid.reshape(tiles, side // factor, factor, side // factor, factor * width)
    return cells.transpose(2, 3).reshape(-1, factor * factor * width)
