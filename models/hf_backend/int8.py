"""int8 for a model that transformers has built: its decoder's linear layers are replaced."""

from typing import Any

from torch import Tensor, nn

from foveate.models.errors import ModelError
from foveate.models.hf_backend.modules import KernelLinear
from foveate.models.kernels.quantized import INT8, quantize
from foveate.models.kernels.reference import Kernels
from foveate.models.kernels.selection import current_device

_ROUTERS = ("gate", "router")  # rounding would change which experts run


def _int8_linear(layer: nn.Linear, kernels: Kernels) -> KernelLinear:
    weight = quantize(layer.weight.detach(), INT8, kernels.device)
    matrix = kernels.pack(weight, None if layer.bias is None else layer.bias.detach())

    def product(rows: Tensor) -> Tensor:
        with current_device(kernels.device):  # `generate` runs on a separate thread
            return kernels.linear(rows, matrix)

    return KernelLinear(layer, kernels, product)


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
        model.set_submodule(name, _int8_linear(model.get_submodule(name), kernels))
