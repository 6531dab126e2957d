"""What this process may use of its machine. A container's limits count, not the host's size."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")
# For each version of cgroups: the folder, its name in _OWN_GROUPS, the limit's file, and the
# entries of memory.stat that the kernel cannot drop, as it can the cache of files.
_MEMORY_CONTROLLERS = (
    ("", "", "memory.max", ("anon", "shmem")),
    ("memory", "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


def usable_cores() -> int:
    """Physical cores: the kernels gain nothing from a core's second thread."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    cores = min(allowed, psutil.cpu_count(logical=False) or logical)
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if len(quota) == 2 and quota[0] > 0:
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def available_memory() -> int:
    left = [limit - used for limit, used in _memory_limits()]
    return max(0, min([int(psutil.virtual_memory().available), *left]))


def resident_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit from this process's group up to the root, and what is used of it."""
    own = dict(line.split(":", 2)[1:] for line in _lines(_OWN_GROUPS))
    for folder, controller, limit_file, entries in _MEMORY_CONTROLLERS:
        innermost = Path(own.get(controller, "").lstrip("/"))
        for group in (innermost, *innermost.parents):
            limit = _numbers(str(folder / group / limit_file))
            if limit and limit[0] < psutil.virtual_memory().total:
                stat = map(str.split, _lines(_CGROUP / folder / group / "memory.stat"))
                used = sum(int(words[1]) for words in stat if words[0] in entries)
                yield limit[0], used or resident_memory()


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []


def _numbers(*names: str) -> list[int]:
    """The numbers in cgroup files. Empty where there is no such file, or no limit."""
    try:
        return [int(word) for name in names for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []
