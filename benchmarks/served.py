"""Compares `foveate serve` with `LLM` on the workloads, in pairs of runs.

Both get the same image files. The server's processes are suspended for `LLM`'s runs, since even an
idle Ray would slow it.
"""

import argparse
import contextlib
import time
from collections.abc import Iterator
from statistics import median

import psutil
from PIL import Image

from benchmarks.support.client import data_url
from benchmarks.support.cpu_profile import cpu_profile
from benchmarks.support.engines import MODEL, Endpoint, Foveate
from benchmarks.support.server import running_server
from benchmarks.support.worker import measure, warm_up
from benchmarks.support.workloads import WORKLOADS
from foveate.workers.memory.machine import usable_cores


class Offline(Foveate):
    def __init__(self, threads: int, file_format: str) -> None:
        super().__init__(threads)
        self._file_format = file_format

    def prepare(self, image: Image.Image) -> str:
        return data_url(image, self._file_format)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.served", description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=["latency", "throughput"]
    )
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--format", choices=("JPEG", "PNG"), default="JPEG")
    parser.add_argument("--profile", action="store_true", help="The server's CPU time by thread.")
    arguments = parser.parse_args()

    offline = Offline(arguments.threads, arguments.format)
    with running_server(MODEL, arguments.threads) as port:
        url = f"http://127.0.0.1:{port}/v1"
        ways = {
            way: Endpoint(url, way == "streamed", arguments.format) for way in ("whole", "streamed")
        }
        for engine in (offline, *ways.values()):
            warm_up(engine)
        print(f"Seconds: median (best) of {arguments.runs} runs.\n")
        print("| Workload | Answers | `LLM` | Served | Median of the pairs | Same tokens |")
        print("|---" * 6 + "|")
        for workload in arguments.workloads:
            for way, served in ways.items():
                seeds = [f"{way}:{run}" for run in range(arguments.runs)]
                print(f"| `{workload}` | {way} | {_compare(offline, served, workload, seeds)} |")
                if arguments.profile:
                    work = WORKLOADS[workload], WORKLOADS[workload].images(f"{way}:{workload}")
                    with cpu_profile(title=f"{workload}, {way}."):
                        measure(served, *work)


def _compare(offline: Foveate, served: Endpoint, workload: str, seeds: list[str]) -> str:
    own = []
    theirs = []
    same = []
    for seed in seeds:
        work = WORKLOADS[workload], WORKLOADS[workload].images(f"{workload}:{seed}")
        with _suspended():
            seconds, expected, _ = measure(offline, *work)
        own.append(seconds)
        seconds, answers, _ = measure(served, *work)
        theirs.append(seconds)
        same += [a == b for a, b in zip(expected, answers, strict=True)]
    longer = median(b / a - 1 for a, b in zip(own, theirs, strict=True))
    spreads = " | ".join(f"{median(times):.2f} ({min(times):.2f})" for times in (own, theirs))
    return f"{spreads} | {longer:+.1%} | {sum(same)} of {len(same)}"


@contextlib.contextmanager
def _suspended() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
                stack.callback(process.resume)
        yield
    time.sleep(1)  # for Ray's timers to catch up


if __name__ == "__main__":
    main()
