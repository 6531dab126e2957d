"""RMSNorm and LayerNorm."""

import torch
from torch import Tensor

from foveate.models.loading.weights import Weights


def load_scale(weights: Weights, width: int, offset: float = 0.0) -> Tensor:
    """A norm's weight plus `offset`. That sum is float32, since 16 bits would round it."""
    if not offset:
        return weights.load("weight", width)
    stored = weights.stored("weight", width)
    return stored.to(weights.kernels.device, torch.float32, copy=True).add_(offset)


class RmsNorm:
    def __init__(self, weights: Weights, width: int, eps: float, offset: float = 0.0) -> None:
        self._kernels = weights.kernels
        self._weight = load_scale(weights, width, offset)
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._eps)


class LayerNorm:
    def __init__(self, weights: Weights, width: int, eps: float) -> None:
        self._kernels = weights.kernels
        self._weight = weights.load("weight", width)
        self._bias = weights.load("bias", width)
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.layer_norm(x, self._weight, self._bias, self._eps)
