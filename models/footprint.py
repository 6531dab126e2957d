"""The memory that a model's weights take, found by building the model without any."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from foveate.models.errors import ModelError
from foveate.models.families.base import ModelConfig
from foveate.models.kernels.reference import Kernels, PackedMatrix
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.weights import SafetensorsFiles, Weights
from foveate.models.parallel import TPGroup

_META = torch.device("meta")
_DECODER_SECTIONS = ("text_config", "llm_config", "language_config")


class Footprint(NamedTuple):
    weights: int
    loading: int  # more, for a moment, while the largest matrix is read and rearranged


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """As the weights' headers say, or else the config. Nearly every model comes in 16 bits."""
    try:
        return torch.float32 if SafetensorsFiles(checkpoint).is_mostly_wide else torch.bfloat16
    except ModelError:  # they are not here yet, or loading will say what is wrong
        values = checkpoint.config.values
    sections = (values, *(values.get(name) or {} for name in _DECODER_SECTIONS))
    stated = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
    return torch.float32 if next(filter(None, stated), None) == "float32" else torch.bfloat16


def estimate_footprint(
    config: ModelConfig,
    tp_group: TPGroup,
    *,
    stored: torch.dtype,
    arithmetic: torch.dtype,
    kept: torch.dtype,
    quantization: str | None,
) -> Footprint:
    """One rank's part. `kept` is the type in which its kernels hold a matrix that is not int8."""
    kernels = _ShapeKernels(arithmetic, kept)
    weights = _AnyWeights(_NoTensors(), kernels, tp_group, quantization=quantization, dtype=stored)
    with _ShapesOnly():
        model = config.build(weights)
    return Footprint(bytes_held(model), 2 * kernels.largest * stored.itemsize)


def bytes_held(root: object) -> int:
    """Of all tensors that `root` keeps alive. A view counts as the whole of its storage."""
    storages = {tensor.untyped_storage() for tensor in _tensors(root)}
    return sum(storage.nbytes() for storage in storages)


def _tensors(root: object) -> Iterator[Tensor]:
    pending, seen = [root], set()
    while pending:
        item = pending.pop()
        if isinstance(item, Tensor):
            yield item
        elif id(item) not in seen and not isinstance(item, type) and not hasattr(item, "__code__"):
            seen.add(id(item))
            pending += gc.get_referents(item)


def _blank(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device=_META)


@dataclass(frozen=True, slots=True)
class _NoTensors:
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    def read(self, name: str) -> Tensor:
        raise KeyError(name)


@dataclass(frozen=True, slots=True)
class _AnyWeights(Weights):
    """Has whichever tensor is asked for, in the shape that is asked for."""

    dtype: torch.dtype = torch.bfloat16

    def stored(self, name: str, *shape: int) -> Tensor:
        return _blank(shape, self.dtype)


class _ShapeKernels(Kernels):
    def __init__(self, arithmetic: torch.dtype, kept: torch.dtype) -> None:
        super().__init__(_META, arithmetic)
        self._packer = Kernels(_META, kept)
        self.largest = 0

    def pack(self, weight: Tensor, *args: Any, **kwargs: Any) -> PackedMatrix:
        self.largest = max(self.largest, weight.numel())
        return self._packer.pack(weight, *args, **kwargs)

    def linear(self, x: Tensor, matrix: PackedMatrix, *args: Any, **kwargs: Any) -> Tensor:
        return _blank((len(x), matrix.outputs), x.dtype)


class _ShapesOnly(TorchFunctionMode):
    """torch's own meta versions of these import its compiler, which adds a second to a start."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.cat, torch.stack) and args[0][0].is_meta:
            dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            parts = [part if func is torch.cat else part.unsqueeze(dim) for part in args[0]]
            shape = list(parts[0].shape)
            shape[dim] = sum(part.shape[dim] for part in parts)
            return _blank(shape, parts[0].dtype)
        if func is torch.arange and kwargs.get("device") == _META:
            return func(*args, **(kwargs | {"device": "cpu"})).to(_META)
        if func is Tensor.__getitem__ and _takes_rows(*args):
            return _blank((*args[1].shape, *args[0].shape[1:]), args[0].dtype)
        return func(*args, **kwargs)


def _takes_rows(table: Tensor, index: object) -> bool:
    return table.is_meta and isinstance(index, Tensor) and index.dtype == torch.int64
