"""Gives each model process on a machine its own physical cores, on one NUMA node if they fit.

A process holds a core by an advisory lock on that core's folder in sysfs. That writes nothing, and
Linux drops the lock when the process ends, however it ends.
"""

import contextlib
import os
import sys
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from foveate.workers.memory.machine import cpu_quota, usable_cores

_CPUS = Path("/sys/devices/system/cpu")
_MIN_CORES = 8  # on a smaller machine, an idle worker's cores are better lent to the others
_TURN_SECONDS = 5  # to wait while another process chooses


class _Core(NamedTuple):
    first_cpu: int  # names the core, even for a process that may not use that CPU
    cpus: frozenset[int]  # its hyper-threads that this process may use
    numa_node: str


@dataclass(slots=True)
class CoreClaim:
    cpus: frozenset[int]
    _previous: Collection[int]
    _locks: list[int]

    def release(self) -> None:
        if self._locks:
            _set_affinity(self._previous)
        while self._locks:
            os.close(self._locks.pop())


def claim_cores(threads: int) -> CoreClaim | None:
    """Pins this process. Returns None, and pins nothing, if it cannot have cores of its own."""
    if sys.platform != "linux":
        return None
    allowed = os.sched_getaffinity(0)
    locks: dict[_Core, int] = {}
    try:
        cores = _read_cores(allowed)
        # In a cpuset, `usable_cores` may count hyper-threads, and callers divide that number.
        count = -(-threads * len(cores) // max(usable_cores(), len(cores)))
        if len(cores) < _MIN_CORES or count >= len(cores) or _shares_with_containers(allowed):
            return None
        turn = _wait_for_turn()
        try:
            for core in cores:
                if (lock := _try_lock(_CPUS / f"cpu{core.first_cpu}")) is not None:
                    locks[core] = lock
            if len(locks) < count:
                return None
            chosen = _choose(list(locks), count)
            cpus = frozenset().union(*(core.cpus for core in chosen))
            _set_affinity(cpus)
            return CoreClaim(cpus, allowed, [locks.pop(core) for core in chosen])
        finally:
            for lock in (*locks.values(), turn):
                os.close(lock)
    except (OSError, ValueError):  # no topology, no locks, or no turn
        return None


def _shares_with_containers(allowed: Collection[int]) -> bool:
    """Other containers may then use the same CPUs, and would not see this one's locks."""
    if (quota := cpu_quota()) is not None:
        return quota < len(allowed)
    return "KUBERNETES_SERVICE_HOST" in os.environ


def _read_cores(allowed: Collection[int]) -> list[_Core]:
    cpus_of: dict[tuple[int, str], set[int]] = defaultdict(set)
    for cpu in allowed:
        folder = _CPUS / f"cpu{cpu}"
        siblings = (folder / "topology/thread_siblings_list").read_text()  # "0,32" or "0-1"
        first = int(siblings.replace("-", ",").split(",")[0])
        node = next((link.name for link in folder.glob("node[0-9]*")), "")
        cpus_of[first, node].add(cpu)
    return sorted(_Core(first, frozenset(cpus), node) for (first, node), cpus in cpus_of.items())


def _choose(free: list[_Core], count: int) -> list[_Core]:
    """From the NUMA node with the most free cores, which spreads workers over memory channels."""
    by_node: dict[str, list[_Core]] = defaultdict(list)
    for core in free:
        by_node[core.numa_node].append(core)
    nodes = sorted(by_node.values(), key=len, reverse=True)
    return [core for node in nodes for core in node][:count]


def _wait_for_turn() -> int:
    """Processes choose one at a time, since each locks all free cores to count them."""
    deadline = time.monotonic() + _TURN_SECONDS
    while (lock := _try_lock(_CPUS)) is None:
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.01)
    return lock


def _try_lock(folder: Path) -> int | None:
    import fcntl  # Windows has none

    descriptor = os.open(folder, os.O_RDONLY)  # which programs that this one starts do not inherit
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return descriptor


def _set_affinity(cpus: Collection[int]) -> None:
    """Of every thread, since Linux keeps one for each. New threads inherit theirs."""
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):  # it has just ended
            os.sched_setaffinity(int(thread.name), cpus)
