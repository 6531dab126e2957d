"""Runs the CUDA code path on a GPU if present, and otherwise in Triton's CPU interpreter."""

import contextlib
import importlib.util
from dataclasses import replace
from unittest import mock

import pytest
import torch

from foveate import LLM
from foveate.models.kernels.cases.inputs import DeltaSizes
from foveate.models.kernels.cases.suite import Sizes
from foveate.models.kernels.gpu.launch import GpuProperties
from foveate.models.kernels.reference import Routing
from foveate.workers import loading

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")
HAS_TRITON = importlib.util.find_spec("triton") is not None
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs triton, which is for Linux")
slow_without_gpu = [] if HAS_GPU else [pytest.mark.slow]

_CLIP = {"tower_width": 1024, "tower_heads": 16, "tower_activation": "quick_gelu"}
_SIGLIP = {"tower_width": 1152, "tower_heads": 16, "tower_activation": "gelu_tanh"}
_INTERN = {"tower_width": 1024, "tower_heads": 16, "tower_activation": "gelu"}
_QWEN3_TOWER = {**_INTERN, "tower_activation": "gelu_tanh", "tower_rope": True}
_SOFTMAX = {"experts": 64, "routing": Routing(active=6, sigmoid=False, normalised=False, scale=1.0)}
_SIGMOID = {"experts": 72, "routing": Routing(active=6, sigmoid=True, normalised=True, scale=2.0)}
_LATENT = {"kv_heads": 1, "head_size": 576, "latent_size": 512, "expanded_sizes": (128, 128)}
# Keyed by the folder of the publisher's config. A test compares these sizes with the configs.
REAL_SIZES = {
    "phi35_vision": Sizes(hidden=3072, heads=32, kv_heads=32, head_size=96, **_CLIP),
    "deepseek_vl2_tiny": Sizes(
        hidden=1280, heads=10, kv_heads=10, head_size=128, **_SIGLIP, **_SOFTMAX
    ),
    "deepseek_vl2_small": Sizes(hidden=2048, heads=16, **_LATENT, **_SIGLIP, **_SOFTMAX),
    "deepseek_vl2": Sizes(hidden=2560, heads=32, **_LATENT, **_SIGLIP, **_SIGMOID),
    "h2ovl_2b": Sizes(hidden=2560, heads=32, kv_heads=8, head_size=80, **_INTERN),
    "h2ovl_800m": Sizes(hidden=1536, heads=16, kv_heads=8, head_size=96, **_INTERN),
    "mistral-7b": Sizes(hidden=4096, heads=32, kv_heads=8, head_size=128, **_CLIP),
    "34b": Sizes(hidden=7168, heads=56, kv_heads=8, head_size=128, **_CLIP),
    "qwen3_vl_2b": Sizes(
        hidden=2048, heads=16, kv_heads=8, head_size=128, head_norm=True, **_QWEN3_TOWER
    ),
    "qwen3_5_4b": Sizes(
        hidden=2560,
        heads=16,
        kv_heads=4,
        head_size=256,
        unrotated_size=192,
        head_norm=True,
        delta=DeltaSizes(32, 16, 128, 128, 4),
        **_QWEN3_TOWER,
    ),
    "smolvlm": Sizes(
        hidden=576,
        heads=9,
        kv_heads=3,
        head_size=64,
        tower_width=768,
        tower_heads=12,
        tower_activation="gelu_tanh",
    ),
}


def gpu_kernels(dtype, processors=4, capability=80, device=DEVICE):
    """The interpreter's run time grows with the number of programs, so the fake GPU is small."""
    from foveate.models.kernels.gpu.ops import CudaKernels

    gpu = (
        GpuProperties.of(device) if device.type == "cuda" else GpuProperties(processors, capability)
    )
    return CudaKernels(device, dtype, gpu)


class EagerCapturer:
    """A fake CUDA graph capturer. A replay calls the function again, with no arguments."""

    def warm_up(self, work):
        work()

    def record(self, work):
        return work


def overlapping_llm(folder, **options):
    """Runs on the CPU's kernels, with async scheduling as on a GPU."""
    llm = LLM(folder, device="cpu", **options)
    llm._engine.core.async_scheduling = True
    return llm


@contextlib.contextmanager
def gpu_llm(folder, dtype="float32", capability=80, **options):
    """`capability` is that of the interpreted GPU."""
    with contextlib.ExitStack() as stack:
        if HAS_GPU:
            llm = LLM(folder, dtype=dtype, kv_cache_memory_bytes=2**28, max_num_seqs=16, **options)
        else:
            stack.enter_context(_large_tiles())
            stack.enter_context(_lean_interpreter())
            kernels = gpu_kernels(getattr(torch, dtype), processors=1, capability=capability)
            changes = {"select_kernels": lambda *_: kernels, "check_kernels": mock.DEFAULT}
            if options.pop("kv_cache_dtype", None):  # which a CPU would refuse
                kernels.kv_dtype = torch.float8_e4m3fn
            with mock.patch.multiple(loading, **changes):
                llm = overlapping_llm(folder, dtype=dtype, **options)
        runner = runner_of(stack.enter_context(llm))
        assert runner._kernels.name == "Triton"  # not the reference kernels
        assert runner.graphs.sizes or not HAS_GPU
        yield llm


@contextlib.contextmanager
def _large_tiles():
    """Uses large tiles: the interpreter's time grows with their count, and it has no registers.

    The kernel tests use the real tile sizes.
    """
    from foveate.models.kernels.gpu import attention, latent, launch, matmul

    def for_attention(_gpu, _dtype, _keys, decode):
        return attention.Tile(4 if decode else 512, 128, 4, 1, 4 if decode else 1)

    def for_product(_gpu, _dtype, _matrix, rows):
        return matmul._Tile(4 if rows <= 16 else 256, 128, 128, 4, 1)

    with (
        mock.patch.object(attention, "_choose_tile", for_attention),
        mock.patch.object(latent, "_choose_tile", lambda g, _, d: for_attention(g, None, None, d)),
        mock.patch.object(matmul, "_choose_tile", for_product),
        mock.patch.object(launch, "_ELEMENTS_PER_PROGRAM", 2**16),
    ):
        yield


@contextlib.contextmanager
def _lean_interpreter():
    """Skips two costs of Triton's interpreter that change no result.

    The interpreter computes overflow checks that it then ignores, and patches `triton.language`
    again on every call of a helper function.
    """
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    call = interpreter.InterpretedFunction.__call__
    seen = set()

    def call_helper(helper, *args, **kwargs):
        if helper.fn in seen:
            return helper.rewrite()(*args, **kwargs)
        seen.add(helper.fn)
        return call(helper, *args, **kwargs)

    with (
        mock.patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        mock.patch.object(interpreter.InterpretedFunction, "__call__", call_helper),
    ):
        yield


def _keep_comparisons_boolean():
    """The interpreter gives a comparison its operands' type, so a broadcast one becomes integers.

    Triton 3.9's interpreter then refuses it as a mask. The compiler has no such fault.
    """
    from triton import language
    from triton.runtime.interpreter import InterpreterBuilder

    binary_op = InterpreterBuilder.binary_op

    def typed_binary_op(builder, lhs, rhs, op):
        result = binary_op(builder, lhs, rhs, op)
        if result.data.dtype == bool:
            result.dtype = language.int1
        return result

    InterpreterBuilder.binary_op = typed_binary_op


if HAS_TRITON and not HAS_GPU:
    _keep_comparisons_boolean()


def runner_of(llm):
    return llm._engine.core.executor
