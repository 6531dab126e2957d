"""Times one client's small requests and `/health` while another sends costly ones and hangs up.

Quiet and loaded phases alternate, on a private server that listens on loopback. The exit status is
1 if a target is missed.
"""

import argparse
import contextlib
import http.client
import json
import resource
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import psutil

from benchmarks.support.costly_requests import CHAT, KINDS, Kind, about, blank_png
from benchmarks.support.server import running_server
from tests.support.checkpoints.idefics3 import save_tiny_checkpoint

_MAX_RATIO = 3
_MAX_HEALTH_SECONDS = 1
_HANG_UP_SECONDS = 2
_SMALL = json.dumps(about(blank_png(64, 64)) | {"max_tokens": 8, "ignore_eos": True})


@dataclass(slots=True)
class Phase:
    small: list[float] = field(default_factory=list)
    health: list[float] = field(default_factory=list)


class MemoryCap:
    """Watches the server's resident memory, and kills the server if it passes the cap."""

    def __init__(self, cap_bytes: float) -> None:
        self.peak = 0
        self._cap_bytes = cap_bytes
        self._processes = psutil.Process().children(recursive=True)
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while self.peak <= self._cap_bytes:
            sizes = []
            for process in self._processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    sizes.append(process.memory_info())
            shared = max((size.shared for size in sizes), default=0)
            self.peak = max(self.peak, shared + sum(size.rss - size.shared for size in sizes))
            time.sleep(0.1)
        print(f"The server took {self.peak / 1e9:.1f} GB, over the cap.", file=sys.stderr)
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.isolation", description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--model", help="By default a tiny one, whose speed hides no delay.")
    parser.add_argument("--seconds", type=float, default=6, help="Of each loaded phase.")
    parser.add_argument("--memory-gb", type=float, default=6)
    arguments = parser.parse_args()

    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 2**16), hard_limit))
    with _model(arguments.model) as model, running_server(model, threads=1) as port:
        memory = MemoryCap(arguments.memory_gb * 1e9)
        _probe(port, time.monotonic() + 2)  # warms up
        print(
            "| Costly requests | Small request: quiet, ms | Loaded, ms | Ratio "
            "| Slowest small request, s | Slowest `/health`, s | Peak memory, GB |"
        )
        print("|---" + "|--:" * 6 + "|")
        met = [_compare(port, name, arguments.seconds, memory) for name in arguments.kinds]
    if missed := [name for name, ok in zip(arguments.kinds, met, strict=True) if not ok]:
        sys.exit(f"Over a target: {', '.join(missed)}.")


@contextlib.contextmanager
def _model(given: str | None) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        yield given or str(save_tiny_checkpoint(Path(folder), max_position_embeddings=2**16))


def _compare(port: int, name: str, seconds: float, memory: MemoryCap) -> bool:
    kind = KINDS[name]
    request = kind.request()
    before = _probe(port, time.monotonic() + seconds / 4)
    memory.peak = 0
    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(1) as thread:
        load = thread.submit(_send_and_hang_up, port, kind, request, deadline)
        loaded = _probe(port, deadline)
        load.result()
    loaded.health += _wait_until_idle(port)
    after = _probe(port, time.monotonic() + seconds / 4)
    quiet = median(before.small + after.small)
    ratio = median(loaded.small) / quiet
    # These fill the queue, where a small request has to wait its turn or be refused.
    has_ratio = kind.connections < 256
    small = f"{1000 * quiet * ratio:.0f} | {ratio:.1f}" if has_ratio else " | "
    print(
        f"| `{name}` | {1000 * quiet:.0f} | {small} | {max(loaded.small):.2f} "
        f"| {max(loaded.health):.2f} | {memory.peak / 1e9:.1f} |",
        flush=True,
    )
    return (ratio <= _MAX_RATIO or not has_ratio) and max(loaded.health) <= _MAX_HEALTH_SECONDS


def _send_and_hang_up(port: int, kind: Kind, request: bytes, deadline: float) -> None:
    while time.monotonic() < deadline:
        with contextlib.ExitStack() as stack:
            for _ in range(kind.connections):
                connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), 60))
                with contextlib.suppress(ConnectionError):  # refused before it was all sent
                    connection.sendall(kind.request() if kind.is_cached else request)
            time.sleep(_HANG_UP_SECONDS)


def _probe(port: int, deadline: float) -> Phase:
    """The two are timed apart, so that a slow answer hides no slow `/health`."""

    def repeat(path: str, body: str | None, pause: float) -> list[float]:
        times = [_timed(port, path, body)]
        while time.monotonic() + pause < deadline:
            time.sleep(pause)
            times.append(_timed(port, path, body))
        return times

    with ThreadPoolExecutor(1) as thread:
        health = thread.submit(repeat, "/health", None, 0.2)
        return Phase(repeat(CHAT, _SMALL, 0.1), health.result())


def _wait_until_idle(port: int) -> list[float]:
    """Returns the times of `/health` meanwhile. The gauges are up to a second late."""
    gauges = ("foveate:queued_requests", "foveate:num_requests_")
    health = []
    began = time.monotonic()
    while time.monotonic() < began + 120:
        health.append(_timed(port, "/health", None))
        lines = _call(port, "/metrics", None).splitlines()
        is_busy = any(float(line.split()[-1]) for line in lines if line.startswith(gauges))
        if not is_busy and time.monotonic() > began + 1:
            return health
        time.sleep(0.25)
    sys.exit("The server still works on requests whose client hung up two minutes ago.")


def _timed(port: int, path: str, body: str | None) -> float:
    began = time.monotonic()
    _call(port, path, body)
    return time.monotonic() - began


def _call(port: int, path: str, body: str | None) -> str:
    """Like OpenAI's clients, it tries again after a 429."""
    while True:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as link:
            link.request(
                "POST" if body else "GET", path, body, {"Content-Type": "application/json"}
            )
            response = link.getresponse()
            text = response.read().decode()
        if response.status == 200:
            return text
        if response.status != 429:
            raise RuntimeError(f"{path} gave {response.status}: {text}")
        time.sleep(0.25)


if __name__ == "__main__":
    main()
