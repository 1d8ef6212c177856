"""Compiles the kernels into one library for each instruction set.

The package's build runs this file by its path, so it imports only the standard library. To rebuild in place,
or for another platform with ziglang installed: python src/seq2onnx/runtime/native/build.py [PLATFORM]
"""

from __future__ import annotations

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).with_name("kernels")
LIBRARIES = Path(__file__).with_name("lib")

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# By processor, slowest first, with the flags that turn each on.
INSTRUCTION_SETS: dict[str, dict[str, list[str]]] = {
    "x86_64": {
        "generic": [],
        "avx2": _AVX2,
        "avxvnni": [*_AVX2, "-mavxvnni"],
        "avx512": _AVX512,
        "avx512vnni": [*_AVX512, "-mavx512vnni"],
        "amx": [*_AVX512, "-mavx512vnni", "-mamx-tile", "-mamx-int8"],
    },
    "aarch64": {
        "generic": [],
        "neon": ["-march=armv8.2-a+dotprod"],
        "i8mm": ["-march=armv8.2-a+dotprod+i8mm"],
    },
}
_OLDEST_MACOS = 11
# Each platform's Zig target and wheel tag.
PLATFORMS = {
    "linux-x86_64": ("x86_64-linux-gnu.2.17", "manylinux_2_17_x86_64"),
    "linux-aarch64": ("aarch64-linux-gnu.2.17", "manylinux_2_17_aarch64"),
    "darwin-x86_64": (f"x86_64-macos.{_OLDEST_MACOS}.0", f"macosx_{_OLDEST_MACOS}_0_x86_64"),
    "darwin-aarch64": (f"aarch64-macos.{_OLDEST_MACOS}.0", f"macosx_{_OLDEST_MACOS}_0_arm64"),
    "win32-x86_64": ("x86_64-windows-gnu", "win_amd64"),
    "win32-aarch64": ("aarch64-windows-gnu", "win_arm64"),
}
# Contracting would let the compiler round a row differently in one tile size than in another.
FLAGS = [
    "-std=gnu11",
    "-O2",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
    "-DNDEBUG",  # scripts/test-kernels turns the assertions on
]
# Earlier releases leave the 512-bit registers off even with -mavx512f, so AVX-512 does not compile.
OLDEST_ZIG = "0.16.0"
_ZIG = [sys.executable, "-m", "ziglang", "cc"]
_ZIG_FLAGS = {
    "-march=armv8.2-a+dotprod": "-mcpu=generic+dotprod",
    "-march=armv8.2-a+dotprod+i8mm": "-mcpu=generic+dotprod+i8mm",
}


def this_platform() -> str:
    # On Windows, platform.machine() names the processor even when Python is emulated on it.
    machine = sysconfig.get_platform().rpartition("-")[2] if sys.platform == "win32" else platform.machine()
    return f"{sys.platform}-{ {'amd64': 'x86_64', 'arm64': 'aarch64'}.get(machine, machine) }"


def instruction_sets(target: str) -> dict[str, list[str]]:
    return INSTRUCTION_SETS.get(target.partition("-")[2], {"generic": []})


def library_name(target: str, instruction_set: str) -> str:
    return f"{target}-{instruction_set}.{'dll' if target.startswith('win32') else 'so'}"


def system_compiler() -> list[str] | None:
    """Return the command of the machine's own C compiler, if it can build every instruction set."""
    if sys.platform == "win32":  # MSVC lacks vector types, and MinGW's gcc misaligns them on the stack
        return None
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if sys.platform == "darwin":  # by default a library needs the version of macOS that built it
        compiler.append(f"-mmacosx-version-min={_OLDEST_MACOS}.0")
    every = instruction_sets(this_platform())
    fastest, flags = list(every)[-1], [flag for each in every.values() for flag in each]
    with tempfile.TemporaryDirectory() as folder:
        probe = [*FLAGS, *flags, f"-DISA_{fastest}", "-shared", "-fPIC", "-x", "c", str(SOURCES / "vector.h")]
        try:
            subprocess.run([*compiler, *probe, "-o", f"{folder}/probe"], check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            return None
    return compiler


def build(folder: Path = LIBRARIES, target: str | None = None, extra_flags: Sequence[str] = ()) -> list[Path]:
    """Build the libraries. With a `target`, Zig compiles them to run on any system of that kind."""
    compiler = None if target else system_compiler()
    target = target or this_platform()
    zig = [*_ZIG, "-s", *(["-target", PLATFORMS[target][0]] if target in PLATFORMS else [])]
    sources = sorted(map(str, SOURCES.glob("*.c")))
    threads = [] if target.startswith("win32") else ["-pthread"]
    folder.mkdir(parents=True, exist_ok=True)

    def compile_for(name: str, flags: list[str]) -> Path:
        flags = flags if compiler else [_ZIG_FLAGS.get(flag, flag) for flag in flags]
        command = [
            *(compiler or zig),
            *FLAGS,
            *flags,
            *extra_flags,
            f"-DISA_{name}",
            "-shared",
            "-fPIC",
            *sources,
        ]
        # A process may have the old library mapped, so that is replaced and never written over.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch, library_name(target, name))
            subprocess.run([*command, "-lm", *threads, "-o", str(built)], check=True)
            return built.replace(folder / built.name)

    chosen = instruction_sets(target)
    with ThreadPoolExecutor() as pool:
        return list(pool.map(compile_for, chosen, chosen.values()))


if __name__ == "__main__":
    print(*build(target=sys.argv[1] if len(sys.argv) > 1 else None), sep="\n")
