"""Runs PDFium in reusable subprocesses, because it is not thread-safe, and can crash or hang.

Each call has a subprocess to itself, so no document waits for another.
"""

import atexit
import contextlib
import json
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from foveate.processors import cost
from foveate.processors.media.pdf import pdfium_worker
from foveate.processors.media.sources import ImageLimits

_POLL_MICROSECONDS = 20_000
_MAX_IDLE_WORKERS = 8
_MAX_KEPT_BYTES = 192 * 2**20  # PDFium keeps what it has parsed, so a larger worker is replaced
_MIN_MEMORY_LIMIT = 256 * 2**20
_START_SECONDS = 0.15  # of CPU time, which no request is charged for
_WALL_TIME_FACTOR = 12  # the limit is on CPU time; this one ends a call that is blocked


class Call(NamedTuple):
    key: Hashable  # of the document
    content: Path | bytes
    task: str
    arguments: tuple[int, ...]
    buffer_bytes: int = 0  # of the reply


class Reply(NamedTuple):
    fields: dict[str, Any]
    buffer: bytearray


class Crashed(Exception):
    pass


class OutOfTime(Exception):
    pass


class OutOfMemory(Exception):
    pass


def memory_limit(limits: ImageLimits) -> int:
    """What one call may use, beside the document's bytes and the rendered page."""
    return max(limits.memory_bytes // 2, _MIN_MEMORY_LIMIT)


class _Worker:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", pdfium_worker.__file__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C is for the parent
                # Ray's runtime environments and applications can add to the path of packages.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            )
        self._process = psutil.Process(self._child.pid)
        # Python's own timeouts would take the GIL again for each 200 kB of a page.
        timeout = struct.pack("ll", 0, _POLL_MICROSECONDS)
        self._socket.setblocking(True)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeout)
        self._used_at = time.monotonic()
        self._held_bytes = 0
        self._charged_seconds = 0.0
        self._deadline = 0.0
        self._max_memory = 0

    @property
    def is_reusable(self) -> bool:
        is_fresh = time.monotonic() - self._used_at < pdfium_worker.IDLE_SECONDS / 2
        if not is_fresh or self._child.poll() is not None:
            return False
        with contextlib.suppress(psutil.Error):
            return self._process.memory_info().rss <= _MAX_KEPT_BYTES + self._held_bytes
        return False

    def call(self, call: Call, limits: ImageLimits) -> Reply:
        """Sends a document's bytes only if the subprocess does not have it open."""
        content = call.content if isinstance(call.content, bytes) else str(call.content)
        self._deadline = time.monotonic() + _WALL_TIME_FACTOR * (limits.page_seconds + 1)
        self._max_memory = memory_limit(limits) + call.buffer_bytes
        self._max_memory += self._held_bytes + len(content)
        rest = (limits.max_bytes, limits.page_seconds, call.task, call.arguments)
        try:
            self._charged_seconds = max(self._cpu_seconds(), _START_SECONDS)
            reply = self._exchange((call.key, None, *rest))
            if reply.fields.get("needs_content"):
                reply = self._exchange((call.key, content, *rest))
        except (ConnectionError, psutil.Error):
            raise self._cause_of_exit() from None
        self._held_bytes = reply.fields["held_bytes"]
        self._used_at = time.monotonic()
        return reply

    def close(self) -> None:
        self._child.kill()
        self._child.wait()
        self._socket.close()

    def disown(self) -> None:
        """For a forked process, whose parent still uses the subprocess."""
        self._child.returncode = 0
        self._socket.close()

    def _exchange(self, request: tuple[Any, ...]) -> Reply:
        unsent = memoryview(pickle.dumps(request))
        while unsent:
            with contextlib.suppress(BlockingIOError):
                unsent = unsent[self._socket.send(unsent) :]
            if unsent:
                self._check_limits()
        length = int.from_bytes(self._receive(pdfium_worker.LENGTH_BYTES))
        fields = json.loads(self._receive(length))
        return Reply(fields, self._receive(fields["buffer_bytes"]))

    def _receive(self, size: int) -> bytearray:
        if size > self._max_memory:
            raise Crashed("a malformed reply")
        data = bytearray(size)
        missing = memoryview(data)
        while missing:
            with contextlib.suppress(BlockingIOError):
                if not (count := self._socket.recv_into(missing, 0, socket.MSG_WAITALL)):
                    raise ConnectionResetError
                missing = missing[count:]
            if missing:
                self._check_limits()
        return data

    def _check_limits(self) -> None:
        """Memory is watched, because under an rlimit PDFium silently leaves out large images."""
        if self._process.memory_info().rss > self._max_memory:
            raise OutOfMemory
        if time.monotonic() > self._deadline:
            raise OutOfTime
        # Nothing tells a page's cost in advance, so a slow one moves to a later lane as it runs.
        uncharged = max(0, self._cpu_seconds() - self._charged_seconds)
        self._charged_seconds += uncharged
        cost.charge(uncharged)

    def _cpu_seconds(self) -> float:
        times = self._process.cpu_times()
        return times.user + times.system

    def _cause_of_exit(self) -> Exception:
        status = self._child.wait()
        if status == -signal.SIGPROF:
            return OutOfTime()
        return Crashed(signal.strsignal(-status) if status < 0 else f"exit status {status}")


class _Pool:
    def __init__(self) -> None:
        self._idle: list[_Worker] = []
        self._lock = threading.Lock()

    def call(self, call: Call, limits: ImageLimits) -> Reply:
        worker = self._take()
        try:
            reply = worker.call(call, limits)
        except BaseException:  # an abort too: PDFium cannot be interrupted
            worker.close()
            raise
        if not worker.is_reusable:
            worker.close()
            return reply
        with self._lock:
            self._idle.append(worker)
            if len(self._idle) > _MAX_IDLE_WORKERS:
                self._idle.pop(0).close()
        return reply

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def reset_after_fork(self) -> None:
        self._lock = threading.Lock()
        while self._idle:
            self._idle.pop().disown()

    def _take(self) -> _Worker:
        """The last one used is the most likely to have the document open."""
        with self._lock:
            while self._idle:
                worker = self._idle.pop()
                if worker.is_reusable:
                    return worker
                worker.close()
        return _Worker()


# One for the process: pages are also counted and previewed where there is no engine to own it.
POOL = _Pool()
atexit.register(POOL.close)
os.register_at_fork(after_in_child=POOL.reset_after_fork)
