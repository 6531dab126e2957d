"""The interface of a quantized checkpoint's format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from foveate.models.errors import ModelError
from foveate.models.kernels.quantized import Scheme
from foveate.models.loading.config import Config
from foveate.models.loading.quantization.modes import Role
from foveate.models.loading.quantization.stored import GROUP_MULTIPLE, StoredMatrix

T = TypeVar("T")

# Static scales of activations and of the KV cache. Where we round those, we find their scales.
UNUSED_TENSORS = (
    *(
        f".{part}_{kind}"
        for part in ("input", "output", *"qkv")
        for kind in ("scale", "zero_point")
    ),
    *(".kv_scale", ".input_scale_ub", "activation_scale"),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """How one module is quantized, by the checkpoint's config."""

    scheme: Scheme
    symmetric: bool = True
    act_order: bool = False  # a group's inputs are not neighbours
    block_rows: int = 1  # rows that share a scale
    scale_dtype: torch.dtype | None = None  # None: that of the unquantized weights

    @property
    def bits(self) -> int:
        return 4 if self.scheme.weights == "int4" else 8

    def groups(self, inputs: int) -> int:
        return -(-inputs // (self.scheme.group_size or inputs))


class Block(NamedTuple):
    rows: int
    columns: int


class Module(Protocol):
    """The tensors of one linear layer in a checkpoint."""

    @property
    def name(self) -> str: ...

    def has(self, kind: str) -> bool: ...

    def shape_of(self, kind: str) -> tuple[int, ...] | None: ...

    def read(self, kind: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Checks the shape and dtype. Without `dtype`, any float of 16 bits or more will do."""

    def peek(self, kind: str) -> Tensor:
        """Without checks, and without marking it as used."""

    def skip(self, *kinds: str) -> None: ...


@dataclass(frozen=True, kw_only=True)
class QuantFormat(ABC):
    """A checkpoint's `quantization_config`. Plain data, which is read without the weights."""

    method: str
    decoder_only: bool = False  # the config is the text model's
    # The checkpoint's tensors, where its index or its files are at hand. For the memory plan.
    tensor_names: frozenset[str] = field(default=frozenset(), repr=False, compare=False)

    @property
    def summary(self) -> str:
        kinds = sorted({layout.scheme.weights for layout in self.layouts} - {self.method})
        return " ".join(filter(None, [self.method, " and ".join(kinds)]))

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


def refusal(config: Config, key: str, problem: str) -> ModelError:
    """Not an unsupported variant, for which the transformers backend would download the weights."""
    fix = "use another quantized checkpoint, or the unquantized one with quantization='int4'"
    return config.error(key, f"{problem}: {fix}")


def one_of(config: Config, key: str, *supported: T) -> T | None:
    """The value, in lower case, or None if it is not set. Refuses any other."""
    value = config.optional(key, object)
    if value in (None, {}, []):
        return None
    for choice in supported:
        if choice == (value.lower() if isinstance(value, str) else value):
            return choice
    if not supported:
        raise refusal(config, key, "is set, which cannot run here")
    choices = ", ".join(map(repr, supported))
    raise refusal(config, key, f"is {value!r}, but only {choices} can run here")


def read_group_size(config: Config, key: str, default: int) -> int | None:
    """None for whole rows, which configs write as -1."""
    size = config.get(key, default)
    if size != -1 and (size < 1 or size % GROUP_MULTIPLE):
        problem = f"is {size}, but only -1 or a multiple of {GROUP_MULTIPLE} can run here"
        raise refusal(config, key, problem)
    return None if size == -1 else size


def read_block(config: Config, key: str) -> Block | None:
    """Written as [128, 128], or as "128x128"."""
    value = config.optional(key, object)
    if value is None:
        return None
    sides = [str(side) for side in (value if isinstance(value, list) else str(value).split("x"))]
    sizes = [int(side) for side in sides if side.isdecimal()]
    if len(sides) != 2 or len(sizes) != 2 or not all(sizes) or sizes[1] % GROUP_MULTIPLE:
        problem = f"is {value!r}, but only rows by a multiple of {GROUP_MULTIPLE} can run here"
        raise refusal(config, key, problem)
    return Block(*sizes)
