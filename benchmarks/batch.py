"""Measures `foveate batch`: its speed against `LLM`, and the time to resume a finished job."""

import argparse
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.support.command_cost import command_cost
from benchmarks.support.engines import MODEL
from benchmarks.support.workloads import DESCRIBE, photograph
from foveate import LLM, SamplingParams
from foveate.processors.prompts import ask_about

_NEW_TOKENS = 64
_ROWS_A_PART = 500


@dataclass
class Run:
    """Seconds from the command's start."""

    ready: float = 0.0
    first_row: float = 0.0
    last_row: float = 0.0

    @property
    def working(self) -> float:
        return self.last_row - self.ready


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.batch", description=__doc__)
    parser.add_argument("part", choices=("speed", "resume"))
    parser.add_argument("--rows", type=int, nargs="+")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if arguments.part == "speed":
            _speed(Path(name), (arguments.rows or [48])[0], arguments.runs)
        else:
            _resume(Path(name), arguments.rows or [1, 1_000_000])


def _speed(folder: Path, count: int, runs: int) -> None:
    flags = ["--model", MODEL, "--detail", "low", "--max-tokens", _NEW_TOKENS, "--ignore-eos"]
    params = SamplingParams(temperature=0, max_tokens=_NEW_TOKENS, ignore_eos=True)
    ratios = []
    paths = [folder / f"{n}.jpg" for n in range(count)]
    print("| `LLM`, images/s | Batch | Ratio | Same text | Model ready | First row |")
    with LLM(MODEL, detail="low") as llm:
        llm.chat(ask_about([photograph((512, 512), "warm")], DESCRIBE).messages, params)
        for number in range(runs):
            for path in paths:
                photograph((512, 512), f"{number}:{path.name}").save(path)
            began = time.time()
            outputs = llm.chat([ask_about([path], DESCRIBE).messages for path in paths], params)
            own = time.time() - began
            run = _run(folder, [path.name for path in paths], flags)
            texts = pq.read_table(folder / "out").sort_by("id")["generated_text"].to_pylist()
            same = sum(a == b.outputs[0].text for a, b in zip(texts, outputs, strict=True))
            ratios.append(own / run.working)
            print(
                f"| {count / own:.3f} | {count / run.working:.3f} | {ratios[-1]:.1%} | {same} of "
                f"{count} | {run.ready:.1f} s | {run.first_row:.1f} s |",
                flush=True,
            )
    print(f"Median ratio: {median(ratios):.1%}.")


def _resume(folder: Path, counts: list[int]) -> None:
    """A real job's one row is copied under other ids, since a million would take hours."""
    flags, names = _tiny_job(folder)
    _run(folder, names[:1], flags)
    row = pq.read_table(folder / "out")
    print("| Finished ids | Time | Peak |")
    for count in counts:
        ids = [f"s3://bucket/photos/{n * 2654435761 % 2**32:08x}/{n:09}.jpg" for n in range(count)]
        with (folder / "list.csv").open("w") as manifest:
            manifest.writelines(["id,image\n", *(f"{one},{names[0]}\n" for one in ids)])
        for number, start in enumerate(range(0, count, _ROWS_A_PART)):
            own = pa.array(ids[start : start + _ROWS_A_PART])
            part = row.take([0] * len(own)).set_column(0, "id", own)
            pq.write_table(part, folder / f"out/part-{number:06}.parquet")
        cost = command_cost(_command(folder, flags))
        if f"Wrote 0 rows to {folder}/out. It holds {count:,}" not in cost.stdout:
            sys.exit("The job did not find all its rows finished.")
        print(f"| {count:,} | {cost.seconds:.1f} s | {cost.peak_bytes / 1e6:.0f} MB |")


def _tiny_job(folder: Path) -> tuple[list[object], list[str]]:
    from tests.support.checkpoints.idefics3 import save_tiny_checkpoint

    names = [f"{n}.jpg" for n in range(100)]
    for name in names:
        photograph((32, 32), name).save(folder / name)
    model = save_tiny_checkpoint(folder / "model")
    return ["--model", model, "--detail", "low", "--max-tokens", 2], names


def _command(folder: Path, flags: list[object]) -> list[str]:
    arguments = [folder / "list.csv", folder / "out", "--prompt", DESCRIBE, *flags]
    return [sys.executable, "-m", "foveate", "batch", *map(str, arguments)]


def _run(folder: Path, names: list[str], flags: list[object]) -> Run:
    """The first image comes from a web server, whose one request shows that the model is ready."""
    run = Run()
    began = time.time()

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_: Any) -> None:
            run.ready = time.time() - began

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        images = [f"http://127.0.0.1:{server.server_port}/{names[0]}", *names[1:]]
        lines = [f"{n:09},{image}\n" for n, image in enumerate(images)]
        (folder / "list.csv").write_text("".join(["id,image\n", *lines]))
        command = _command(folder, [*flags, "--overwrite"])
        output = b""
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as job:
            while job.stderr and (more := job.stderr.read1()):
                output += more
                if not run.first_row and b"000000000\n" in output:  # the first answer's id
                    run.first_row = time.time() - began
    if job.returncode or pq.read_table(folder / "out")["error"].null_count != len(names):
        sys.exit(f"The job failed: {output.decode()}")
    if not run.first_row:
        sys.exit("The first row was not answered first, so the job's start is not known.")
    run.last_row = max(part.stat().st_mtime for part in (folder / "out").glob("part-*")) - began
    return run


if __name__ == "__main__":
    main()
