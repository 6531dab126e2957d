"""The interface of a quantized checkpoint's format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from foveate.models.kernels.quantized import Scheme
from foveate.models.loading.quantization.modes import Role
from foveate.models.loading.quantization.stored import StoredMatrix


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """How one module is quantized, by the checkpoint's config."""

    scheme: Scheme
    symmetric: bool = True
    act_order: bool = False  # a group's inputs are not neighbours
    block_rows: int = 1  # rows that share a scale
    scale_dtype: torch.dtype | None = None  # None: that of the unquantized weights


class Module(Protocol):
    """The tensors of one linear layer in a checkpoint."""

    @property
    def name(self) -> str: ...

    def has(self, kind: str) -> bool: ...

    def shape_of(self, kind: str) -> tuple[int, ...] | None: ...

    def read(self, kind: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Checks the shape and dtype. Without `dtype`, any float of 16 bits or more will do."""

    def skip(self, *kinds: str) -> None: ...


@dataclass(frozen=True, kw_only=True)
class QuantFormat(ABC):
    """A checkpoint's `quantization_config`. Plain data, which is read without the weights."""

    method: str
    decoder_only: bool = False  # the config is the text model's

    @property
    @abstractmethod
    def layouts(self) -> Sequence[Layout]:
        """All that its modules may have."""

    @abstractmethod
    def layout(self, name: str) -> Layout:
        """Of a module that is stored quantized."""

    @abstractmethod
    def lists(self, names: Sequence[str], role: Role) -> bool:
        """Whether the config says that a module, which has one of these names, is quantized."""

    @abstractmethod
    def holds(self, module: Module) -> bool:
        """Whether the module's tensors are quantized."""

    @abstractmethod
    def read(self, module: Module, outputs: int, inputs: int) -> StoredMatrix:
        """The result may be a view of the file."""

    def input_groups(self, module: Module, inputs: int) -> Tensor | None:
        """Each input's group, if a group's inputs are not neighbours."""
        return None
