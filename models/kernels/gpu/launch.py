"""GPU properties and grid arithmetic for kernel launches."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

# By card, and then by the key of a launch: the fields of its tile that `benchmarks.gpu` changed.
TUNED_TILES = Path(__file__).with_name("tuned_tiles.json")
MIN_DOT_SIZE = 16  # of each dimension of `tl.dot`
_ELEMENTS_PER_PROGRAM = 4096

AnyTile = TypeVar("AnyTile", bound=NamedTuple)


@dataclass(frozen=True, slots=True)
class GpuProperties:
    processors: int  # streaming multiprocessors
    capability: int  # 80 for sm_80
    tuned: Mapping[str, Mapping[str, int]] = field(default_factory=dict)

    @classmethod
    def of(cls, device: torch.device) -> "GpuProperties":
        properties = torch.cuda.get_device_properties(device)
        capability = 10 * properties.major + properties.minor
        tuned = json.loads(TUNED_TILES.read_text()).get(properties.name, {})
        return cls(properties.multi_processor_count, capability, tuned)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    def tile(self, key: str, default: AnyTile) -> AnyTile:
        """The tile that was tuned on this model of card for launches with this key."""
        changes = self.tuned.get(key)
        return default._replace(**changes) if changes else default

    def has_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Whether `tl.dot` uses tensor cores. Without them, only small tiles fit the registers."""
        return self.capability >= 80 and dtype != torch.float32


# Triton has these two functions, but they take several microseconds a call.
def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def dot_size(least: int) -> int:
    """The smallest dimension of a `tl.dot` that has room for this many numbers."""
    return max(MIN_DOT_SIZE, power_of_two(least))


def front_size(head_size: int) -> int:
    """The first of a head's two pieces: the largest power of two in it, or all of a small head."""
    return max(1 << head_size.bit_length() - 1, min(head_size, MIN_DOT_SIZE))


def rows_per_program(columns: int) -> int:
    """Narrow rows share a program. `columns` is a power of two."""
    return max(1, _ELEMENTS_PER_PROGRAM // columns)
