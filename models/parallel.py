"""The tensor-parallel group: a rank's shard of a dimension, and the collectives."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class TPGroup:
    """One of `size` ranks. The collectives here are no-ops, which a subclass implements."""

    rank: int = 0
    size: int = 1

    def shard(self, total: int) -> slice:
        """This rank's slice of `total` items. Slices differ in length by one at most."""
        return even_part(total, self.size, self.rank)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Returns the sum over all ranks. May overwrite `x`."""
        return x

    def minimum(self, values: Sequence[int], device: torch.device) -> list[int]:
        """The least of each value over all ranks. Waits for the device."""
        if self.size == 1:
            return list(map(int, values))
        table = torch.zeros(self.size, len(values), dtype=torch.int64, device=device)
        table[self.rank] = torch.tensor(values, dtype=torch.int64)
        return self.all_reduce(table).amin(0).tolist()

    def gather_columns(self, x: Tensor, total: int) -> Tensor | None:
        """Concatenates the ranks' shards of `total` columns on rank 0. None on the other ranks."""
        return x


def even_part(total: int, parts: int, index: int) -> slice:
    return slice(total * index // parts, total * (index + 1) // parts)


def length(part: slice) -> int:
    return int(part.stop - part.start)


def scaled(part: slice, size: int) -> slice:
    """Converts a slice of heads to a slice of rows, with `size` rows a head."""
    return slice(part.start * size, part.stop * size)
