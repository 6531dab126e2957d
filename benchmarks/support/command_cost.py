"""The time and memory that a command's own process takes, without Ray's processes."""

import contextlib
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import psutil

_SAMPLE_SECONDS = 0.1


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    stdout: str


def command_cost(command: list[str]) -> Cost:
    began = time.time()
    cpu_seconds = 0.0
    peak_bytes = 0
    with tempfile.TemporaryFile("w+") as stdout, psutil.Popen(command, stdout=stdout) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                times = process.cpu_times()
                cpu_seconds = times.user + times.system
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(_SAMPLE_SECONDS)
        if process.returncode:
            sys.exit(f"Failed: {subprocess.list2cmdline(command)}")
        stdout.seek(0)
        return Cost(time.time() - began, cpu_seconds, peak_bytes, stdout.read())
