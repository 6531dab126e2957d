"""The C++ products on quantized weights, and those in narrower arithmetic, on this processor."""

import pytest
import torch
from torch.testing import assert_close

from foveate.models.footprint import bytes_held
from foveate.models.kernels.cpu import self_check
from foveate.models.kernels.cpu.ops import CpuKernels, instruction_sets
from foveate.models.kernels.quantized import Scheme, quantize
from tests.support.kernels import cpu_checks


@pytest.mark.parametrize("check", cpu_checks.CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_on_this_processor(instruction_set, check):
    torch.manual_seed(0)
    check(instruction_set)


def test_more_rows_than_are_narrowed_at_once():
    """With 8 MB for the narrowed inputs, both kernels need several turns here."""
    kernels = CpuKernels(2, int8_attention=True)
    weight = quantize(torch.randn(3, 8192) / 90, Scheme("int4", 128), cpu_checks.CPU)
    x = torch.randn(700, 8192)
    expected = x @ weight.dequantize().T
    assert_close(kernels.linear(x, kernels.pack(weight)), expected, **cpu_checks.CLOSE)
    qkv = torch.randn(2 * 900, 3 * 2 * 64)
    together = kernels.packed_attention(qkv, [2] * 900, 2)
    assert torch.equal(together[-2:], kernels.packed_attention(qkv[-2:], [2], 2))


def test_int4_stays_packed():
    weight = quantize(torch.randn(256, 1024), Scheme("int4", 128), cpu_checks.CPU)
    matrix = CpuKernels(1).pack(weight)
    assert bytes_held(matrix) == bytes_held(weight) == 256 * (512 + 8 * 3)


def test_a_faulty_instruction_set_is_passed_over(monkeypatch, caplog):
    best, *others = instruction_sets()
    if not others:
        pytest.skip("this processor has only the baseline")
    assert self_check.best_instruction_set.__wrapped__() == best and not caplog.records
    attend = CpuKernels.packed_attention

    def faulty(kernels, *args):
        return attend(kernels, *args) * (1.1 if kernels.name == best else 1)

    monkeypatch.setattr(CpuKernels, "packed_attention", faulty)
    assert self_check.best_instruction_set.__wrapped__() == others[0]
    (record,) = caplog.records
    assert f"with {best}, the CPU kernels' int8 attention is off by 0.1" in record.message
