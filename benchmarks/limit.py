"""The least time that float32 arithmetic on 16-bit weights can take on this machine."""

import os
import platform
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workloads import Workload

# SmolVLM-256M, counted from its config.
FLOP_PER_TILE = 214e9
FLOP_PER_PROMPT_TOKEN = 0.21e9
FLOP_PER_NEW_TOKEN = 269e6  # two per weight of the decoder and its head
BYTES_PER_STEP = 269e6  # two per weight


@dataclass(frozen=True)
class Limit:
    flop_rate: float
    byte_rate: float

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
        return cls(max(own.flop_rate for own in limits), max(own.byte_rate for own in limits))

    def seconds(self, workload: Workload) -> float:
        prefill = workload.tiles * FLOP_PER_TILE + workload.prompt_tokens * FLOP_PER_PROMPT_TOKEN
        together = len(workload.questions) if workload.together else 1
        step = max(BYTES_PER_STEP / self.byte_rate, together * FLOP_PER_NEW_TOKEN / self.flop_rate)
        steps = len(workload.questions) // together * (workload.new_tokens - 1)
        return prefill / self.flop_rate + steps * step
