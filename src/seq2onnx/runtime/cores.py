"""Counts the cores that this process may really use."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path

from seq2onnx.errors import OptionError, notify

_THREADS_PER_CPU = 4


def check_threads(asked: object) -> None:
    """Refuse a `threads` argument that is neither None nor a positive integer."""
    if asked is not None and (type(asked) is not int or asked < 1):
        raise OptionError.naming("`threads` must be a whole number of at least 1, not {}.", repr(asked))


def thread_count(asked: int | None) -> int:
    most = _THREADS_PER_CPU * (os.cpu_count() or 1)
    if asked is not None and asked > most:
        notify(
            f"{asked:,} threads are far more than this machine can run at once, so {usable_cores()} are used."
        )
        return usable_cores()
    return asked or usable_cores()


def usable_cores(system: Path = Path("/sys")) -> int:
    """Count the physical cores within the affinity mask, and within a container's quota."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    cores = len(cpus)
    with suppress(OSError):
        topology = [system / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in cpus]
        cores = len({path.read_text() for path in topology})
    return max(1, min(cores, _quota(system / "fs/cgroup") or cores))


def _quota(cgroup: Path) -> int | None:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no limit is written as "max" or -1
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in names).split())
            if quota > 0:
                return math.ceil(quota / period)
    return None
