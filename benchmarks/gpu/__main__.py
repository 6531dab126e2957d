"""Tests the CUDA path on this machine's GPU, then times two real-size models with random weights.

It needs pytest and 9 GB of temporary disk, but no Ray, no download and no compiled extension.
"""

import argparse
import gc
import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.gpu.speed import IMAGE_SIZE, Speed, Work, bandwidth, time_foveate, time_transformers
from benchmarks.random_models import DEEPSEEK, PHI, RandomModel, bytes_per_token, save_weights
from foveate import ModelError
from foveate.workers.memory.devices import default_dtype

_ROOT = Path(__file__).parents[2]
# They run in parallel, since most of their time is single-core kernel compilation.
SUITES = {
    "kernels": ["tests/models/kernels/test_gpu_kernels.py", "-k", "not real_sizes"],
    "kernels at the real sizes": ["tests/models/kernels/test_gpu_kernels.py", "-k", "real_sizes"],
    "sampler": ["tests/workers/sampling/test_sampler.py"],
    "DeepSeek's reference cases": ["tests/e2e/test_gpu_path.py", "-k", "deepseek"],
    "the other reference cases": ["tests/e2e/test_gpu_path.py", "-k", "not deepseek"],
}


class WarningRecorder(logging.Handler):
    """An engine that falls back to a reference kernel still answers, but fails this check."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.raised: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        print(message, file=sys.stderr)
        if "SELF-CHECK FAILED" in message or "without CUDA graphs" in message:
            self.raised.append(message)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", choices=["tests", "speed"])
    only = parser.parse_args().only
    began = time.monotonic()
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU. Without one, `pytest` runs the kernels in an interpreter.")
    device = torch.device("cuda:0")
    warnings = WarningRecorder()
    logging.getLogger("foveate").addHandler(warnings)
    packages = (f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    print(torch.cuda.get_device_name(device), *packages, sep=", ", flush=True)
    failed = [] if only == "speed" else run_tests(SUITES)
    if only != "tests":
        for line in speed_table([PHI, DEEPSEEK], Work(), device):
            print(line, flush=True)
    print(f"\nIn all: {time.monotonic() - began:.0f} s.")
    if faults := failed + warnings.raised:
        sys.exit("FAILED: " + "; ".join(faults))
    print("Passed.")


def run_tests(suites: dict[str, list[str]]) -> list[str]:
    """Returns the names of the test groups that failed."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        runs = {}
        for number, (name, arguments) in enumerate(suites.items()):
            log = Path(folder, f"{number}.log")
            own = f"--basetemp={folder}/{number}"
            with log.open("w") as out:
                options = {"cwd": _ROOT, "stdout": out, "stderr": subprocess.STDOUT}
                runs[name] = log, subprocess.Popen([*command, own, *arguments], **options)
        for name, (log, process) in runs.items():
            if process.wait():
                failed.append(name)
            lines = log.read_text().strip().splitlines()
            print(f"{name}:", "\n".join(lines if process.returncode else lines[-1:]), flush=True)
    return failed


def speed_table(models: Sequence[RandomModel], work: Work, device: torch.device) -> Iterator[str]:
    rate = bandwidth(device)
    yield (
        f"\nA copy moves {rate / 1e9:.0f} GB/s. Images are {IMAGE_SIZE[0]}x{IMAGE_SIZE[1]}. Images "
        f"per second are for {work.images} at once, with {work.tokens_per_image} new tokens each.\n"
    )
    yield "| Model | Engine | First token | Tokens/s | Of the limit | Images/s |"
    yield "|---" * 6 + "|"
    for model in models:
        with tempfile.TemporaryDirectory() as folder:
            yield from _rows(model, Path(folder), work, device, rate)


def _rows(
    model: RandomModel, folder: Path, work: Work, device: torch.device, rate: float
) -> Iterator[str]:
    config = model.save_config(folder)
    dtype = default_dtype(device)
    shape = None
    save_weights(config, folder, device)

    def row(engine: str, speed: Speed, tokens: int, int8: bool = False) -> str:
        context = tokens + work.new_tokens / 2
        size = dtype.itemsize
        limit = rate / bytes_per_token(config, context, 1 if int8 else size, size)
        return (
            f"| {model.name} | {engine} | {speed.first_token_seconds * 1000:.0f} ms, after "
            f"{tokens} tokens | {speed.tokens_per_second:.0f} | "
            f"{speed.tokens_per_second / limit:.0%} of {limit:.0f} | "
            f"{speed.images_per_second:.1f} |"
        )

    for engine, quantization in (("Foveate", None), ("Foveate, int8", "int8")):
        _free_memory()
        try:
            speed, shape = time_foveate(
                folder, model.prompt, work, device=str(device), quantization=quantization
            )
            yield row(engine, speed, shape.tokens, quantization is not None)
        except ModelError as error:
            if "does not fit" not in str(error):
                raise
            yield f"| {model.name} | {engine} | does not fit | | | |"
    if not model.has_peer:
        yield f"| {model.name} | transformers | has no such architecture | | | |"
    elif shape:
        _free_memory()
        try:
            speed = time_transformers(config, shape, work, device, dtype)
            yield row("transformers", speed, shape.tokens)
        except torch.OutOfMemoryError:
            yield f"| {model.name} | transformers | does not fit | | | |"


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
