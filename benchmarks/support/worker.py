"""An engine in a process of its own, so that other engines' threads and memory do not count."""

import resource
import socket
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Self

from PIL import Image

from benchmarks.support.engines import DifferentTiling, Engine, start_engine
from benchmarks.support.workloads import DESCRIBE, WORKLOADS, Workload, photograph


class Run(NamedTuple):
    seconds: float
    answers: list[list[int]]
    tower_seconds: float


def warm_up(engine: Engine) -> None:
    engine.answer([engine.prepare(photograph((512, 64), "warm-up"))], [DESCRIBE], 8, False)


def measure(engine: Engine, workload: Workload, photographs: list[Image.Image]) -> Run:
    images = list(map(engine.prepare, photographs))
    questions = list(workload.questions)
    size = len(questions) if workload.together else 1
    answers = []
    in_tower = engine.tower_seconds()
    began = time.perf_counter()
    for first in range(0, len(questions), size):
        own = slice(first, first + size)
        answers += engine.answer(images[own], questions[own], workload.new_tokens, workload.split)
    seconds = time.perf_counter() - began
    if any(len(answer) != workload.new_tokens for answer in answers):
        raise RuntimeError(f"An answer is not {workload.new_tokens} tokens long.")
    return Run(seconds, answers, engine.tower_seconds() - in_tower)


def peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class Worker:
    def __init__(self, engine: str, threads: int, python: str = sys.executable) -> None:
        ours, theirs = socket.socketpair()
        command = [python, "-m", __name__, engine, str(threads), str(theirs.fileno())]
        with theirs:
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        self._engine = engine
        self._connection = Connection(ours.detach())
        self.peak_bytes = 0

    def run(self, workload: str, images: list[Image.Image]) -> Run | None:
        """Returns None if the engine tiles the images differently."""
        try:
            self._connection.send((workload, images))
            fields, self.peak_bytes = self._connection.recv()
        except (EOFError, OSError):
            sys.exit(f"{self._engine} failed: its error is above.")
        return fields and Run(*fields)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._process.kill()
        self._process.wait()


def _serve(engine: Engine, connection: Connection) -> None:
    while True:
        workload, images = connection.recv()
        try:
            fields = tuple(measure(engine, WORKLOADS[workload], images))
        except DifferentTiling:
            fields = None
        connection.send((fields, peak_memory()))


if __name__ == "__main__":
    _serve(start_engine(sys.argv[1], int(sys.argv[2])), Connection(int(sys.argv[3])))
