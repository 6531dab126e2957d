"""Estimates the memory of a model's weights, by building the model on the meta device."""

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from foveate.models.errors import ModelError
from foveate.models.families.base import ModelConfig
from foveate.models.kernels.quantized import QuantizedWeight, Scheme
from foveate.models.kernels.reference import Kernels, PackedMatrix
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.lora_slots import LoraSlots
from foveate.models.loading.quantization.registry import DECODER_SECTIONS
from foveate.models.loading.weights import SafetensorsFiles, Weights
from foveate.models.lora import LoraConfig
from foveate.models.parallel import TPGroup

_META = torch.device("meta")


class Footprint(NamedTuple):
    weights: int
    loading: int  # extra bytes while the largest matrix is read and packed
    schemes: frozenset[Scheme] = frozenset()  # of the quantized matrices


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """From the safetensors headers, or else the config. Nearly every model is stored in 16 bits."""
    try:
        files = SafetensorsFiles(checkpoint.weight_paths())
        return torch.float32 if files.is_mostly_float32 else torch.bfloat16
    except ModelError:  # the weights are not downloaded yet, or loading will report the error
        values = checkpoint.config.values
    sections = (values, *(values.get(name) or {} for name in DECODER_SECTIONS))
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
    lora: LoraConfig | None = None,
) -> Footprint:
    """For one rank. `kept` is the dtype in which its kernels hold a float matrix."""
    kernels = _MetaKernels(arithmetic, kept)
    source = SafetensorsFiles([])
    if config.quant_format is not None:
        source.shapes = dict.fromkeys(config.quant_format.tensor_names, ())
    slots = LoraSlots(lora, _META) if lora else None
    weights = _MetaWeights(
        source, kernels, tp_group, quantization=quantization, lora=slots, dtype=stored
    )
    with _MetaConcatenation():
        model = config.build(weights)
    loading = 2 * kernels.largest * stored.itemsize
    return Footprint(bytes_held(model), loading, frozenset(kernels.schemes))


def model_schemes(
    config: ModelConfig, tp_group: TPGroup, quantization: str | None
) -> frozenset[Scheme]:
    """The schemes of one rank's quantized matrices, found without reading a weight."""
    dtype = torch.bfloat16
    return estimate_footprint(
        config, tp_group, stored=dtype, arithmetic=dtype, kept=dtype, quantization=quantization
    ).schemes


def bytes_held(root: object) -> int:
    """Bytes of all tensors that `root` keeps alive. A view counts as its whole storage."""
    pending = [root]
    seen = set()
    storages = set()
    while pending:
        item = pending.pop()
        if isinstance(item, Tensor):
            storages.add(item.untyped_storage())
        elif id(item) not in seen and not isinstance(item, type) and not hasattr(item, "__code__"):
            seen.add(id(item))
            pending += gc.get_referents(item)
    return sum(storage.nbytes() for storage in storages)


def _meta_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device=_META)


@dataclass(frozen=True, slots=True)
class _MetaWeights(Weights):
    """Returns a meta tensor for any name and shape."""

    dtype: torch.dtype = torch.bfloat16
    is_meta: ClassVar[bool] = True

    def stored(self, name: str, *shape: int) -> Tensor:
        return _meta_tensor(shape, self.dtype)


class _MetaKernels(Kernels):
    def __init__(self, arithmetic: torch.dtype, kept: torch.dtype) -> None:
        super().__init__(_META, arithmetic)
        self._packer = Kernels(_META, kept)
        self.largest = 0
        self.schemes: set[Scheme] = set()

    def pack(self, weight: Tensor | QuantizedWeight, *args: Any, **kwargs: Any) -> PackedMatrix:
        self.largest = max(self.largest, math.prod(weight.shape))
        if isinstance(weight, QuantizedWeight):
            self.schemes.add(weight.scheme)
        return self._packer.pack(weight, *args, **kwargs)

    def linear(self, x: Tensor, matrix: PackedMatrix, *args: Any, **kwargs: Any) -> Tensor:
        return _meta_tensor((len(x), matrix.outputs), x.dtype)


class _MetaConcatenation(TorchFunctionMode):
    """The meta `cat` and `stack` import torch's compiler, which adds a second to startup."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.cat, torch.stack) and args[0][0].is_meta:
            dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            parts = [part if func is torch.cat else part.unsqueeze(dim) for part in args[0]]
            shape = list(parts[0].shape)
            shape[dim] = sum(part.shape[dim] for part in parts)
            return _meta_tensor(shape, parts[0].dtype)
        return func(*args, **kwargs)
