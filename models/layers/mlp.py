"""The decoder's gated MLP, and the projector from a tower to the decoder."""

from torch import Tensor

from foveate.models.kernels.reference import Activation
from foveate.models.layers.linear import Linear
from foveate.models.loading.matrices import shard_inputs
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


class GatedMlp:
    """This rank's partial sum of residual + down(activation(gate(x)) * up(x))."""

    def __init__(
        self, weights: Weights, hidden: int, width: int, activation: Activation, bias: bool = False
    ) -> None:
        shard = shard_inputs(weights, "down_proj", width)
        names = {"gate_proj": width, "up_proj": width}
        self._gate_up = Linear.load(
            weights, names, hidden, bias, fused="gate_up_proj", rows=(shard, shard), gated=True
        )
        self._down = Linear.load_columns(weights / "down_proj", hidden, width, shard, bias)
        self._activation = activation

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self._down(self._gate_up(x, self._activation), residual=residual)


class Projector:
    """Two layers, from a tower's features to the decoder's width."""

    def __init__(
        self,
        weights: Weights,
        layers: dict[str, int],
        inputs: int,
        activation: Activation = "gelu",
        bias: bool = True,
    ) -> None:
        """`layers` maps each layer's name to its number of outputs, in order."""
        (first, middle), (second, outputs) = layers.items()
        self._first = Linear.load(weights, {first: middle}, inputs, bias)
        self._second = Linear.load(weights, {second: outputs}, middle, bias)
        self._activation = activation

    def __call__(self, x: Tensor) -> Tensor:
        return self._second(self._first(x, self._activation))
