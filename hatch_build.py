"""Compiles the native kernels into a wheel, which then serves every Python on its platform.

SEQ2ONNX_PLATFORM, such as linux-aarch64, makes a wheel for any such machine. See scripts/build-wheels.
"""

import os
import runpy
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NATIVE = "seq2onnx/runtime/native"
kernels = runpy.run_path(str(Path(__file__).parent / "src" / NATIVE / "build.py"))
target = os.environ.get("SEQ2ONNX_PLATFORM")


class KernelsHook(BuildHookInterface):
    def dependencies(self):
        needs_zig = target or not kernels["system_compiler"]()
        return [f"ziglang>={kernels['OLDEST_ZIG']}"] if needs_zig else []

    def initialize(self, version, build_data):
        self.scratch = tempfile.TemporaryDirectory()
        if version == "editable":
            kernels["build"]()
            return
        for library in kernels["build"](Path(self.scratch.name), target):
            build_data["force_include"][str(library)] = f"{NATIVE}/lib/{library.name}"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{kernels['PLATFORMS'][target][1] if target else local_tag()}"

    def finalize(self, version, build_data, artifact_path):
        self.scratch.cleanup()


def local_tag():
    name = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    # A Python for both kinds of Mac does not make the kernels so.
    return kernels["PLATFORMS"][kernels["this_platform"]()][1] if name.startswith("macosx") else name
