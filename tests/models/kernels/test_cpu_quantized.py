"""The C++ products on quantized weights, and those in narrower arithmetic, on this processor."""

import pytest
import torch

from foveate.models.kernels.cpu.ops import instruction_sets
from tests.support import cpu_checks


@pytest.mark.parametrize("check", cpu_checks.CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_on_this_processor(instruction_set, check):
    torch.manual_seed(0)
    check(instruction_set)
