"""Counts the cores that this process may really use."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from seq2onnx.errors import OptionError, notify

_THREADS_PER_CPU = 4
# For cgroup v2, whose hierarchy names no controller, and for v1's "cpu": where the hierarchy is mounted, and
# the files that together hold a quota and its period.
_CGROUPS = {
    "": ("sys/fs/cgroup", ["cpu.max"]),
    "cpu": ("sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]),
}


def check_threads(asked: object) -> None:
    """Refuse a `threads` argument that is neither None nor a positive integer."""
    if asked is not None and (type(asked) is not int or asked < 1):
        raise OptionError.naming("`threads` must be a whole number of at least 1, not {}.", repr(asked))


def thread_count(asked: int | None) -> int:
    """Return the number of threads to use: those asked for, or by default one for each usable core."""
    most = _THREADS_PER_CPU * (os.cpu_count() or 1)
    if asked is not None and asked > most:
        notify(
            f"{asked:,} threads are far more than this machine can run at once, so {usable_cores()} are used."
        )
        return usable_cores()
    return asked or usable_cores()


def usable_cores(root: Path = Path("/")) -> int:
    """Count the physical cores within the affinity mask, and within the quota of a container or service."""
    if sys.platform in ("win32", "darwin"):
        return _desktop_cores()
    # A fraction is rounded to the nearest core. A thread for a small one would spend the quota early in each
    # period, and then every thread would be stopped until the next.
    limits = [math.floor(quota + 0.5) for quota in _quotas(root)]
    return max(1, min([_linux_cores(root), *limits]))


def _desktop_cores() -> int:
    import psutil  # installed only on Windows and macOS

    cores: int = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(cores, len(psutil.Process().cpu_affinity())) if sys.platform == "win32" else cores


def _linux_cores(root: Path) -> int:
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    with suppress(OSError):
        topology = [root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in cpus]
        return len({path.read_text() for path in topology})
    return len(cpus)


def _quotas(root: Path) -> Iterator[float]:
    """Yield the quota, in cores, of the process's cgroup and of each one above it that has a quota."""
    groups = _own_cgroups(root)
    for controller, (mount, names) in _CGROUPS.items():
        # A container may have its own cgroup mounted as the top, where the rest of this path does not exist.
        group = PurePosixPath(groups.get(controller, "/").lstrip("/"))
        for folder in (root / mount / each for each in (group, *group.parents)):
            with suppress(OSError, ValueError):  # no limit is written as "max" or -1
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield quota / period


def _own_cgroups(root: Path) -> dict[str, str]:
    """Return the path of the process's cgroup for each controller."""
    with suppress(OSError):
        listing = os.fsdecode((root / "proc/self/cgroup").read_bytes())
        lines = [line.split(":", 2) for line in listing.splitlines()]
        return {controller: path for _, controllers, path in lines for controller in controllers.split(",")}
    return {}
