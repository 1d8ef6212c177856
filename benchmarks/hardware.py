"""Describes the machine and the libraries that a benchmark runs on."""

import os
import platform
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

_PACKAGES = ("seq2onnx", "onnxruntime", "ctranslate2", "transformers", "torch", "optimum-onnx")


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    name = info.read_text().partition("model name")[2].partition("\n")[0] if info.exists() else ""
    return name.strip("\t :") or platform.processor() or platform.machine()


def describe_machine() -> dict[str, Any]:
    return {
        "cpu": f"{core_count()} cores of {cpu_name()}",
        "versions": {"Python": platform.python_version(), **_versions()},
    }


def _versions() -> dict[str, str]:
    found = {}
    for package in _PACKAGES:
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found
