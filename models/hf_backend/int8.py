"""int8 for a model that transformers has built: its decoder's linear layers are replaced."""

from typing import Any

import torch
from torch import Tensor, nn

from foveate.models.errors import ModelError
from foveate.models.kernels.quantized import INT8, quantize
from foveate.models.kernels.reference import Kernels
from foveate.models.kernels.selection import current_device

_ROUTERS = ("gate", "router")  # rounding would change which experts run


class Int8Linear(nn.Module):
    def __init__(self, layer: nn.Linear, kernels: Kernels) -> None:
        super().__init__()
        self.out_features, self.in_features = layer.weight.shape
        weight = quantize(layer.weight.detach(), INT8, kernels.device)
        bias = None if layer.bias is None else layer.bias.detach()
        self._kernels = kernels
        self._matrix = kernels.pack(weight, bias)
        # Model code reads its dtype and device from `weight`.
        self.weight = torch.empty(0, dtype=kernels.dtype, device=kernels.device)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).to(self._kernels.dtype)
        with current_device(self._kernels.device):  # `generate` runs on a separate thread
            out = self._kernels.linear(rows, self._matrix)
        return out.view(*x.shape[:-1], self.out_features)


def decoder_layers(model: Any) -> list[str]:
    """The names of the layers to quantize. A head that shares the embeddings is left alone."""
    chosen = {*model.get_decoder().modules(), model.get_output_embeddings()}
    shared = {id(layer.weight) for layer in model.modules() if isinstance(layer, nn.Embedding)}
    return [
        name
        for name, layer in model.named_modules()
        if type(layer) is nn.Linear
        and layer in chosen
        and id(layer.weight) not in shared
        and name.rpartition(".")[2] not in _ROUTERS
    ]


def quantize_decoder(model: Any, kernels: Kernels) -> None:
    names = decoder_layers(model)
    if not names:
        raise ModelError(
            f"The decoder of {type(model).__name__} has no plain linear layers, which are what "
            "quantization='int8' replaces: leave it out."
        )
    for name in names:
        model.set_submodule(name, Int8Linear(model.get_submodule(name), kernels))
