"""The CPU time of this process's descendants, by process and by thread."""

import contextlib
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import psutil

_THREADS_SHOWN = 5
_LEAST_SHOWN = 0.001  # of a core


@contextlib.contextmanager
def cpu_profile(enabled: bool = True, title: str = "") -> Iterator[None]:
    """Prints to standard error. It needs Linux, and misses threads that end meanwhile."""
    before = _thread_seconds() if enabled else {}
    began = time.monotonic()
    yield
    if not enabled:
        return
    seconds = time.monotonic() - began
    by_process: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for thread_id, (process, thread, used) in _thread_seconds().items():
        by_process[process][thread] += (used - before.get(thread_id, ("", "", 0))[2]) / seconds
    print(
        f"\n{title} Shares of one core, over {seconds:.1f} s:".replace("\n ", "\n"), file=sys.stderr
    )
    for process, threads in sorted(by_process.items(), key=lambda item: -item[1].total()):
        busiest = threads.most_common(_THREADS_SHOWN)
        shares = ", ".join(f"{name} {share:.1%}" for name, share in busiest if share > _LEAST_SHOWN)
        print(f"{threads.total():7.1%}  {process}: {shares}", file=sys.stderr)


def _thread_seconds() -> dict[int, tuple[str, str, float]]:
    found = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            words = [Path(word).name for word in process.cmdline()[:3] if word[:1] not in ("", "-")]
            for thread in process.threads():
                name = Path(f"/proc/{process.pid}/task/{thread.id}/comm").read_text().strip()
                name = "main" if thread.id == process.pid else re.sub(r"\d+$", "", name)
                found[thread.id] = (
                    " ".join(words)[:60],
                    name,
                    thread.user_time + thread.system_time,
                )
    return found
