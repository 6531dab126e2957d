"""How busy the host keeps a simulated GPU, whose every step takes the same time.

The answers are as long as makes a full batch need new images at the rate that one core prepares
them. The time counts from when the batch has first been filled until the last image starts.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.simulated_gpu.entry_points import ENTRY_POINTS, Gap, Job, chat
from benchmarks.simulated_gpu.executor import LOG_VARIABLE, STEP_VARIABLE
from benchmarks.support.engines import MODEL
from benchmarks.support.workloads import noisy_jpeg
from foveate.models.files import resolve_files
from foveate.processors.prompts import Chat
from foveate.workers.config.options import EngineOptions
from foveate.workers.startup import make_builder

_PHOTOGRAPHS = 8
_QUANTIZATION_TABLE = b"\xff\xdb\x00\x43\x00"


def save_photographs(folder: Path, size: tuple[int, int], count: int) -> None:
    """Copies differ in their quantization tables, so that no cache holds their pixels."""
    files = [noisy_jpeg(size, seed) for seed in range(_PHOTOGRAPHS)]
    folder.mkdir()
    for number in range(count):
        copy, original = divmod(number, _PHOTOGRAPHS)
        content = bytearray(files[original])
        table = content.index(_QUANTIZATION_TABLE) + len(_QUANTIZATION_TABLE)
        for bit in range(copy.bit_length()):
            content[table + 1 + bit] += copy >> bit & 1
        (folder / f"{number:06}.jpg").write_bytes(content)


def preparation_seconds(model: str, folder: Path) -> float:
    processor = make_builder(EngineOptions.parse({"model": model}), resolve_files).processor
    times = []
    for path in sorted(folder.iterdir())[: 2 * _PHOTOGRAPHS]:
        began = time.thread_time()
        processor(Chat(messages=chat(str(path))))
        times.append(time.thread_time() - began)
    return median(times)


def summarize(log: Path, step_seconds: float, answers: int, gaps: list[Gap]) -> list[str]:
    starts, rows, started = np.loadtxt(log, ndmin=2).T
    first, last = started.cumsum().searchsorted([answers, started.sum()])
    seconds = starts[last] - starts[first]
    cells = [
        f"{(last - first) * step_seconds / seconds:.1%}",
        f"{rows[first:last].mean():.0f}",
        f"{started[first + 1 : last + 1].sum() / seconds:.1f}",
        f"{(np.diff(starts[first : last + 1]).max() - step_seconds) * 1e3:.0f}",
    ]
    within = [gap.seconds * 1e3 for gap in gaps if starts[first] <= gap.end <= starts[last]]
    quantiles = np.percentile(within, [50, 99]) if within else ()
    return [*cells, ", ".join(f"{value:.0f}" for value in quantiles)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulated_gpu", description=__doc__)
    parser.add_argument(
        "--entry-points", nargs="+", choices=ENTRY_POINTS, default=list(ENTRY_POINTS)
    )
    parser.add_argument("--model", default=MODEL, help="Its processor runs, but not its weights.")
    parser.add_argument("--step-ms", type=float, default=10)
    parser.add_argument("--answers", type=int, default=256)
    parser.add_argument("--images", type=int, default=768)
    parser.add_argument("--size", type=int, nargs=2, default=(1600, 1200))
    parser.add_argument("--tokens", type=int, help="In each answer. It sets the images' rate.")
    parser.add_argument("--profile", action="store_true", help="The server's CPU time by thread.")
    arguments = parser.parse_args()
    answers = arguments.answers
    if arguments.images < 2 * answers:
        parser.error("--images must be at least twice --answers, since the first fill the batch.")
    step_seconds = arguments.step_ms / 1e3
    here = Path(__file__).parent
    paths = [here / "site", here.parent.parent, os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    os.environ[STEP_VARIABLE] = str(step_seconds)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name) / "images"
        save_photographs(folder, tuple(arguments.size), arguments.images)
        seconds = preparation_seconds(arguments.model, folder)
        tokens = arguments.tokens or max(round(answers * seconds / step_seconds), 2)
        print(
            f"One core prepares {1 / seconds:.1f} images a second. With {tokens} tokens in each of "
            f"{answers} answers, the GPU can take {answers / tokens / step_seconds:.1f}.\n\n"
            "| Entry point | Busy | Answers a step | Images/s | Longest idle, ms | "
            "Stream gaps, ms: median, p99 |\n" + "|---" * 6 + "|",
            flush=True,
        )
        for entry_point in arguments.entry_points:
            log = folder.with_name(f"{entry_point}.log")
            os.environ[LOG_VARIABLE] = str(log)
            job = Job(arguments.model, folder, answers, tokens, arguments.profile)
            gaps = ENTRY_POINTS[entry_point](job)
            cells = summarize(log, step_seconds, answers, gaps)
            print(f"| {entry_point} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
