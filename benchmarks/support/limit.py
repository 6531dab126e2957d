"""The least time on this machine: for float32 arithmetic on 16-bit weights, and for 8 bits."""

import os
import platform
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from benchmarks.support.workloads import Workload

# SmolVLM-256M, counted from its config.
FLOP_PER_TILE = 214e9
FLOP_PER_PROMPT_TOKEN = 0.21e9
FLOP_PER_NEW_TOKEN = 269e6  # two per weight of the decoder and its head
BYTES_PER_STEP = 269e6  # two per weight


@dataclass(frozen=True)
class Limit:
    flop_rate: float
    byte_rate: float
    int8_rate: float = 0  # operations a second, or 0 without instructions for them

    @classmethod
    def measure(cls, threads: int) -> "Limit":
        native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder, "limit")
            source = Path(__file__).with_suffix(".c")
            flags = ["-O2", native, "-ffp-contract=fast", "-pthread"]
            subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", program], check=True)
            printed = subprocess.check_output([program, str(threads)], text=True)
        return cls(*map(float, printed.split()))

    @classmethod
    def best_of(cls, limits: Sequence["Limit"]) -> "Limit":
        """Other load on the machine can only lower a measurement."""
        return cls(*map(max, zip(*map(astuple, limits), strict=True)))

    def rate(self, int8: bool) -> float:
        return max(self.flop_rate, self.int8_rate if int8 else 0)

    def seconds(self, workload: Workload, int8: bool = False) -> float:
        rate = self.rate(int8)
        step_bytes = BYTES_PER_STEP / 2 if int8 else BYTES_PER_STEP
        prefill = workload.tiles * FLOP_PER_TILE + workload.prompt_tokens * FLOP_PER_PROMPT_TOKEN
        together = len(workload.questions) if workload.together else 1
        step = max(step_bytes / self.byte_rate, together * FLOP_PER_NEW_TOKEN / rate)
        steps = len(workload.questions) // together * (workload.new_tokens - 1)
        return prefill / rate + steps * step
