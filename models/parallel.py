"""The tensor-parallel group: a rank's shard of a dimension, and the collectives."""

from dataclasses import dataclass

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
