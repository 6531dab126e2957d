"""RMSNorm and LayerNorm."""

from torch import Tensor

from foveate.models.loading.weights import Weights


class RmsNorm:
    def __init__(self, weights: Weights, width: int, eps: float) -> None:
        self._kernels = weights.kernels
        self._weight = weights.load("weight", width)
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
