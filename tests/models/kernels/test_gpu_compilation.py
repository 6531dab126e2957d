"""Every Triton kernel compiles for real GPUs at the real models' shapes, and fits them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints.recipes import SHARED, needs_shared
from tests.support.gpu import needs_triton

pytestmark = needs_triton
ROOT = Path(__file__).parents[3]
# What one block may use, by NVIDIA's table of compute capabilities. sm_86 and sm_89, which get
# the code of sm_80, have less than its 163 KiB.
SHARED_KIB = {70: 96, 75: 64, 80: 99, 86: 99, 89: 99, 90: 227, 120: 99}
SOURCES = "".join(path.read_text() for path in (ROOT / "models/kernels/gpu").glob("*.py"))
KERNELS = set(re.findall(r"^def (\w+_kernel)\(", SOURCES, re.MULTILINE))
NEED_FP8 = {"quantize_kernel"}  # runs only from sm_89 on
PRODUCTS = {"attention_kernel", "expanded_kernel", "matmul_kernel"}
DELTA_NET = {"model": "qwen3_5_4b", "wanted": ["causal", "delta", "gate"]}
LORA = {"model": "h2ovl_2b", "wanted": ["add_lora"], "rows": [3], "lora_rank": 64}


def compile_and_check(cache, targets, jobs):
    """Returns each target's binaries."""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [
        sys.executable,
        "-m",
        "tests.support.kernels.ahead_of_time",
        json.dumps([targets, jobs]),
    ]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    results = json.loads(done.stdout)
    for (capability, dtype), binaries in zip(targets, results, strict=True):
        for binary in binaries:
            assert binary["bytes"] and binary["shared"] <= SHARED_KIB[capability] * 1024, binary
            assert not binary["atomics"], binary  # so every run gives the same bits
            if binary["name"] in PRODUCTS and dtype == "bfloat16":
                assert binary["matrix_units"], binary
    return results


def assert_all_compile(cache, targets, jobs):
    for binaries in compile_and_check(cache, targets, jobs):
        assert {binary["name"] for binary in binaries} | NEED_FP8 == KERNELS


def test_every_kernel_for_sm_80_and_sm_90(tmp_path):
    phi = ["rms", "rotate", "linear: int8, a gated", "paged_attention: a chunk", "add_gumbel"]
    deepseek = ["linear: gelu_tanh", "rotate", "paged_attention: decode", "route", "mix"]
    jobs = [
        {"model": "phi35_vision", "wanted": [*phi, "nucleus"], "schemes": [["int8"]], "rows": [3]},
        {"model": "deepseek_vl2_small", "wanted": [*deepseek, "expanded"], "rows": [70]},
        {"model": "qwen3_vl_2b", "wanted": ["rotate", "segment"]},
        DELTA_NET,
        LORA,
    ]
    assert_all_compile(tmp_path, [(80, "bfloat16"), (90, "bfloat16")], jobs)


def test_the_code_of_a_decode_step_on_sm_90(tmp_path):
    """A pipelined load has several buffers, and is still in flight when the loop waits."""
    int4 = {"schemes": [["int4", 128]], "wanted": ["linear: int4 in groups of 128, split"]}
    fp8 = {"schemes": [["fp8", None, "fp8"]], "wanted": ["linear: fp8 with fp8 inputs, split"]}
    jobs = [
        {"model": "qwen3_vl_2b", "wanted": ["paged_attention: decode"]},
        {"model": "smolvlm", "rows": [3], **int4},
        {"model": "smolvlm", "rows": [70], **fp8},
    ]
    (binaries,) = compile_and_check(tmp_path, [(90, "bfloat16")], jobs)
    attention, int4_product, fp8_product = (b for b in binaries if b["name"] in PRODUCTS)
    for binary in (attention, int4_product, fp8_product):
        assert_pipelined(binary, tiles=2)  # keys and values, or inputs and weights
    assert fp8_product["fp8_units"] and {binary["name"] for binary in binaries} >= NEED_FP8


def assert_pipelined(binary, tiles):
    assert [copies >= 2 for copies, _, _ in binary["buffers"]] == [True] * tiles, binary
    assert binary["copies_in_flight"] and not binary["spilled_bytes"], binary


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("fp8_cache", [False, True])
def test_decode_attention_is_pipelined_at_every_head_size(tmp_path, capability, fp8_cache):
    tiles = {"smolvlm": 2, "phi35_vision": 4, "qwen3_5_4b": 2, "deepseek_vl2": 2 + fp8_cache}
    job = {"wanted": ["paged_attention: decode"], "fp8_cache": fp8_cache}
    jobs = [{"model": model, **job} for model in tiles]
    (binaries,) = compile_and_check(tmp_path, [(capability, "bfloat16")], jobs)
    attentions = [binary for binary in binaries if binary["name"] == "attention_kernel"]
    for binary, count in zip(attentions, tiles.values(), strict=True):
        assert_pipelined(binary, count)


@pytest.mark.slow
@pytest.mark.parametrize("target", [(75, "float16"), (80, "bfloat16"), (89, "bfloat16")], ids=str)
def test_every_scheme(tmp_path, target):
    schemes = [["int4", 128], ["int4", 16], ["int4"], ["int8", 32], ["fp8", 128]]
    schemes += [["fp8", None, "fp8"], ["fp8", 128, "fp8"]]
    job = {"model": "deepseek_vl2_tiny", "wanted": ["linear", "mix"], "schemes": schemes}
    (binaries,) = compile_and_check(tmp_path, [target], [job])
    assert any(binary["fp8_units"] for binary in binaries) == (target[0] >= 89)


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [(70, "float16"), (75, "float16"), (86, "float16"), (90, "float32"), (120, "bfloat16")],
    ids=str,
)
def test_the_self_check_for_other_cards_and_types(tmp_path, target):
    jobs = [
        {"model": "deepseek_vl2_tiny", "wanted": [], "schemes": [["int8"]]},
        {"model": "deepseek_vl2", "wanted": []},
        {"model": "qwen3_vl_2b", "wanted": ["rotate", "paged", "segment"], "windows": [4096]},
        {"model": "qwen3_5_4b", "wanted": ["rotate", "paged"], "fp8_cache": True},
        DELTA_NET,
        LORA,
    ]
    assert_all_compile(tmp_path, [target], jobs)


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("capability", [80, 90])
def test_whole_steps_of_every_published_model(tmp_path, capability):
    folders = [path.parent for path in SHARED.glob("*/published/**/config.json")]
    jobs = [{"folder": str(folder), "quantization": None} for folder in folders]
    for name in ("phi35_vision", "deepseek_vl2_small"):
        jobs.append({"folder": str(SHARED / name / "published"), "quantization": "int8"})
    jobs.append({"model": "qwen3_vl_2b", "wanted": ["rotate_packed", "segment"]})
    assert_all_compile(tmp_path, [(capability, "bfloat16")], [*jobs, DELTA_NET, LORA])
