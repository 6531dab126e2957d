"""Memory for the CPU kernels, in huge pages where the system has them.

With small pages, TLB misses cost a matrix product a tenth of its speed, and a new tensor takes a
page fault for each page.
"""

import contextlib
import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

_REGION_BYTES = 2**25
_HUGE_PAGE_BYTES = 2**21
_ALIGNMENT = 64


class Arena:
    """Bump allocator over large mappings. A mapping is freed with the last tensor in it."""

    def __init__(self) -> None:
        self._current: Callable[[], mmap.mmap | None] = lambda: None
        self._used = 0

    def take(self, size: int) -> memoryview:
        region = self._current()
        if region is None or self._used + size > len(region):
            region = _map(max(size, _REGION_BYTES))
            self._current = weakref.ref(region)
            self._used = 0
        block = memoryview(region)[self._used : self._used + size]
        self._used += size + -size % _ALIGNMENT
        return block

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        block = self.take(math.prod(shape) * dtype.itemsize)
        return torch.frombuffer(block, dtype=dtype).view(shape)

    def copy(self, tensor: Tensor) -> Tensor:
        return self.empty(tensor.shape, tensor.dtype).copy_(tensor)


class TensorPool:
    """Allocates float32 tensors, reusing the memory of freed ones of the same size.

    No memory goes back to the system while the pool lives.
    """

    def __init__(self) -> None:
        self._arena = Arena()
        self._free: defaultdict[int, list[memoryview]] = defaultdict(list)
        self._users: dict[int, weakref.ref[object]] = {}  # each block's latest array, by address

    def empty(self, shape: Sequence[int]) -> Tensor:
        free = self._free[size := 4 * math.prod(shape)]
        block = free.pop() if free else self._arena.take(size)
        array = np.ndarray(shape, np.float32, block)  # lives as long as any view of the tensor
        tensor = torch.from_numpy(array)
        self._users[tensor.data_ptr()] = weakref.ref(array, lambda _: free.append(block))
        return tensor

    def owns(self, tensor: Tensor) -> bool:
        return tensor.data_ptr() - 4 * tensor.storage_offset() in self._users


def _map(size: int) -> mmap.mmap:
    try:
        region = mmap.mmap(-1, size + -size % _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"Cannot get {size:,} bytes of memory ({error.strerror}).") from None
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages, and not always
        region.madvise(mmap.MADV_HUGEPAGE)
    return region
