"""Threads that preprocess requests ahead of the engine, in lanes by cost."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from foveate.processors.cost import CostMeter, Interrupted

_LANE_SECONDS = (0.05, 0.5, 2.5, math.inf)  # the most estimated CPU time of a request in each lane


@dataclass(frozen=True, slots=True)
class _Job:
    preprocess: Callable[[], None]
    group_size: int


@dataclass(slots=True)
class _Lane:
    max_seconds: float
    changed: threading.Condition
    backlog: OrderedDict[Future[Any], _Job] = field(default_factory=OrderedDict)


class InputThreads:
    """Each lane has its own threads, so a request waits only for others of about its own cost.

    A request starts in the first lane. When it announces more work than the lane allows, it starts
    again in a later one. So a request in a backlog costs only what its caller already holds, such
    as a path. From `record_bytes` until `release`, it counts against the look-ahead.
    """

    def __init__(
        self, threads: int, max_requests: float = math.inf, max_bytes: float = math.inf
    ) -> None:
        """`threads` is for each lane."""
        self.num_active = 0  # requests that a thread is working on, aborted or not
        self._max_requests = max_requests
        self._max_bytes = max_bytes
        self._ahead: dict[Future[Any], int] = {}  # with the bytes of their tiles
        self._closed = False
        self._lock = threading.RLock()
        self._lanes = [_Lane(limit, threading.Condition(self._lock)) for limit in _LANE_SECONDS]
        for number, lane in enumerate(self._lanes * threads):
            name = f"foveate-input-{number}"
            threading.Thread(target=self._work, args=(lane,), name=name, daemon=True).start()

    def add(
        self, request: Future[Any], preprocess: Callable[[], None], group_size: int = 1
    ) -> None:
        """Once `request` is done, `preprocess` is not started, or is interrupted.

        Prompts that came in one HTTP request are a group, and each is charged for all of them.
        """
        self._enqueue(self._lanes[0], request, _Job(preprocess, group_size))
        request.add_done_callback(self.release)

    def record_bytes(self, request: Future[Any], size: int) -> None:
        """Records a preprocessed request, and the bytes of its tiles."""
        with self._lock:
            if not request.done():
                self._ahead[request] = size

    def release(self, request: Future[Any]) -> None:
        """Called when a request starts to run, or ends."""
        with self._lock:
            self._ahead.pop(request, None)
            for lane in self._lanes:
                lane.backlog.pop(request, None)
                lane.changed.notify(len(lane.backlog))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for lane in self._lanes:
                lane.backlog.clear()
                lane.changed.notify_all()

    def _enqueue(self, lane: _Lane, request: Future[Any], job: _Job) -> None:
        with self._lock:
            if not request.done() and not self._closed:
                lane.backlog[request] = job
                lane.changed.notify()

    def _work(self, lane: _Lane) -> None:
        while True:
            with self._lock:
                lane.changed.wait_for(lambda: self._closed or (lane.backlog and self._has_room()))
                if self._closed:
                    return
                request, job = lane.backlog.popitem(last=False)
                self.num_active += 1
            self._run(lane, request, job)
            del request, job  # or an idle thread would keep the last request's images
            with self._lock:
                self.num_active -= 1

    def _run(self, lane: _Lane, request: Future[Any], job: _Job) -> None:
        meter = CostMeter(lane.max_seconds / job.group_size, request.done)
        try:
            with meter.running():
                job.preprocess()
        except Interrupted:
            fitting = (n for n in self._lanes if meter.seconds <= n.max_seconds / job.group_size)
            self._enqueue(next(fitting), request, job)

    def _has_room(self) -> bool:
        return len(self._ahead) < self._max_requests and sum(self._ahead.values()) < self._max_bytes
