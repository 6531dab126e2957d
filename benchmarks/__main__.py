"""Runs the workloads on each engine in turn, and prints the best times, ratios and the limit."""

import argparse
import contextlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from benchmarks.engines import ENGINES
from benchmarks.limit import Limit
from benchmarks.worker import peak_memory, run_workload, start
from benchmarks.workloads import WORKLOADS
from foveate.workers.machine import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()

    limit = Limit.measure(arguments.threads)
    print(
        f"{arguments.threads} threads reach {limit.flop_rate / 1e9:.0f} GFLOP/s and "
        f"{limit.byte_rate / 1e9:.0f} GB/s. Seconds: best (worst) of {arguments.runs} runs.\n"
    )
    with contextlib.ExitStack() as stack:
        # A process each, so that neither's threads or memory count against the other.
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in ENGINES}
        starts = {
            name: worker.submit(start, name, arguments.threads).result()
            for name, worker in workers.items()
        }
        print("| Workload | Foveate | transformers | Ratio | Limit | Of the limit | Same tokens |")
        print("|---" * 7 + "|")
        for workload in arguments.workloads:
            _compare(workload, workers, arguments.runs, limit.seconds(WORKLOADS[workload]))
        print()
        for name, worker in workers.items():
            peak = worker.submit(peak_memory).result() / 1e9
            print(f"{name}: started in {starts[name]:.1f} s, peak memory {peak:.2f} GB")


def _compare(
    workload: str, workers: dict[str, ProcessPoolExecutor], runs: int, least: float
) -> None:
    times: dict[str, list[float]] = {name: [] for name in workers}
    same = total = 0
    for run in range(runs):
        answers = {}
        for name, worker in workers.items():
            seconds, answers[name] = worker.submit(run_workload, workload, run).result()
            times[name].append(seconds)
        same += sum(a == b for a, b in zip(*answers.values(), strict=True))
        total += len(answers["foveate"])
    best = min(times["foveate"])
    spreads = " | ".join(f"{min(own):.2f} ({max(own):.2f})" for own in times.values())
    print(
        f"| `{workload}` | {spreads} | {min(times['transformers']) / best:.2f} | {least:.2f} "
        f"| {least / best:.0%} | {same} of {total} |",
        flush=True,
    )


if __name__ == "__main__":
    main()
