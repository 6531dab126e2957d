"""What runs inside an engine's own process."""

import resource
import sys
import time

from benchmarks.engines import ENGINES, Contender, Endpoint
from benchmarks.workloads import DESCRIBE, WORKLOADS, photograph

_engine: Contender
_is_warm = False


def start(name: str, threads: int) -> float:
    """Loads an engine, by its name or URL. Returns the seconds that took, imports included."""
    global _engine
    began = time.perf_counter()
    _engine = ENGINES[name](threads) if name in ENGINES else Endpoint(name)
    return time.perf_counter() - began


def run_workload(name: str, run: str) -> tuple[float, list[list[int]]]:
    global _is_warm
    if not _is_warm:
        warm_up(_engine, WORKLOADS[name].split)
        _is_warm = True
    return measure(_engine, name, run)


def warm_up(engine: Contender, split: bool = False) -> None:
    engine.answer([engine.prepare(photograph((512, 64), "warm-up"))], [DESCRIBE], 8, split)


def measure(engine: Contender, name: str, run: str) -> tuple[float, list[list[int]]]:
    workload = WORKLOADS[name]
    images = [engine.prepare(image) for image in workload.images(f"{name}:{run}")]
    questions = list(workload.questions)
    size = len(questions) if workload.together else 1
    answers = []
    began = time.perf_counter()
    for first in range(0, len(questions), size):
        own = slice(first, first + size)
        answers += engine.answer(images[own], questions[own], workload.new_tokens, workload.split)
    seconds = time.perf_counter() - began
    if any(len(answer) != workload.new_tokens for answer in answers):
        raise RuntimeError(f"An answer of {name} is not {workload.new_tokens} tokens long.")
    return seconds, answers


def peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
