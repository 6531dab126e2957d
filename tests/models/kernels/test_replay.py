"""CPU replay: layers that call only kernels are replayed, and any other layer is refused."""

import logging
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import distributed
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from foveate import LLM, SamplingParams
from foveate.models.kernels.cpu.ops import CpuKernels
from foveate.models.kernels.cpu.replay import CpuReplayer
from foveate.models.kernels.reference import Kernels
from foveate.models.layers.decoder import DecoderLayer
from tests.support.answers import check_alone
from tests.support.checkpoints.recipes import CARRIED, NAMES, load_cases

REFERENCE = Kernels(torch.device("cpu"), torch.float32)
WIDTH = 8


@pytest.fixture(params=[False, True], ids=["autograd", "inference"])
def either_mode(request):
    """In inference mode, operators such as `reshape` reach the check without being decomposed."""
    torch.manual_seed(0)
    with torch.inference_mode(request.param):
        yield


def test_a_replay_reads_new_inputs_and_checks_them_again():
    kernels = CpuKernels(2)
    weight = torch.randn(2, 40, 40)
    matrix = kernels.pack(weight)
    python_runs = []

    def layers(x, ends):
        python_runs.append(len(x))
        for _ in range(3):
            x = kernels.linear(x, matrix, None, x, ends)
        return x

    replayer = kernels.replayer(layers)
    for rows in (3, 3, 3, 3, 5, 3, 3, 3):
        x = torch.randn(rows, 40)
        first = int(torch.randint(rows, ()))
        got = replayer(x, torch.tensor([first, rows]))
        for _ in range(3):
            x = x + torch.cat([x[:first] @ weight[0].T, x[first:] @ weight[1].T])
        assert_close(got, x, atol=1e-3, rtol=1e-4)
    assert python_runs == [3, 3, 5, 3, 3]
    with pytest.raises(ValueError, match="last row"):
        replayer(x, torch.tensor([0, 99]))


def run_planted(make_layer, row_counts=(3,) * 8):
    """Runs a planted layer between two kernels, and compares each step with the reference kernels.

    Returns the row counts of the steps that ran in Python, and so were not replayed.
    """
    weight = torch.randn(WIDTH, WIDTH) / WIDTH**0.5

    def model_on(kernels, python_runs):
        matrix = kernels.pack(weight)
        layer = make_layer(lambda x, residual=None: kernels.linear(x, matrix, None, residual))

        def model(x):
            python_runs.append(len(x))
            return kernels.linear(layer(kernels.linear(x, matrix)), matrix)

        return model

    kernels = CpuKernels(1)
    python_runs = []
    replayer = kernels.replayer(model_on(kernels, python_runs))
    expected = model_on(REFERENCE, [])
    base = torch.randn(max(row_counts), WIDTH)
    for step, rows in enumerate(row_counts):
        x = base[:rows] * (-1.1) ** step  # the sign changes, so that each branch is taken
        assert_close(replayer(x), expected(x), atol=1e-4, rtol=1e-4)
    return python_runs


def double_through_numpy(linear, x):
    array = x.numpy()
    array *= 2
    return x


def zero_first_row(linear, x):
    x[0] = 0
    return x


def double_as_an_extension_would(x):
    with torch._C.DisableTorchFunction():
        return x.mul_(2)


UNSAFE = {
    "out-of-place": lambda linear, x: x * 2,
    "in-place": lambda linear, x: x.mul_(2),
    "out-argument": lambda linear, x: torch.neg(x, out=x),
    "item-assignment": zero_first_row,
    "item": lambda linear, x: linear(x) if x[0, 0].item() > 0 else x,
    "tolist": lambda linear, x: linear(x) if x.tolist()[0][0] > 0 else x,
    "float": lambda linear, x: linear(x) if float(x[0, 0]) > 0 else x,
    "numpy-write": double_through_numpy,
    "numpy-read": lambda linear, x: linear(x) if np.asarray(x)[0, 0] > 0 else x,
    "dlpack": lambda linear, x: linear(x) if np.from_dlpack(x)[0, 0] > 0 else x,
    "apply": lambda linear, x: x.apply_(abs),
    "copying-reshape": lambda linear, x: x.transpose(0, 1).reshape(x.shape),
    "copying-contiguous": lambda linear, x: x.view(WIDTH, -1).transpose(0, 1).contiguous(),
    "copying-cast": lambda linear, x: x.to(torch.float64).float(),
    "gather": lambda linear, x: x[[2, 0, 1]],
    "strided-kernel-input": lambda linear, x: x.view(WIDTH, -1).transpose(0, 1),
    "temporary-constant": lambda linear, x: linear(x, torch.ones(x.shape)),
    "temporary-buffer": lambda linear, x: linear(
        x, torch.frombuffer(np.ones(x.shape, np.float32), dtype=x.dtype).view(x.shape)
    ),
}


@pytest.mark.usefixtures("either_mode")
@pytest.mark.parametrize("name", UNSAFE)
def test_an_unsafe_layer_is_never_replayed(name, caplog):
    with caplog.at_level(logging.INFO):
        python_runs = run_planted(lambda linear: lambda x: UNSAFE[name](linear, x))
    assert len(python_runs) == 8
    assert ["without CPU replay" in record.message for record in caplog.records] == [True]


@pytest.mark.usefixtures("either_mode")
def test_an_operator_that_bypasses_the_python_api_is_seen():
    assert len(run_planted(lambda linear: double_as_an_extension_would)) == 8


@pytest.mark.usefixtures("either_mode")
def test_a_collective_is_seen(tmp_path):
    def make_layer(linear):
        def layer(x):
            distributed.all_reduce(x)
            return x

        return layer

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        store = distributed.FileStore(str(tmp_path / "store"), 1)
        distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert len(run_planted(make_layer)) == 8
    finally:
        distributed.destroy_process_group()


@pytest.mark.usefixtures("either_mode")
def test_a_recurrent_layer_that_calls_only_kernels_is_never_replayed():
    def make_layer(linear):
        state = None

        def layer(x):
            nonlocal state
            state = linear(x, state)
            return state

        return layer

    assert len(run_planted(make_layer)) == 8


@pytest.mark.usefixtures("either_mode")
def test_a_view_whose_offset_is_a_tensors_value_is_never_replayed():
    replayer = CpuKernels(1).replayer(lambda x, row: x[row[0]])
    x = torch.randn(5, WIDTH)
    for row in range(5):
        assert torch.equal(replayer(x, torch.tensor([row])), x[row])


@pytest.mark.usefixtures("either_mode")
def test_a_result_that_a_reshape_copied_is_never_replayed():
    replayer = CpuKernels(1).replayer(lambda x: x.transpose(0, 1).reshape(-1))
    for x in torch.randn(4, 3, WIDTH):
        assert torch.equal(replayer(x), x.T.flatten())


@pytest.mark.usefixtures("either_mode")
def test_a_torch_call_for_some_shapes_is_found_after_other_shapes_were_replayed():
    row_counts = (2, 2, 2, 2, 5, 5, 5, 5, 2, 2, 2)
    python_runs = run_planted(lambda linear: lambda x: x * 2 if len(x) > 4 else x, row_counts)
    assert python_runs == [2, 2, 5, 5, 5, 5, 2, 2, 2]


@pytest.mark.usefixtures("either_mode")
def test_views_and_shapes_do_not_prevent_replay():
    def make_layer(linear):
        def layer(x):
            halves = x[1:].reshape(x.shape[0] - 1, 2, -1).contiguous().float()
            return linear(halves.flatten(1).split(1)[x.dim() - 1])

        return layer

    assert run_planted(make_layer) == [3, 3]


def test_another_object_or_dtype_as_argument_is_not_replayed():
    replayer = CpuKernels(1).replayer(lambda table, x: table.get("result", x))
    table = {}
    for _ in range(3):
        replayer(table, torch.ones(2))
    assert replayer(table, torch.ones(2, dtype=torch.int64)).dtype == torch.int64
    for _ in range(3):
        replayer(table, torch.ones(2))
    assert replayer({"result": torch.zeros(2)}, torch.ones(2)).tolist() == [0, 0]


def test_few_rows_are_replayed_though_their_shapes_alternate():
    kernels = CpuKernels(1)
    weight = torch.randn(8, 8)
    matrix = kernels.pack(weight)
    python_runs = []

    def layer(x):
        python_runs.append(len(x))
        return kernels.linear(x, matrix)

    replayer = kernels.replayer(layer, kept_rows=5)
    for rows in (1, 5, 3, 6) * 10:
        x = torch.randn(rows, 8)
        torch.testing.assert_close(replayer(x), x @ weight.T)
    assert python_runs == [1, 5, 3, 6] * 4 + [6] * 6


def test_the_check_does_not_import_the_compiler():
    program = (
        "import sys, torch; from foveate.models.kernels.cpu.ops import CpuKernels\n"
        "replayer = CpuKernels(1).replayer(lambda x: x.view(-1) * 2)\n"
        "[replayer(torch.ones(2)) for _ in range(3)]\n"
        "assert not replayer.enabled and 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_torch_call_planted_in_a_real_decoder_gives_the_right_answer(
    tiny, tiny_cases, monkeypatch
):
    feed_forward = DecoderLayer.feed_forward
    monkeypatch.setattr(DecoderLayer, "feed_forward", lambda self, x: feed_forward(self, x + 0))
    with LLM(tiny, device="cpu", dtype="float32") as llm:
        check_alone(llm, tiny_cases[:2])


class FloatOperators(TorchDispatchMode):
    """Collects torch's operators on floats, other than views and allocations."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and result.is_floating_point():
            self.seen.add(func)
        self.seen.discard(torch.ops.aten.empty.memory_format)
        return result


@pytest.mark.parametrize("name", NAMES)
def test_the_real_families_replay(checkpoint_of, name, monkeypatch):
    latest = {}
    replayed = set()
    call = CpuReplayer.__call__

    def watched(replayer, *args):
        part = "tower" if len(args) == 1 else "decoder"
        latest[part] = (replayer, args)
        recording = replayer._recording
        result = call(replayer, *args)
        if recording is not None and recording is replayer._recording:
            replayed.add(part)
        return result

    monkeypatch.setattr(CpuReplayer, "__call__", watched)
    cases = (c for c in load_cases(CARRIED / name) if c.prompt["multi_modal_data"]["image"])
    case = min(cases, key=lambda case: len(case.prompt_token_ids))
    with LLM(checkpoint_of(name), device="cpu") as llm:
        llm.generate(case.prompt, SamplingParams(max_tokens=6, ignore_eos=True))
    tower, (tiles,) = latest["tower"]
    with torch.inference_mode():
        for _ in range(3):
            tower(tiles[:1])
    assert ("decoder" in replayed) != name.startswith("deepseek")  # its experts call torch
    assert ("tower" in replayed) != name.startswith("h2ovl")  # its LayerScale calls torch

    # The replay check skips the bodies of the kernels, so look into them here.
    with torch.inference_mode(), FloatOperators() as operators:
        for replayer, args in map(latest.get, replayed):
            replayer.function(*args)
    assert not operators.seen
