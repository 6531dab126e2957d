"""Every Triton kernel compiles for real GPUs at the real models' shapes, and fits them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.gpu import needs_triton
from tests.support.recipes import SHARED, needs_shared

pytestmark = needs_triton
ROOT = Path(__file__).parents[3]
# What one block may use, by NVIDIA's table of compute capabilities. sm_86 and sm_89, which get
# the code of sm_80, have less than its 163 KiB.
SHARED_KIB = {70: 96, 75: 64, 80: 99, 86: 99, 90: 227, 120: 99}
SOURCES = "".join(path.read_text() for path in (ROOT / "models/kernels/gpu").glob("*.py"))
KERNELS = set(re.findall(r"^def (\w+_kernel)\(", SOURCES, re.MULTILINE))


def compile_and_check(cache, targets, jobs):
    """Returns the names of the kernels that were compiled for every target."""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", "tests.support.ahead_of_time", json.dumps([targets, jobs])]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    results = json.loads(done.stdout)
    for (capability, dtype), binaries in zip(targets, results, strict=True):
        for binary in binaries:
            assert binary["bytes"] and binary["shared"] <= SHARED_KIB[capability] * 1024, binary
            if binary["name"] in ("attention_kernel", "matmul_kernel") and dtype == "bfloat16":
                assert binary["matrix_units"], binary
    return set.intersection(*({binary["name"] for binary in binaries} for binaries in results))


def test_every_kernel_for_sm_80_and_sm_90(tmp_path):
    phi = ["rms", "rotate", "linear: a gated", "paged_attention: a chunk", "add_gumbel"]
    deepseek = ["linear: gelu_tanh", "rotate", "paged_attention: decode", "route", "mix"]
    jobs = [
        {"model": "phi35_vision", "wanted": phi, "int8": True, "rows": [3]},
        {"model": "deepseek_vl2_small", "wanted": deepseek, "rows": [70]},
        {"model": "qwen3_vl_2b", "wanted": ["rotate", "segment"]},
    ]
    assert compile_and_check(tmp_path, [(80, "bfloat16"), (90, "bfloat16")], jobs) == KERNELS


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [(70, "float16"), (75, "float16"), (86, "float16"), (90, "float32"), (120, "bfloat16")],
    ids=str,
)
def test_the_self_check_for_other_cards_and_types(tmp_path, target):
    jobs = [
        {"model": "deepseek_vl2_tiny", "wanted": [], "int8": True},
        {"model": "deepseek_vl2", "wanted": []},
        {"model": "qwen3_vl_2b", "wanted": ["rotate", "paged", "segment"], "windows": [4096]},
    ]
    assert compile_and_check(tmp_path, [target], jobs) == KERNELS


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("capability", [80, 90])
def test_whole_steps_of_every_published_model(tmp_path, capability):
    folders = [path.parent for path in SHARED.glob("*/published/**/config.json")]
    jobs = [{"folder": str(folder), "quantization": None} for folder in folders]
    for name in ("phi35_vision", "deepseek_vl2_small"):
        jobs.append({"folder": str(SHARED / name / "published"), "quantization": "int8"})
    jobs.append({"model": "qwen3_vl_2b", "wanted": ["rotate_packed", "segment"]})
    assert compile_and_check(tmp_path, [(capability, "bfloat16")], jobs) == KERNELS
