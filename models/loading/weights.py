"""Reads a checkpoint's tensors one at a time, and checks their shapes and that all are used."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, cast

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from foveate.models.errors import ModelError
from foveate.models.kernels.quantized import Scheme
from foveate.models.kernels.reference import Kernels
from foveate.models.loading.lora_slots import LoraSlots
from foveate.models.loading.quantization.base import UNUSED_TENSORS, QuantFormat
from foveate.models.loading.quantization.modes import WEIGHT_ONLY, Role, scheme_for
from foveate.models.parallel import TPGroup

_BYTES_PER_MAP = 2**24


def missing_tensor(name: str) -> ModelError:
    return ModelError(
        f"The checkpoint lacks the tensor {name}. Check that config.json and any hf_overrides "
        "belong to these weights."
    )


class SafetensorsFiles:
    def __init__(self, paths: Iterable[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        self._elements: Counter[str] = Counter()  # by dtype
        self._open: dict[Path, safe_open] = {}
        self._bytes_read = 0  # from the open files
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        header = file.get_slice(name)
                        self.shapes[name] = tuple(header.get_shape())
                        self._elements[header.get_dtype()] += math.prod(self.shapes[name])
                        self._files[name] = path
            except (SafetensorError, OSError) as error:
                raise ModelError(
                    f"Cannot read {path} ({error}). It may be cut short, or a Git LFS pointer: "
                    "delete it and download it again."
                ) from None

    @property
    def is_mostly_float32(self) -> bool:
        """Whether most elements that are not quantized are stored in more than 16 bits."""
        elements = self._elements
        return elements["F32"] + elements["F64"] > elements["F16"] + elements["BF16"]

    def read(self, name: str) -> Tensor:
        path = self._files[name]
        if path not in self._open:
            self._open[path] = safe_open(path, "pt")
        tensor = cast(Tensor, self._open[path].get_tensor(name))
        self._bytes_read += tensor.nbytes
        if self._bytes_read > _BYTES_PER_MAP:
            self.close()
        return tensor

    def close(self) -> None:
        """Frees the mapped pages. Not done for each tensor, since opening parses the header."""
        self._open.clear()
        self._bytes_read = 0


@dataclass(frozen=True, slots=True)
class Weights:
    """The tensors under one name prefix, and the kernels and rank that will use them."""

    source: SafetensorsFiles
    kernels: Kernels
    tp_group: TPGroup
    prefix: str = ""
    quantization: str | None = None  # as the user asked for it
    quant_format: QuantFormat | None = None  # of a quantized checkpoint
    role: Role = "tower"  # of the matrices under this prefix
    lora: LoraSlots | None = None
    is_meta: ClassVar[bool] = False  # whether tensors are made up, for their sizes alone
    _used: set[str] = field(default_factory=set)

    def __truediv__(self, scope: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{scope}.")

    def in_format(self, quant_format: QuantFormat | None) -> "Weights":
        if quant_format is not None:
            self._used.update(name for name in self.source.shapes if name.endswith(UNUSED_TENSORS))
        return replace(self, quant_format=quant_format)

    def for_role(self, role: Role) -> "Weights":
        return replace(self, role=role)

    def for_decoder(self) -> "Weights":
        return self.for_role("decoder")

    @property
    def scheme(self) -> Scheme | None:
        """For the float matrices under this prefix.

        What a quantized checkpoint left alone stays so. Only its head, which is large, may shrink.
        """
        shrinks_head = self.role == "head" and self.quantization in WEIGHT_ONLY
        if self.quant_format is not None and not shrinks_head:
            return None
        return scheme_for(self.quantization, self.role)

    def has(self, name: str) -> bool:
        return self.prefix + name in self.source.shapes

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return self.source.shapes.get(self.prefix + name)

    def find_prefix(self, name: str, *scopes: str) -> "Weights":
        """The scope that has `name`, or else the first. For tensors that were renamed over time."""
        candidates = [self / scope if scope else self for scope in scopes]
        return next((weights for weights in candidates if weights.has(name)), candidates[0])

    def stored(self, name: str, *shape: int) -> Tensor:
        """A memory-mapped view: only the parts that are copied get read. Do not keep it."""
        tensor = self._read(name, shape)
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ModelError(
                f"The tensor {self.prefix}{name} is stored as {tensor.dtype}, which no "
                "quantization_config in config.json explains. Use the unquantized checkpoint."
            )
        return tensor

    def stored_as(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        """Like `stored`, for a quantized checkpoint's tensor of exactly this dtype."""
        tensor = self._read(name, shape)
        if tensor.dtype != dtype:
            raise ModelError(
                f"The tensor {self.prefix}{name} is stored as {tensor.dtype}, but the "
                f"quantization_config calls for {dtype}. Check that config.json belongs to it."
            )
        return tensor

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        name = self.prefix + name
        found = self.source.shapes.get(name)
        if found is None:
            raise missing_tensor(name)
        if found != shape:
            raise ModelError(
                f"The tensor {name} has shape {list(found)}, but the config calls for "
                f"{list(shape)}. Check that config.json and any hf_overrides belong to it."
            )
        self._used.add(name)
        return self.source.read(name)

    def load(self, name: str, *shape: int) -> Tensor:
        """The tensor on the device, in the compute dtype."""
        return self.stored(name, *shape).to(self.kernels.device, self.kernels.dtype, copy=True)

    def skip(self, *scopes: str) -> None:
        """Marks tensors as used that a checkpoint may store but the model never needs."""
        starts = tuple(f"{self.prefix}{scope}." for scope in scopes)
        self._used.update(name for name in self.source.shapes if f"{name}.".startswith(starts))
        if self.lora:
            self.lora.mark_unused(starts)

    def mark_used(self, *names: str) -> None:
        """Like `skip`, for single tensors."""
        self._used.update(self.prefix + name for name in names)

    def check_all_used(self) -> None:
        if unused := sorted(self.source.shapes.keys() - self._used):
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            raise ModelError(
                f"The checkpoint has tensors that the model has no place for: "
                f"{', '.join(unused[:3])}{more}. Check that config.json and any hf_overrides "
                "belong to these weights."
            )
