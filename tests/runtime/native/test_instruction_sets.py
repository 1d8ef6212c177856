"""Choosing an instruction set, on processors that are pretended. scripts/test-kernels runs the kernels."""

import pytest

from seq2onnx.errors import Seq2OnnxWarning
from seq2onnx.runtime.native import build, instruction_sets
from seq2onnx.runtime.native.instruction_sets import agree, best_instruction_set, open_library
from seq2onnx.runtime.native.library import Kernels

SAPPHIRE_RAPIDS = "generic avx2 avxvnni avx512 avx512vnni amx"


class Pretended(Kernels):
    """The generic kernels under another processor's name. Faulty ones get one sum wrong at 5 rows."""

    def __init__(self, has, is_faulty):
        super().__init__(build.LIBRARIES / build.library_name(build.this_platform(), "generic"))
        self._has, self._is_faulty = has, is_faulty

    def supports(self, instruction_set):
        return instruction_set in self._has

    def run(self, operations, call, helpers=0):
        super().run(operations, call, helpers)
        if self._is_faulty and len(call.activations_target) == 5:
            call.activations_target[-1, -1] += 1


def pretend(monkeypatch, has, cap="", faulty=""):
    libraries = {name: Pretended(has.split(), name in faulty.split()) for name in has.split()}
    monkeypatch.setattr(instruction_sets, "open_library", libraries.get)
    monkeypatch.setattr(build, "this_platform", lambda: "linux-aarch64" if "neon" in has else "linux-x86_64")
    monkeypatch.setenv("SEQ2ONNX_ISA", cap)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("has", "cap", "chosen"),
    [
        ("generic avx2 avxvnni", "", "avxvnni"),
        ("generic avx2 avxvnni", "avx2", "avx2"),
        (SAPPHIRE_RAPIDS, "", "avx512vnni"),
        (SAPPHIRE_RAPIDS, "amx", "amx"),
        ("generic neon i8mm", "", "i8mm"),
        ("generic neon", "i8mm", "neon"),
    ],
)
def test_the_fastest_is_chosen_and_amx_only_on_request(monkeypatch, has, cap, chosen):
    pretend(monkeypatch, has, cap)
    assert best_instruction_set() == chosen


@pytest.mark.parametrize(
    ("has", "cap", "faulty", "chosen"),
    [
        ("generic avx2 avxvnni", "", "avxvnni", "avx2"),
        (SAPPHIRE_RAPIDS, "amx", "amx", "avx512vnni"),
        ("generic neon i8mm", "", "i8mm", "neon"),
        ("generic neon i8mm", "", "neon i8mm", "generic"),
    ],
)
def test_kernels_that_disagree_are_passed_over_with_a_notice(monkeypatch, has, cap, faulty, chosen):
    pretend(monkeypatch, has, cap, faulty)
    with pytest.warns(Seq2OnnxWarning, match=f"kernels gave wrong results.*SEQ2ONNX_ISA={chosen} "):
        assert best_instruction_set() == chosen


def test_amx_that_is_refused_falls_back_with_a_notice(monkeypatch):
    pretend(monkeypatch, SAPPHIRE_RAPIDS.removesuffix(" amx"), "amx")
    with pytest.warns(Seq2OnnxWarning, match="operating system refused"):
        assert best_instruction_set() == "avx512vnni"


def test_this_processors_kernels_pass_the_check():
    assert agree(open_library(best_instruction_set()), open_library("generic"))
