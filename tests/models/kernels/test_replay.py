"""Replayed kernel calls, and the memory that they run in."""

import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from foveate import LLM, SamplingParams
from foveate.models.kernels import _cpu
from foveate.models.kernels.cpu import memory
from foveate.models.kernels.cpu.memory import Arena, Pool
from foveate.models.kernels.cpu.ops import CpuKernels
from tests.support.recipes import CARRIED, NAMES, load_cases


def test_a_replay_reads_new_inputs_and_checks_them_again():
    kernels, weight, runs = CpuKernels(2), torch.randn(2, 40, 40), []
    matrix, replayer = kernels.pack(weight), kernels.replayer()

    def work(x, ends):
        runs.append(len(x))
        for _ in range(3):
            x = kernels.linear(x, matrix, None, x, ends)
        return x

    for rows in (3, 3, 3, 3, 5, 3, 3, 3):
        x, first = torch.randn(rows, 40), int(torch.randint(rows, ()))
        got = replayer(work, [x, torch.tensor([first, rows])])
        for _ in range(3):
            x = x + torch.cat([x[:first] @ weight[0].T, x[first:] @ weight[1].T])
        torch.testing.assert_close(got, x, atol=1e-3, rtol=1e-4)
    assert runs == [3, 3, 5, 3, 3]
    with pytest.raises(ValueError, match="last row"):
        replayer(work, [x, torch.tensor([0, 99])])


class Computations(TorchDispatchMode):
    """torch's operations on floats, other than views."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and result.is_floating_point():
            self.seen.add(func)
        return result


@pytest.mark.parametrize("name", NAMES)
def test_what_a_model_records_is_kernels_alone(checkpoint_of, name, monkeypatch):
    record, run, spy, replays = CpuKernels._record, _cpu.run, Computations(), []

    def watched(self, tape, work):
        with spy:
            return record(self, tape, work)

    monkeypatch.setattr(CpuKernels, "_record", watched)
    monkeypatch.setattr(_cpu, "run", lambda *a: (replays.append(len(a[2]) > 1), run(*a)))
    case = next(c for c in load_cases(CARRIED / name) if c.prompt["multi_modal_data"]["image"])
    with LLM(checkpoint_of(name), device="cpu") as llm:
        llm.generate(case.prompt, SamplingParams(max_tokens=6, ignore_eos=True))
    assert not spy.seen
    assert any(replays) or name.startswith("deepseek")  # whose experts call torch


def test_a_pool_lends_memory_again_only_when_no_view_is_left():
    pool = Pool()
    first = pool.empty((4, 6))
    address, view = first.data_ptr(), first[1:].T
    del first
    second = pool.empty((6, 4))
    assert second.data_ptr() != address and second.data_ptr() % 64 == 0
    del view
    assert pool.empty((24,)).data_ptr() == address


def test_a_region_ends_with_its_last_tensor():
    regions, source = Arena(), torch.randn(5, 7).T
    copies = [regions.copy(source), regions.copy(torch.zeros(3))]
    region = weakref.ref(regions._current())
    assert torch.equal(copies.pop(0), source) and region() is not None
    copies.clear()
    gc.collect()
    assert region() is None


def test_a_mapping_that_fails_is_a_memory_error():
    with pytest.raises(MemoryError, match="bytes of memory"):
        memory._map(2**60)
