"""Runs each task in a process of its own, so that a hang or a broken CUDA context ends only it."""

import logging
import multiprocessing
import os
import pkgutil
import re
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from benchmarks.gpu.results import OUTCOMES, Results

_MAX_PARALLEL = 12
_LOG_TAIL_LINES = 25
# A rehearsal forks its tasks from a process that has imported these, which saves seconds on each.
# CUDA does not survive a fork.
_PRELOADED = [f"benchmarks.gpu.{name}" for name in ("baselines", "parity", "profile", "tiles")]


class Task(NamedTuple):
    stage: str
    name: str
    function: str  # "module:name". It takes a `Context`, and the arguments.
    arguments: tuple[Any, ...] = ()
    is_timed: bool = True  # so nothing may run beside it
    seconds: float = 300  # after which it counts as hung


@dataclass(frozen=True)
class Context:
    results: Results
    scratch: Path  # shared by the tasks of one command
    rehearsal: bool
    task: str = ""

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.rehearsal else "cuda:0")

    def report(self, table: str, row: dict[str, Any]) -> None:
        print(table, row, flush=True)
        self.results.add(self.task, table, row)


class FallbackRecorder(logging.Handler):
    """An engine that falls back to a reference kernel still answers, but fails its task."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.raised: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        print(message, file=sys.stderr)
        if "SELF-CHECK FAILED" in message or "without CUDA graphs" in message:
            self.raised.append(message)


class _Running(NamedTuple):
    task: Task
    process: BaseProcess
    began: float


def run_tasks(tasks: Sequence[Task], context: Context, deadline: float) -> None:
    """Skips the tasks that have passed, and leaves those that failed before for last."""
    outcomes = context.results.outcomes()
    waiting = [task for task in tasks if outcomes.get(task.name) != "passed"]
    waiting.sort(key=lambda task: outcomes.get(task.name) == "failed")
    if context.rehearsal:
        multiprocessing.set_forkserver_preload(_PRELOADED)
    room = min(_MAX_PARALLEL, len(os.sched_getaffinity(0)))
    running: list[_Running] = []
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < room:
                if running and (waiting[0].is_timed or running[0].task.is_timed):
                    break
                running.append(_start(waiting.pop(0), context))
            until = min(deadline, *(run.began + run.task.seconds for run in running))
            wait([run.process.sentinel for run in running], until - time.monotonic())
            for run in list(running):
                is_hung = time.monotonic() >= run.began + run.task.seconds
                if is_hung or not run.process.is_alive():
                    running.remove(run)
                    _finish(run, context, "failed")
    finally:
        for run in running:
            _finish(run, context, "stopped")


def _start(task: Task, context: Context) -> _Running:
    context.results.start(task.name)
    log = _log_path(task, context)
    log.parent.mkdir(exist_ok=True)
    log.write_text("")
    arguments = (task, replace(context, task=task.name), log)
    processes = multiprocessing.get_context("forkserver" if context.rehearsal else "spawn")
    process = processes.Process(target=_run_here, args=arguments)
    process.start()
    return _Running(task, process, time.monotonic())


def _run_here(task: Task, context: Context, log: Path) -> None:
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    if not task.is_timed:
        torch.set_num_threads(1)  # the other cores have tasks of their own
    function = pkgutil.resolve_name(task.function)
    fallbacks = FallbackRecorder()
    if task.stage != "tests":  # some of which provoke a fallback
        logging.getLogger("foveate").addHandler(fallbacks)
    function(context, *task.arguments)
    if fallbacks.raised:
        sys.exit(fallbacks.raised[0])


def _finish(run: _Running, context: Context, outcome: str) -> None:
    """`outcome` is for a task that did not end well by itself."""
    code = run.process.exitcode
    if code is None:
        _kill(run.process)
    lines = _log_path(run.task, context).read_text(errors="replace").strip().splitlines()
    note = lines[-1][:200] if lines and (code or run.task.stage == "tests") else ""
    if code == 0:
        outcome = "passed"
    elif code is None:
        note = "out of time"
    elif code < 0:
        note = f"ended by {signal.Signals(-code).name}. {note}"
    seconds = round(time.monotonic() - run.began)
    row = {"Task": run.task.name, "Outcome": outcome, "Seconds": seconds, "Note": note}
    context.results.add(run.task.name, OUTCOMES, row)
    context.results.write_report()
    print(f"{run.task.name}: {outcome} in {seconds} s. {note}", flush=True)
    if outcome == "failed":
        print(*(f"    {line}" for line in lines[-_LOG_TAIL_LINES:]), sep="\n", flush=True)


def _kill(process: BaseProcess) -> None:
    """With the ranks that it started, which would keep the GPU's memory."""
    with suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    process.kill()
    process.join(10)


def _log_path(task: Task, context: Context) -> Path:
    return context.results.folder / "logs" / f"{file_name(task.name)}.log"


def file_name(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text)
