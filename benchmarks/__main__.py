"""Runs the workloads on each engine in turn, and prints the best times, ratios and the limit."""

import argparse
import contextlib
import sys
import uuid
from pathlib import Path

from tqdm import tqdm

from benchmarks.support.limit import Limit
from benchmarks.support.results import LABELS, OURS, Results
from benchmarks.support.worker import Worker
from benchmarks.support.workloads import WORKLOADS
from foveate.workers.memory.machine import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--modes", nargs="+", choices=LABELS, default=["float32", "w8a8"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument(
        "--peers",
        nargs="*",
        default=["transformers"],
        metavar="[LABEL=]PEER",
        help="`transformers`, URLs of OpenAI endpoints, and folders of OpenVINO exports",
    )
    parser.add_argument("--openvino-python", default=sys.executable, help="one that has OpenVINO")
    parser.add_argument("--plot", type=Path, help="an image to write; it needs matplotlib")
    arguments = parser.parse_args()
    if arguments.plot:
        from benchmarks.support.plot import plot

    threads = arguments.threads
    limits = []
    engines = {LABELS[mode]: OURS[LABELS[mode]] for mode in arguments.modes}
    engines |= {peer.partition("=")[0]: peer.split("=", 1)[-1] for peer in arguments.peers}
    results = Results(list(engines), arguments.workloads)
    with contextlib.ExitStack() as stack:
        workers = {}
        for label, engine in engines.items():
            is_export = Path(engine, "openvino_language_model.xml").is_file()
            python = arguments.openvino_python if is_export else sys.executable
            workers[label] = stack.enter_context(Worker(engine, threads, python))
        for worker in workers.values():
            worker.run("latency", WORKLOADS["latency"].images(uuid.uuid4().hex))  # to warm it up
        for workload in tqdm(arguments.workloads * arguments.runs, "Rounds"):
            limits.append(Limit.measure(threads))
            # A server may remember an earlier benchmark's images.
            images = WORKLOADS[workload].images(uuid.uuid4().hex)
            for label, worker in workers.items():
                results.add(label, workload, worker.run(workload, images))
        peaks = {
            label: own.peak_bytes for label, own in workers.items() if "://" not in engines[label]
        }

    limit = Limit.best_of(limits)
    print(
        f"{threads} threads reach {limit.flop_rate / 1e9:.0f} GFLOP/s, "
        f"{limit.int8_rate / 1e9:.0f} GOP/s in int8 and {limit.byte_rate / 1e9:.1f} GB/s. "
        f"Seconds: best (worst) of {arguments.runs} runs.\n"
    )
    print(*results.table(limit, peaks), "", *results.rates(limit), sep="\n")
    if arguments.plot:
        plot(results, limit, arguments.plot)


if __name__ == "__main__":
    main()
