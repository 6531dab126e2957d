"""The C++ kernels' tests again, on a build with AddressSanitizer and UBSan."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib

import pytest

from tests.support.clusters import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++"),
]
SUITES = [
    "models/kernels/test_cpu_kernels.py",
    "models/kernels/test_cpu_quantized.py",
    "models/kernels/test_int8.py",
    "processors/media/test_resize.py",
]
# The sanitizer cannot see where a tensor ends within a mapping, so each is allocated separately.
PRELUDE = """
import importlib.util, sys
from foveate.models import kernels
from foveate.models.kernels.cpu.memory import Arena

spec = importlib.util.spec_from_file_location("foveate.models.kernels._cpu", sys.argv[1])
sys.modules[spec.name] = kernels._cpu = importlib.util.module_from_spec(spec)
Arena.take = lambda self, size: memoryview(bytearray(size))
"""


@pytest.fixture(scope="module")
def run_sanitized(tmp_path_factory):
    library = tmp_path_factory.mktemp("sanitized") / "_cpu.so"
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    (extension,) = settings["tool"]["setuptools"]["ext-modules"]
    flags = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fPIC"]
    flags += ["-shared", f"-I{sysconfig.get_path('include')}", "-o", library]
    command = ["g++", *extension["extra-compile-args"], *flags, *extension["sources"]]
    subprocess.run(command, cwd=ROOT, check=True)
    runtimes = (
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    environment = os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python and torch keep memory to the end
        "PYTHONMALLOC": "malloc",
    }

    def run(program):
        command = [sys.executable, "-c", PRELUDE + program, library]
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    return run


def test_the_kernels_pass(run_sanitized):
    arguments = ["-q", "-s", *(f"tests/{suite}" for suite in SUITES)]
    done = run_sanitized(f"import pytest; sys.exit(pytest.main({arguments}))")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]


def test_a_read_past_the_end_is_caught(run_sanitized):
    done = run_sanitized(
        "import torch; from foveate.models.kernels.cpu import ops as cpu\n"
        "cpu.address = lambda tensor, *_: tensor.data_ptr()\n"
        "cpu.CpuKernels(1).rms_norm(torch.ones(1, 64), torch.ones(63), 1.0)"
    )
    assert "ERROR: AddressSanitizer" in done.stderr and "norm_row" in done.stderr
