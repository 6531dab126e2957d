"""Runs the C++ kernels for processors that are not at hand: on models of x86, or under qemu."""

import ctypes
import platform
import shutil
import struct
import subprocess
import tomllib
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from foveate.models.kernels.cpu import ops
from tests.support.clusters import ROOT

HERE = Path(__file__).parent
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1")


def build_x86_model(folder, *flags):
    if platform.machine() != "x86_64" or "avx2" not in ops.instruction_sets():
        pytest.skip("the models of x86 instructions need a processor with AVX2")
    model = ["-include", HERE / "x86_model.h", "-mavx2", "-mfma", "-mf16c", "-Wno-psabi"]
    return _build("g++", folder, [*model, "-O1", *flags])


def build_for_arm(folder):
    """With the flags of a real build. The command still needs its emulator in front."""
    if not shutil.which("qemu-aarch64"):
        pytest.skip("needs qemu-aarch64, from qemu-user")
    return _build("aarch64-linux-gnu-g++", folder, ["-static"])


def _build(compiler, folder, flags):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    (extension,) = settings["tool"]["setuptools"]["ext-modules"]
    sources = [ROOT / path for path in extension["sources"] if not path.endswith("module.cpp")]
    command = [compiler, *extension["extra-compile-args"], *flags, f"-I{sources[0].parent}"]

    def compile_one(source):
        target = folder / f"{source.stem}.o"
        subprocess.run([*command, "-c", source, "-o", target], check=True)
        return target

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compile_one, [*sources, HERE / "bridge.cpp"]))
    subprocess.run([*command, *objects, "-o", folder / "bridge"], check=True)
    return folder / "bridge"


class Bridge:
    """Stands for the extension. Each call's tensors are copied to bridge.cpp and back."""

    def __init__(self, process):
        self._process = process
        sets = (entry.split(",") for entry in process.stdout.readline().decode().split())
        self._sets = [(name, *map(int, numbers)) for name, *numbers in sets]
        self.storages = weakref.WeakValueDictionary()  # by each address that was taken in them

    def instruction_sets(self):
        return self._sets

    def run(self, instruction_set, threads, calls):
        for call in calls:
            self._run(instruction_set, threads, call)

    def _run(self, instruction_set, threads, call):
        blocks = []
        fields = []
        for value in call:
            if isinstance(value, float):
                fields.append(struct.pack("qd", -2, value))
            elif value and (storage := self.storages.get(value)) is not None:
                block = (storage.data_ptr(), storage.nbytes())
                blocks += [] if block in blocks else [block]
                fields.append(struct.pack("qq", blocks.index(block), value - storage.data_ptr()))
            else:
                fields.append(struct.pack("qq", -1, value))
        request = [struct.pack("4q", instruction_set, threads, len(blocks), len(fields))]
        request += [struct.pack("q", size) + ctypes.string_at(at, size) for at, size in blocks]
        self._process.stdin.write(b"".join(request + fields))
        self._process.stdin.flush()
        problem = self._process.stdout.readline()
        assert problem, f"the kernel's process ended with status {self._process.wait()}"
        for at, size in blocks:
            ctypes.memmove(at, self._process.stdout.read(size), size)
        if problem.strip():
            raise ValueError(problem.decode().strip())


@contextmanager
def kernels_from(*command, env=None):
    """In here, `CpuKernels` runs its kernels in this command's process."""
    data_ptr = torch.Tensor.data_ptr

    def noted_data_ptr(tensor):
        bridge.storages[data_ptr(tensor)] = tensor.untyped_storage()
        return data_ptr(tensor)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, **pipes) as process:
        bridge = Bridge(process)
        with (
            mock.patch.object(ops, "_cpu", bridge),
            mock.patch.object(torch.Tensor, "data_ptr", noted_data_ptr),
        ):
            yield
