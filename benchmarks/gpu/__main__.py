"""Tests, times, profiles and tunes the CUDA path on this machine's GPU, the most useful first.

It needs pytest and 20 GB of temporary disk, but no Ray, no download and no compiled extension.
Run it again with the same --output to go on where it stopped.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from benchmarks.gpu.results import Results
from benchmarks.gpu.runner import Context, run_tasks
from benchmarks.gpu.tasks import STAGES, all_tasks


def main(argv: Sequence[str] | None = None) -> None:
    began = time.monotonic()
    arguments = _parse(argv)
    if arguments.rehearse:
        os.environ.update(TRITON_INTERPRET="1", OMP_NUM_THREADS="1")
    elif arguments.only != ["peer"] and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. Without one, --rehearse runs all this at tiny sizes.")
    tasks = [
        task
        for task in all_tasks(arguments.model, arguments.peer, arguments.peer_model)
        if task.stage in arguments.only and any(word in task.name for word in arguments.match)
    ]
    if not tasks:
        sys.exit("No task is selected: check --only and --match.")
    results = Results(arguments.output.resolve())
    on_gpu = torch.cuda.is_available() and not arguments.rehearse
    machine = {"Device": torch.cuda.get_device_name(0) if on_gpu else "No GPU"}
    for name in ("torch", "triton", "transformers"):
        with suppress(PackageNotFoundError):
            machine[name] = version(name)
    results.add("", "Machine", machine)
    print(*(f"{name}: {value}" for name, value in machine.items()), sep=", ", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        context = Context(results, Path(scratch), arguments.rehearse)
        run_tasks(tasks, context, deadline=began + arguments.deadline)
    print(f"\n{results.write_report()}\nIn all: {time.monotonic() - began:.0f} s.")
    outcomes = results.outcomes()
    failed = [task.name for task in tasks if outcomes.get(task.name) == "failed"]
    left = [task for task in tasks if outcomes.get(task.name) not in ("passed", "failed")]
    if left:
        print(f"The deadline left {len(left)} of the tasks. The same command goes on with them.")
    if failed:
        sys.exit(f"FAILED: {'; '.join(failed)}. The logs are in {results.folder / 'logs'}.")
    print("No task failed." if left else "Passed.")


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--deadline", type=float, default=540, metavar="SECONDS", help="by default %(default)s")
    add("--output", type=Path, default=Path("gpu-results"), help="by default %(default)s")
    add("--only", nargs="+", choices=STAGES, default=STAGES)
    add("--match", nargs="+", default=[""], help="only tasks with one of these texts in their name")
    add("--model", help="a real checkpoint to time too, such as the one that the peer serves")
    add(
        "--peer", metavar="URL", help="an OpenAI endpoint to time, such as http://127.0.0.1:8000/v1"
    )
    add("--peer-model", help="by default, the first that the peer lists")
    add("--rehearse", action="store_true", help="on the CPU, with tiny models")
    arguments = parser.parse_args(argv)
    if not arguments.peer and (arguments.peer_model or arguments.only == ["peer"]):
        parser.error("give the peer's URL with --peer")
    if arguments.peer and "peer" not in arguments.only:
        parser.error("--only leaves out the peer: add `peer` to it")
    return arguments


if __name__ == "__main__":
    main()
