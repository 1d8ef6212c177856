"""The default number of threads, on made-up copies of /proc and /sys."""

import os
from types import SimpleNamespace

import psutil
import pytest

from seq2onnx.runtime import cores

SERVICE = "system.slice/translate.service"
IN_V2 = {"proc/self/cgroup": f"0::/{SERVICE}\n"}
IN_V1 = {"proc/self/cgroup": f"5:cpuset:/other\n4:cpu,cpuacct:/{SERVICE}\n1:name=systemd:/\n0::/\n"}


def v2(group, quota):
    return {f"sys/fs/cgroup/{group}/cpu.max": f"{quota} 100000\n"}


def v1(group, quota):
    folder = f"sys/fs/cgroup/cpu/{group}"
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


CASES = {
    "no files": ({}, 8),
    "hyperthreads": (
        {f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": str(i % 4) for i in range(8)},
        4,
    ),
    "v2 without a quota": (IN_V2 | v2(SERVICE, "max"), 8),
    "v2 container": ({"proc/self/cgroup": "0::/\n"} | v2("", 300_000), 3),
    "v2 container without /proc": (v2("", 300_000), 3),
    "v2 service": (IN_V2 | v2(SERVICE, 200_000) | v2("system.slice", 600_000), 2),
    "v2 slice below its service": (IN_V2 | v2(SERVICE, 600_000) | v2("system.slice", 300_000), 3),
    "v2 slice alone": (IN_V2 | v2(SERVICE, "max") | v2("system.slice", 300_000), 3),
    "v2 quota of another service": (IN_V2 | v2("system.slice/other.service", 100_000), 8),
    "v2 colon in a name": ({"proc/self/cgroup": "0::/pod:cri:1\n"} | v2("pod:cri:1", 200_000), 2),
    "v1 without a quota": (IN_V1 | v1(SERVICE, -1) | v1("", -1), 8),
    "v1 container that sees the host's path": (IN_V1 | v1("", 200_000), 2),
    "v1 service": (IN_V1 | v1(SERVICE, 200_000) | v1("system.slice", -1) | v1("other", 100_000), 2),
    "v1 slice below its service": (IN_V1 | v1(SERVICE, 600_000) | v1("system.slice", 300_000), 3),
    "more quota than cores": (v2("", 6_400_000), 8),
    "0.1 cores": (v2("", 10_000), 1),
    "0.5 cores": (v1("", 50_000), 1),
    "1.1 cores": (v2("", 110_000), 1),
    "1.9 cores": (v2("", 190_000), 2),
    "2.5 cores": (v2("", 250_000), 3),
}


@pytest.mark.parametrize(("files", "expected"), CASES.values(), ids=CASES)
def test_linux_counts_physical_cores_within_every_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(cores, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.usable_cores(tmp_path) == expected


@pytest.mark.parametrize(
    ("platform", "physical", "allowed", "expected"),
    [("darwin", 4, None, 4), ("darwin", None, None, 8), ("win32", 4, 8, 4), ("win32", 4, 2, 2)],
)
def test_windows_and_macos_count_physical_cores(monkeypatch, platform, physical, allowed, expected):
    monkeypatch.setattr(cores, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 8 if logical else physical)
    # macOS has no affinity mask, and its Process no such method.
    process = SimpleNamespace(cpu_affinity=lambda: list(range(allowed))) if allowed else object()
    monkeypatch.setattr(psutil, "Process", lambda: process)
    assert cores.usable_cores() == expected
