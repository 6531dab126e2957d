"""The host's benchmarks run at a tiny size. No test checks a timing."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def table(request, module, *flags):
    command = [sys.executable, "-m", module, *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=request.config.rootpath)
    assert done.returncode == 0, done.stderr
    return [line.strip("| ").split(" | ") for line in done.stdout.splitlines()[4:]]


def test_the_simulated_gpu(request, tiny):
    sizes = ("--answers", 8, "--images", 40, "--tokens", 60, "--size", 64, 48)
    rows = table(request, "benchmarks.simulated_gpu", "--model", tiny, *sizes)
    assert [row[0] for row in rows] == ["offline", "batch", "server"]
    for _, busy, answers, *_ in rows:
        assert 0 < float(busy.rstrip("%")) <= 100
        assert 0 < int(answers) <= 8
    assert len(rows[-1][5].split(", ")) == 2  # the gaps


def test_a_steps_message_is_no_larger_for_long_sequences(request, tiny):
    flags = ("--model", tiny, "--lengths", 300, 450, "--turns", 1, "--requests", "penalties")
    short, long = table(request, "benchmarks.overhead", *flags)
    assert abs(int(long[4]) - int(short[4])) <= 1
