"""With the meta device in a GPU's place: no tensor is left on the host, and no step waits."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from foveate.models.families.loader import read_model_config
from foveate.models.loading.checkpoint import Checkpoint
from foveate.workers.sampling import sampler
from tests.support.checkpoints.built import BUILDERS
from tests.support.checkpoints.recipes import CARRIED, NAMES
from tests.support.dry_run import META, meta_runner, typical_steps
from tests.support.gpu import gpu_kernels, needs_triton

pytestmark = needs_triton
QUICK = ["deepseek_vl2", "deepseek_vl2_tiny", "h2ovl_800m", "llava_next", "phi35_vision"]
# These may take a tensor on the host: to send it up, or to hand it to NumPy.
_MOVES = {
    getattr(torch.ops.aten, n) for n in ("to", "_to_copy", "detach", "resolve_conj", "resolve_neg")
}


class DeviceChecker(TorchDispatchMode):
    """Sees every torch operation and Triton launch. The meta device alone would let some pass."""

    def __init__(self):
        super().__init__()
        self.uploads = []
        self.launches = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.overloadpacket not in _MOVES or not args[0].is_cpu:
            self._check(func, (args, kwargs))
        elif result.is_meta:
            assert kwargs.get("non_blocking") or args[3:4] == (True,), "the host waits for a copy"
            self.uploads.append(args[0])
        return result

    def launcher(self, grid):
        def launch(*args, **kwargs):
            assert min(grid) > 0 and max(grid[1:], default=1) <= 65535
            self._check("a Triton kernel", args)
            self.launches += 1

        return launch

    def _check(self, name, arguments):
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_meta for tensor in tensors), f"{name} got a tensor on the host"


@pytest.fixture
def checker():
    from triton.runtime.jit import KernelInterface

    checker = DeviceChecker()
    with mock.patch.object(KernelInterface, "__getitem__", lambda _, g: checker.launcher(g)):
        yield checker


def build(folder, quantization=None):
    config = read_model_config(Checkpoint(folder))
    kernels = gpu_kernels(torch.bfloat16, processors=108, device=META)
    return meta_runner(config, kernels, quantization), typical_steps(config)


@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        *(pytest.param(n, None, marks=[pytest.mark.slow] * (n not in QUICK)) for n in NAMES),
        ("deepseek_vl2", "int8"),
        ("idefics3", None),
        *((name, None) for name in BUILDERS),
    ],
)
def test_a_step_stays_on_the_device(checker, tiny, built, name, quantization):
    folder = tiny if name == "idefics3" else CARRIED / name / "checkpoint"
    runner, steps = build(built(name).folder if name in BUILDERS else folder, quantization)
    sent = []
    for step in steps:
        checker.uploads = []
        with checker, mock.patch.object(sampler, "DeviceToHostCopy") as download:
            runner.launch(step)
        assert download.call_count == 1
        sent.append([(tensor.dtype, tensor.ndim) for tensor in checker.uploads])
    joined = (torch.uint8, 1)  # the step's pixels, its indices, or the sampler's settings
    places = [(torch.int32, 2)] * runner._model.config.tower.rope  # of a packed tower's patches
    # A new sequence's logit_bias and allowed tokens go once, and stay.
    limits = sum(
        bool(own.logit_bias) + bool(own.allowed) for own in steps[1].sampling.added.values()
    )
    assert sent == [[joined, *places, joined], [joined] * (2 + limits), [joined]]
    assert checker.launches > 30


def test_that_check_finds_a_tensor_on_the_host_and_a_wait(checker, tiny):
    runner, (step, *_) = build(tiny)
    norm = runner._model.decoder._norm
    norm._weight = torch.ones(norm._weight.shape)
    with pytest.raises(AssertionError, match="a Triton kernel got a tensor on the host"), checker:
        runner.launch(step)
    runner._kernels.paged_attention = super(type(runner._kernels), runner._kernels).paged_attention
    with pytest.raises(NotImplementedError, match="meta tensor"):
        runner.launch(step)
