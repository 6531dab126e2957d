"""The kernels of every instruction set, on scalar models of x86's and under qemu for Arm's."""

import os

import pytest
import torch

from foveate.models.kernels.cpu import self_check
from foveate.models.kernels.cpu.ops import instruction_sets
from tests.support import emulation
from tests.support.kernels import cpu_checks

pytestmark = pytest.mark.slow
X86 = ["amx", "avx512-bf16", "avx512-vnni", "avx512", "avx2-vnni", "avx2", "generic"]
each_check = pytest.mark.parametrize("check", cpu_checks.CHECKS, ids=lambda check: check.__name__)


@pytest.fixture(scope="module")
def x86_model(tmp_path_factory):
    """The sanitizers also see the bytes that a modelled instruction reads and writes."""
    return emulation.build_x86_model(tmp_path_factory.mktemp("x86"), *emulation.SANITIZERS)


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return emulation.build_for_arm(tmp_path_factory.mktemp("arm"))


@each_check
@pytest.mark.parametrize("instruction_set", X86)
def test_x86(x86_model, instruction_set, check):
    torch.manual_seed(0)
    with emulation.kernels_from(x86_model):
        check(instruction_set)


def test_x86_uses_amx_only_with_the_systems_permission(x86_model):
    with emulation.kernels_from(x86_model):
        assert instruction_sets() == X86
        assert not any(fault for name in X86 for fault in self_check._faults(name))
    with emulation.kernels_from(x86_model, env=os.environ | {"MODEL_REFUSES_TILES": "1"}):
        assert instruction_sets() == X86[1:]


@each_check
@pytest.mark.parametrize(
    ("processor", "expected"), [("neoverse-n1", ["neon-dot", "neon"]), ("cortex-a72", ["neon"])]
)
def test_arm(arm, processor, expected, check):
    """Graviton 2, and Graviton 1, which has no dot products."""
    torch.manual_seed(0)
    with emulation.kernels_from("qemu-aarch64", "-cpu", processor, arm):
        assert instruction_sets() == expected
        check(expected[0])
