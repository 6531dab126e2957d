"""Tensor parallelism as a model sees it: which part is this rank's, and how parts are joined."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class TPGroup:
    """One of `size` ranks. This class has no peers; a subclass brings the collectives."""

    rank: int = 0
    size: int = 1

    def share(self, total: int) -> slice:
        """This rank's part of `total` things. Parts differ by one at most."""
        return even_part(total, self.size, self.rank)

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over the ranks, on each. It may overwrite `x`."""
        return x

    def gather_columns(self, x: Tensor, total: int) -> Tensor | None:
        """On rank 0, every rank's share of `total` columns side by side. None on the others."""
        return x


def even_part(total: int, parts: int, index: int) -> slice:
    return slice(total * index // parts, total * (index + 1) // parts)


def scaled(part: slice, size: int) -> slice:
    """From heads to the rows that they own."""
    return slice(part.start * size, part.stop * size)
