"""Memory for the CPU's kernels, in huge pages where the system has them.

A matrix product walks through more small pages than the processor can keep track of, which costs
a tenth of its speed, and a fresh tensor takes a fault for each of them.
"""

import contextlib
import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_REGION_BYTES = 2**25
_HUGE_PAGE_BYTES = 2**21
_ALIGNMENT = 64


class Arena:
    """Cuts tensors from large mappings. A mapping ends with the last tensor in it."""

    def __init__(self) -> None:
        self._current: Callable[[], mmap.mmap | None] = lambda: None
        self._used = 0

    def take(self, size: int) -> memoryview:
        region = self._current()
        if region is None or self._used + size > len(region):
            region, self._used = _map(max(size, _REGION_BYTES)), 0
            self._current = weakref.ref(region)
        start, self._used = self._used, self._used + size + -size % _ALIGNMENT
        return memoryview(region)[start : start + size]

    def copy(self, tensor: Tensor) -> Tensor:
        block = self.take(tensor.nbytes)
        return torch.frombuffer(block, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)


class Pool:
    """float32 tensors, each in the memory of a dropped one of its size if there is one.

    No memory is given back while the pool lives.
    """

    def __init__(self) -> None:
        self._regions = Arena()
        self._unused: defaultdict[int, list[memoryview]] = defaultdict(list)

    def empty(self, shape: Sequence[int]) -> Tensor:
        unused = self._unused[size := 4 * math.prod(shape)]
        block = unused.pop() if unused else self._regions.take(size)
        lent = memoryview(block)  # which lives for as long as any view of the tensor
        weakref.finalize(lent, unused.append, block)
        return torch.frombuffer(lent, dtype=torch.float32).view(shape)


def _map(size: int) -> mmap.mmap:
    try:
        region = mmap.mmap(-1, size + -size % _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"Cannot get {size:,} bytes of memory ({error.strerror}).") from None
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not always
        region.madvise(mmap.MADV_HUGEPAGE)
    return region
