"""The host's time for a decode step on a GPU: scheduling, inputs, sampling and detokenizing.

The engine's loop runs with no model, and its tensors are on torch's meta device. Each operation on
them counts as a kernel launch of a fixed time. The model's own graph launch is not included.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from benchmarks.support.engines import MODEL
from benchmarks.support.step_timer import REQUESTS, RUNNING

Timer = Callable[[str, int], dict[str, float]]


@contextlib.contextmanager
def step_timer(checkout: Path, model: str) -> Iterator[Timer]:
    """A process that times the engine of that checkout."""
    command = [sys.executable, "-P", str(Path(__file__).parent / "support/step_timer.py"), model]
    env = os.environ | {"PYTHONPATH": str(checkout.resolve()), "OMP_NUM_THREADS": "1"}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, text=True) as process:

        def take_turn(requests: str, length: int) -> dict[str, float]:
            print(json.dumps([requests, length]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline() or sys.exit(f"{checkout} failed."))

        yield take_turn


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--release", type=Path, help="A checkout of dc6f1cd, to compare with.")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--requests", nargs="+", choices=REQUESTS, default=list(REQUESTS))
    parser.add_argument("--lengths", type=int, nargs="+", default=[64, 800, 2500, 4000])
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    checkouts = [Path(__file__).parent.parent, *filter(None, [arguments.release])]
    columns = ["Requests", "Tokens in each", "ms a step", "Launches", "kB to a rank"]
    columns += ["dc6f1cd, ms", "Its kB", "Ratio of the times"] if arguments.release else []
    print(f"{RUNNING} running. Times are CPU times: median (best) of {arguments.turns} turns.\n")
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    with contextlib.ExitStack() as stack:
        timers = [stack.enter_context(step_timer(path, arguments.model)) for path in checkouts]
        for requests in arguments.requests:
            for length in arguments.lengths:
                # They alternate, so that a slowdown of the machine affects both.
                turns = [
                    [take(requests, length) for take in timers] for _ in range(arguments.turns)
                ]
                print(f"| {requests} | {length:,} |", " | ".join(_cells(turns)), "|", flush=True)


def _cells(turns: list[list[dict[str, float]]]) -> list[str]:
    times = [[turn["ms"] for turn in own] for own in zip(*turns, strict=True)]
    spreads = [f"{median(own):.2f} ({min(own):.2f})" for own in times]
    sizes = [f"{last['bytes'] / 1e3:,.0f}" for last in turns[-1]]
    cells = [spreads[0], f"{turns[-1][0]['launches']:.0f}", sizes[0]]
    if len(times) > 1:
        cells += [spreads[1], sizes[1], f"{median(times[0]) / median(times[1]):.3f}"]
    return cells


if __name__ == "__main__":
    main()
