"""An encoder item of transformers' tower: the processor's outputs for an image, as bytes.

The engine hashes, sends and uploads an item as one array, whatever tensors a model takes.
"""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def image_token_ids(config: Any) -> list[int]:
    """The tokens whose embeddings come from the tower. In Ovis, those around an image do too."""
    if config.model_type == "ovis2_5":
        return [config.image_token_id, config.image_start_token_id, config.image_end_token_id]
    return [config.image_token_id, *getattr(config, "visual_indicator_token_ids", ())]


def pack_inputs(inputs: Mapping[str, Any]) -> NDArray[np.uint8]:
    """Equal inputs give equal bytes."""
    buffer = io.BytesIO()
    torch.save({name: _compact(value) for name, value in sorted(inputs.items())}, buffer)
    return np.frombuffer(buffer.getbuffer(), np.uint8)


def unpack_inputs(item: Tensor) -> dict[str, Any]:
    return dict(torch.load(io.BytesIO(item.cpu().numpy().data), weights_only=True))


def on_device(
    inputs: Mapping[str, Any], device: torch.device, dtype: torch.dtype
) -> dict[str, Any]:
    """Moves a processor's outputs. Only floats take `dtype`."""

    def move(value: Any) -> Any:
        if isinstance(value, list):
            return [move(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        return value.to(device, dtype if value.is_floating_point() else None)

    return {name: move(value) for name, value in inputs.items()}


def _compact(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_compact(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return torch.tensor(value)
    if isinstance(value, Tensor):  # a view would be saved with all of its storage
        return value.clone(memory_format=torch.contiguous_format)
    return value
