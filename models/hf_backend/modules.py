"""The modules that replace parts of transformers' model."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from foveate.models.kernels.reference import Kernels


class ReachedTextModel(BaseException):
    """Unwinds the forward pass. Not an Exception, which the model's code might catch."""

    def __init__(self, embeddings: Tensor, deepstack: Sequence[Tensor]) -> None:
        self.embeddings = embeddings  # [1, tokens, hidden]
        self.deepstack = deepstack  # [image tokens, hidden] for each of the first layers


def stop_at_text_model(*args: Any, inputs_embeds: Tensor, **kwargs: Any) -> NoReturn:
    raise ReachedTextModel(inputs_embeds, kwargs.get("deepstack_visual_embeds") or ())


def _placeholder(kernels: Kernels) -> Tensor:
    """Model code reads a layer's dtype and device from its `weight`."""
    tensor = torch.empty(0, dtype=kernels.dtype, device=kernels.device)
    vars(tensor)["_is_hf_initialized"] = True
    return tensor


class NoEmbeddings(nn.Module):
    """Our decoder embeds the text tokens."""

    def __init__(self, hidden: int, kernels: Kernels) -> None:
        super().__init__()
        self.embedding_dim = hidden
        self.weight = _placeholder(kernels)

    def forward(self, token_ids: Tensor) -> Tensor:
        return self.weight.new_zeros(*token_ids.shape, self.embedding_dim)


class KernelLinear(nn.Module):
    """Replaces an `nn.Linear`. `product` maps rows to their outputs, with our kernels."""

    def __init__(
        self, layer: nn.Linear, kernels: Kernels, product: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = layer.weight.shape
        self.weight = _placeholder(kernels)
        self.bias = None if layer.bias is None else self.weight
        self._product = product

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).to(self.weight.dtype).contiguous()
        return self._product(rows).view(*x.shape[:-1], self.out_features).to(x.dtype)
