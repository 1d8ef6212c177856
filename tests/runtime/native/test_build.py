"""What a wheel's build promises: the oldest Zig that it admits, and the oldest macOS that its tag names."""

import platform
import re
import runpy
import shlex
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from seq2onnx.runtime.native import build

HOOK = Path(build.__file__).parents[4] / "hatch_build.py"
_LC_BUILD_VERSION = 0x32


@pytest.mark.external
def test_the_oldest_zig_that_the_build_admits_compiles_avx512(tmp_path, monkeypatch):
    monkeypatch.setenv("SEQ2ONNX_PLATFORM", "linux-x86_64")
    (requirement,) = runpy.run_path(str(HOOK))["KernelsHook"].dependencies(None)
    install = [
        "install",
        "--quiet",
        "--no-compile",
        "--target",
        tmp_path / "zig",
        requirement.replace(">=", "=="),
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    flags = [*build.FLAGS, *build.INSTRUCTION_SETS["x86_64"]["avx512vnni"], "-DISA_avx512vnni"]
    zig = [tmp_path / "zig/ziglang/zig", "cc", "-target", build.PLATFORMS["linux-x86_64"][0]]
    subprocess.run(
        [*zig, *flags, "-c", build.SOURCES / "weights.c", "-o", tmp_path / "weights.o"], check=True
    )


def oldest_macos(mach_o):
    """The version that a 64-bit Mach-O file needs."""
    offset = 32
    while (command := struct.unpack_from("<4I", mach_o, offset))[0] != _LC_BUILD_VERSION:
        offset += command[1]
    return command[3] >> 16, command[3] >> 8 & 0xFF


@pytest.mark.parametrize("machine", ["arm64", "x86_64"])
def test_a_macs_own_compiler_builds_for_the_macos_of_the_wheels_tag(tmp_path, monkeypatch, machine):
    # Clang as on macOS 15, without a Mac's headers and linker.
    clang = [sys.executable, "-m", "ziglang", "clang", "-target", f"{machine}-apple-darwin24", "-c"]
    (tmp_path / "vector.h").write_text("int kernel;")
    (tmp_path / "kernels.c").write_text("int kernel;")
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setenv("CC", shlex.join(clang))
    with monkeypatch.context() as mac:
        mac.setattr(sys, "platform", "darwin")
        mac.setattr(platform, "machine", lambda: machine)
        libraries, (_, tag) = build.build(tmp_path), build.PLATFORMS[build.this_platform()]
    promised = tuple(map(int, re.match(r"macosx_(\d+)_(\d+)", tag).groups()))
    assert {oldest_macos(library.read_bytes()) for library in libraries} == {promised}
