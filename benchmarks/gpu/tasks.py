"""What the command runs, in the order of its worth."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.runner import Context, Task, file_name
from foveate.models.families.registry import FAMILIES

STAGES = ["tests", "parity", "speed", "peer", "profile", "nccl", "tiles"]
QWEN = "Qwen3-VL-2B"
PHI = "Phi-3.5-vision"
DEEPSEEK = "DeepSeek-VL2-tiny"

_ROOT = Path(__file__).parents[2]
_KERNELS = "tests/models/kernels/test_gpu_kernels.py"
_QUANTIZED = "tests/models/kernels/test_gpu_quantized.py"
_WHOLE_PATH = "tests/e2e/test_gpu_path.py"
# They run in parallel, since most of their time is single-core kernel compilation.
SUITES = {
    "kernels": [_KERNELS, "-k", "not real_sizes"],
    "kernels at the real sizes": [_KERNELS, "-k", "real_sizes"],
    "4-bit and int8 kernels": [_QUANTIZED, "-k", "not fp8"],
    "FP8 kernels": [_QUANTIZED, "-k", "fp8"],
    "sampler": ["tests/workers/sampling/test_sampler.py"],
    "DeepSeek's reference cases": [_WHOLE_PATH, "-k", "deepseek"],
    "the other reference cases": [_WHOLE_PATH, "-k", "not deepseek and not built_family"],
    "Qwen's families": [_WHOLE_PATH, "-k", "built_family and qwen"],
    "the other built families": [_WHOLE_PATH, "-k", "built_family and not qwen"],
    "quantized models": ["tests/e2e/test_gpu_quantized_models.py"],
}


class Sweep(NamedTuple):
    """The launches of one tile: a kernel at a model's sizes, on so many rows or sequences."""

    kernel: str
    model: str  # in tests.support.gpu.REAL_SIZES
    rows: int
    quantization: str | None = None


SWEEPS = [
    Sweep("decode attention", "qwen3_vl_2b", 64),
    Sweep("prefill attention", "qwen3_vl_2b", 2048),
    *(
        Sweep(kernel, "mistral-7b", rows, quantization)
        for quantization in ("fp8", "int4", "int8")
        for rows in (1, 64, 2048)
        for kernel in ("gated matmul", "matmul")
    ),
    Sweep("decode attention", "qwen3_vl_2b", 64, "fp8"),
    Sweep("decode attention", "phi35_vision", 64),
    Sweep("prefill attention", "phi35_vision", 2048),
    Sweep("decode attention", "deepseek_vl2_small", 64),
    Sweep("expanded attention", "deepseek_vl2_small", 2048),
    *(Sweep("experts", "deepseek_vl2_tiny", rows) for rows in (8, 1024, 8192)),
]


def all_tasks(model: str | None, peer: str | None, peer_model: str | None) -> Iterator[Task]:
    for name, arguments in SUITES.items():
        function = "benchmarks.gpu.tasks:run_suite"
        yield Task("tests", f"tests: {name}", function, (arguments,), is_timed=False, seconds=480)
    for family in FAMILIES:
        function = "benchmarks.gpu.parity:tiny"
        yield Task("parity", f"parity: {family.model_type}", function, (family,), is_timed=False)
    if peer:
        yield Task("peer", f"peer: {peer}", "benchmarks.gpu.speed:time_peer", (peer, peer_model))
    if model:
        yield _speed(model)
    yield _speed(QWEN)
    yield Task("speed", f"speed: {QWEN} in transformers", "benchmarks.gpu.baselines:time_qwen")
    yield Task("profile", f"profile: {QWEN}", "benchmarks.gpu.profile:profile", (QWEN,))
    yield Task("parity", f"parity: {QWEN}", "benchmarks.gpu.parity:real_size")
    yield Task("nccl", "nccl", "benchmarks.gpu.ranks:check_ranks")
    yield _speed(QWEN, quantization="fp8", kv_cache_dtype="fp8")
    yield _speed(PHI)
    yield Task("speed", f"speed: {PHI} in transformers", "benchmarks.gpu.baselines:time_phi")
    yield _speed(QWEN, quantization="int4")
    yield _speed(DEEPSEEK)
    yield _speed(PHI, quantization="int8")
    yield _speed(DEEPSEEK, quantization="int8")
    for sweep in SWEEPS:
        name = ", ".join(map(str, filter(None, sweep)))
        yield Task("tiles", f"tiles: {name}", "benchmarks.gpu.tiles:tune", (sweep,))


def _speed(model: str, **options: str) -> Task:
    name = ", ".join([f"speed: {model} in Foveate", *map("=".join, options.items())])
    return Task("speed", name, "benchmarks.gpu.speed:time_foveate", (model, options))


def run_suite(context: Context, arguments: list[str]) -> None:
    """A rehearsal only collects the tests, which `pytest` runs on a CPU anyway."""
    import pytest

    os.chdir(_ROOT)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # none is needed, and any may fail to import
    folder = context.scratch / file_name(context.task)
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={folder}"]
    if context.rehearsal:
        options += ["--collect-only", "-m", ""]  # with the slow tests, which a GPU runs
    sys.exit(int(pytest.main([*options, *arguments])))
