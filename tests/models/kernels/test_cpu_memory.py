"""The huge-page allocators of the CPU kernels."""

import gc
import weakref

import pytest
import torch

from foveate.models.kernels.cpu import memory
from foveate.models.kernels.cpu.memory import Arena, TensorPool


def test_a_pool_reuses_memory_only_when_no_view_is_left():
    pool = TensorPool()
    first = pool.empty((4, 6))
    address = first.data_ptr()
    view = first[1:].T
    del first
    second = pool.empty((6, 4))
    assert second.data_ptr() != address and second.data_ptr() % 64 == 0
    assert pool.owns(view) and not pool.owns(torch.empty(4, 6))
    del view
    assert pool.empty((24,)).data_ptr() == address


def test_a_mapping_is_freed_with_its_last_tensor():
    arena = Arena()
    source = torch.randn(5, 7).T
    copies = [arena.copy(source), arena.copy(torch.zeros(3))]
    region = weakref.ref(arena._current())
    assert torch.equal(copies.pop(0), source) and region() is not None
    copies.clear()
    gc.collect()
    assert region() is None


def test_a_mapping_that_fails_is_a_memory_error():
    with pytest.raises(MemoryError, match="bytes of memory"):
        memory._map(2**60)
