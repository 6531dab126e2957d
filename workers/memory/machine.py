"""The cores and memory that this process may use, within its container's limits."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_PROCESS_CGROUPS = Path("/proc/self/cgroup")
# For cgroups v2 and v1: the controller's name, which is also its folder, the limit's file, and
# the entries of memory.stat that the kernel cannot reclaim, unlike the page cache.
_MEMORY_CONTROLLERS = (
    ("", "memory.max", ("anon", "shmem")),
    ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


def usable_cores() -> int:
    """Counts physical cores, because the kernels gain nothing from hyperthreading."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    cores = min(allowed, psutil.cpu_count(logical=False) or logical)
    return min(cores, cpu_quota() or cores)


def cpu_quota() -> int | None:
    """The container's limit on CPU time, in whole CPUs."""
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return math.ceil(quota[0] / quota[1]) if len(quota) == 2 and quota[0] > 0 else None


def available_memory() -> int:
    return max(0, min([int(psutil.virtual_memory().available), *_cgroup_free_memory()]))


def resident_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def _cgroup_free_memory() -> Iterator[int]:
    """Yields the bytes left under each limit, from this process's cgroup up to the root."""
    paths = dict(line.split(":", 2)[1:] for line in _lines(_PROCESS_CGROUPS))
    for controller, limit_file, entries in _MEMORY_CONTROLLERS:
        innermost = Path(paths.get(controller, "").lstrip("/"))
        for group in (innermost, *innermost.parents):
            limit = _numbers(str(controller / group / limit_file))
            if limit and limit[0] < psutil.virtual_memory().total:
                stat = map(str.split, _lines(_CGROUP / controller / group / "memory.stat"))
                used = sum(int(words[1]) for words in stat if words[0] in entries)
                yield limit[0] - (used or resident_memory())


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []


def _numbers(*names: str) -> list[int]:
    """Reads the numbers in cgroup files. Returns none if a file is missing or sets no limit."""
    try:
        return [int(word) for name in names for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []
