"""Compiles the Triton kernels to machine code for given GPU targets, without a GPU.

Run it as a subprocess, since a process either interprets or compiles Triton. It prints JSON.
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import KernelInterface

from foveate.models.families.loader import read_model_config
from foveate.models.kernels.cases.suite import CaseInputs, kernel_cases
from foveate.models.kernels.quantized import Scheme
from foveate.models.loading.checkpoint import Checkpoint
from foveate.workers.sampling import sampler
from tests.support.dry_run import META, meta_runner, typical_steps
from tests.support.gpu import REAL_SIZES, gpu_kernels


class FakeDriver:
    """The driver methods that Triton calls before it compiles."""

    def __init__(self, capability):
        self._capability = capability

    def get_current_device(self):
        return self._capability  # gives each target a separate kernel cache

    def get_current_stream(self, _device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self._capability, 32)


def run_cases(kernels, model, wanted, schemes=(), **changes):
    schemes = frozenset(Scheme(*fields) for fields in schemes)
    sizes = replace(REAL_SIZES[model], schemes=schemes, **changes)
    for case in kernel_cases(sizes):
        if not wanted or any(f"{case.kernel}: {case.label}".startswith(w) for w in wanted):
            with contextlib.suppress(NotImplementedError):  # the case read a meta tensor's values
                case.run(CaseInputs(kernels, kernels.dtype), sizes)


def run_steps(kernels, folder, quantization):
    config = read_model_config(Checkpoint(Path(folder)))
    runner = meta_runner(config, kernels, quantization, files_device="meta")
    with mock.patch.object(sampler, "DeviceToHostCopy"):  # a meta tensor has no values to copy
        for step in typical_steps(config):
            runner.launch(step)


def _buffers(ttgir):
    """The [copies, rows, columns] of each pipelined tile in shared memory."""
    shapes = re.findall(r"local_alloc +: \(\) -> !ttg\.memdesc<(\d+)x(\d+)x(\d+)x", ttgir)
    return [list(map(int, shape)) for shape in shapes]


def _spilled_bytes(cubin):
    """Of each thread's registers, to its stack."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def compile_for(capability, dtype, jobs):
    compiled = {}

    def launcher(kernel, grid):
        def launch(*args, **kwargs):
            binary = kernel.warmup(*args, grid=grid, **kwargs)
            ptx = binary.asm["ptx"]
            waits = re.findall(r"cp\.async\.wait_group\s+(\d+)", ptx)
            compiled[binary.hash] = {
                "name": binary.name,
                "shared": binary.metadata.shared,
                "bytes": len(binary.asm["cubin"]),
                "matrix_units": "mma" in ptx,
                "fp8_units": bool(re.search(r"mma\S*\.e4m3\.e4m3", ptx)),
                "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
                "copies_in_flight": max(map(int, waits), default=0),
                "buffers": _buffers(binary.asm["ttgir"]),
                "spilled_bytes": _spilled_bytes(binary.asm["cubin"]),
            }

        return launch

    KernelInterface.__getitem__ = launcher
    triton.runtime.driver.set_active(FakeDriver(capability))
    kernels = gpu_kernels(getattr(torch, dtype), 108, capability, META)
    for job in jobs:
        (run_steps if "folder" in job else run_cases)(kernels, **job)
    return list(compiled.values())


if __name__ == "__main__":
    targets, jobs = json.loads(sys.argv[1])
    print(json.dumps([compile_for(capability, dtype, jobs) for capability, dtype in targets]))
