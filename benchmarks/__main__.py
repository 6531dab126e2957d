"""Runs the workloads on each engine in turn, and prints the best times, ratios and the limit."""

import argparse
import contextlib
import multiprocessing
import uuid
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
    parser.add_argument(
        "--peers",
        nargs="+",
        default=["transformers"],
        help="`transformers`, and URLs of OpenAI endpoints that serve the same model",
    )
    arguments = parser.parse_args()

    threads, limits, comparisons = arguments.threads, [], {}
    names = ["foveate", *arguments.peers]
    with contextlib.ExitStack() as stack:
        # A process each, so that neither's threads or memory count against the other.
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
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
    print("| Workload | Foveate | Of the limit | Peer | Its time | Ratio | Same tokens |")
    print("|---" * 7 + "|")
    for workload, (times, answers) in comparisons.items():
        best, least = min(times["foveate"]), limit.seconds(WORKLOADS[workload])
        for peer in arguments.peers:
            pairs = list(zip(answers["foveate"], answers[peer], strict=True))
            same = f"{sum(a == b for a, b in pairs)} of {len(pairs)}"
            print(
                f"| `{workload}` | {_spread(times['foveate'])} | {least / best:.0%} | {peer} "
                f"| {_spread(times[peer])} | {min(times[peer]) / best:.2f} "
                f"| {'not given' if -1 in answers[peer][0] else same} |"
            )
    print()
    for name in filter(ENGINES.get, workers):
        print(f"{name}: started in {starts[name]:.1f} s, peak memory {peaks[name] / 1e9:.2f} GB")


def _spread(times: list[float]) -> str:
    return f"{min(times):.2f} ({max(times):.2f})"


def _compare(
    workload: str, workers: dict[str, ProcessPoolExecutor], runs: int
) -> tuple[dict[str, list[float]], dict[str, list[list[int]]]]:
    """Each engine's times and answers."""
    times: dict[str, list[float]] = {name: [] for name in workers}
    answers: dict[str, list[list[int]]] = {name: [] for name in workers}
    for _ in range(runs):
        seed = uuid.uuid4().hex  # a server may remember an earlier benchmark's images
        for name, worker in workers.items():
            seconds, own = worker.submit(run_workload, workload, seed).result()
            times[name].append(seconds)
            answers[name] += own
    return times, answers


if __name__ == "__main__":
    main()
