"""Runs the workloads on each engine in turn, and prints the best times, ratios and the limit."""

import argparse
import contextlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from tqdm import tqdm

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

    threads, limits, comparisons = arguments.threads, [], {}
    with contextlib.ExitStack() as stack:
        # A process each, so that neither's threads or memory count against the other.
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in ENGINES}
        starts = {name: own.submit(start, name, threads).result() for name, own in workers.items()}
        for workload in tqdm(arguments.workloads, "Workloads"):
            limits.append(Limit.measure(threads))
            comparisons[workload] = _compare(workload, workers, arguments.runs)
        peaks = {name: own.submit(peak_memory).result() for name, own in workers.items()}

    limit = Limit.best_of([*limits, Limit.measure(threads)])
    print(
        f"{threads} threads reach {limit.flop_rate / 1e9:.0f} GFLOP/s and "
        f"{limit.byte_rate / 1e9:.0f} GB/s. Seconds: best (worst) of {arguments.runs} runs.\n"
    )
    print("| Workload | Foveate | transformers | Ratio | Limit | Of the limit | Same tokens |")
    print("|---" * 7 + "|")
    for workload, (times, same) in comparisons.items():
        best, least = min(times["foveate"]), limit.seconds(WORKLOADS[workload])
        spreads = " | ".join(f"{min(own):.2f} ({max(own):.2f})" for own in times.values())
        print(
            f"| `{workload}` | {spreads} | {min(times['transformers']) / best:.2f} | {least:.2f} "
            f"| {least / best:.0%} | {sum(same)} of {len(same)} |"
        )
    print()
    for name in workers:
        print(f"{name}: started in {starts[name]:.1f} s, peak memory {peaks[name] / 1e9:.2f} GB")


def _compare(
    workload: str, workers: dict[str, ProcessPoolExecutor], runs: int
) -> tuple[dict[str, list[float]], list[bool]]:
    """Each engine's times, and for each answer whether both gave the same tokens."""
    times: dict[str, list[float]] = {name: [] for name in workers}
    same = []
    for run in range(runs):
        answers = {}
        for name, worker in workers.items():
            seconds, answers[name] = worker.submit(run_workload, workload, run).result()
            times[name].append(seconds)
        same += [a == b for a, b in zip(*answers.values(), strict=True)]
    return times, same


if __name__ == "__main__":
    main()
