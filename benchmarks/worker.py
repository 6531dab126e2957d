"""What runs inside an engine's own process."""

import resource
import sys
import time

from benchmarks.engines import ENGINES, Contender
from benchmarks.workloads import DESCRIBE, WORKLOADS, photograph

_engine: Contender


def start(name: str, threads: int) -> float:
    """Loads the engine and warms it up. Returns the seconds that loading took, imports included."""
    global _engine
    began = time.perf_counter()
    _engine = ENGINES[name](threads)
    seconds = time.perf_counter() - began
    _engine.answer([photograph((512, 512), "warm-up")], [DESCRIBE], 8, False)
    return seconds


def run_workload(name: str, run: int) -> tuple[float, list[list[int]]]:
    workload = WORKLOADS[name]
    images, questions = workload.images(f"{name}:{run}"), list(workload.questions)
    size = len(questions) if workload.together else 1
    answers = []
    began = time.perf_counter()
    for first in range(0, len(questions), size):
        own = slice(first, first + size)
        answers += _engine.answer(images[own], questions[own], workload.new_tokens, workload.split)
    seconds = time.perf_counter() - began
    if any(len(answer) != workload.new_tokens for answer in answers):
        raise RuntimeError(f"An answer of {name} is not {workload.new_tokens} tokens long.")
    return seconds, answers


def peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
