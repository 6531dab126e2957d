"""What this process may use of its machine. A container's limits count, not the host's size."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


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
    available = int(psutil.virtual_memory().available)
    if limit := _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes"):
        available = min(available, limit[0] - int(psutil.Process().memory_info().rss))
    return max(available, 0)


def _numbers(*names: str) -> list[int]:
    """The numbers in cgroup files. Empty where there is no such file, or no limit."""
    try:
        return [int(word) for name in names for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []
