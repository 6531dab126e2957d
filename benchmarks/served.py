"""Compares `foveate serve` with `LLM` on the workloads, in turns.

The server is stopped for `LLM`'s turns, since even an idle Ray would slow it.
"""

import argparse
import contextlib
import socket
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator

from benchmarks.engines import MODEL, Endpoint, Foveate
from benchmarks.worker import measure, warm_up
from benchmarks.workloads import WORKLOADS
from foveate.workers.machine import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.served", description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=["latency", "throughput"]
    )
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()

    offline, times, answers = Foveate(arguments.threads), defaultdict(list), defaultdict(list)
    for turn in range(arguments.turns):
        for name in ("LLM", "served"):
            with contextlib.ExitStack() as stack:
                is_served = name == "served"
                url = stack.enter_context(_server(arguments.threads)) if is_served else None
                engine = Endpoint(url) if url else offline
                warm_up(engine)
                for workload in arguments.workloads:
                    for run in range(1 if WORKLOADS[workload].together else 5):
                        seconds, tokens = measure(engine, workload, f"{turn}:{run}")
                        times[workload, name].append(seconds)
                        answers[workload, name] += tokens

    print(f"Seconds: best (median), over {arguments.turns} turns.\n")
    print("| Workload | `LLM` | Served, streaming | Longer by | Same tokens |\n" + "|---" * 5 + "|")
    for workload in arguments.workloads:
        own, served = (sorted(times[workload, name]) for name in ("LLM", "served"))
        middle = len(own) // 2
        pairs = list(zip(answers[workload, "LLM"], answers[workload, "served"], strict=True))
        print(
            f"| `{workload}` | {own[0]:.2f} ({own[middle]:.2f}) "
            f"| {served[0]:.2f} ({served[middle]:.2f}) "
            f"| {served[0] / own[0] - 1:.1%} ({served[middle] / own[middle] - 1:.1%}) "
            f"| {sum(a == b for a, b in pairs)} of {len(pairs)} |"
        )


@contextlib.contextmanager
def _server(threads: int) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    flags = ["--port", str(port), "--device", "cpu", "--num-threads", str(threads)]
    command = [sys.executable, "-m", "foveate", "serve", MODEL, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not any(line.startswith("Serving at") for line in process.stdout or ()):
                sys.exit("The server did not start.")
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()
            process.communicate()


if __name__ == "__main__":
    main()
