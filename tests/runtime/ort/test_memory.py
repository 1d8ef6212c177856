import sys
from contextlib import contextmanager

import psutil
import pytest

import seq2onnx
from seq2onnx.formats.manifest import Manifest
from seq2onnx.runtime.engines import open_step
from seq2onnx.runtime.ort.sessions import SessionSettings
from tests.support import other_exports, tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_AS")

SOURCE = [5] * 30_000


@contextmanager
def one_more_gigabyte():
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + (1 << 30), before[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)


def test_a_source_too_long_for_memory_is_a_memory_error():
    folder = tiny.export("t5")
    engine = open_step(folder, Manifest.read(folder), "fp32", SessionSettings(1))
    with one_more_gigabyte(), pytest.raises(MemoryError, match="shorter inputs"):
        engine.open(1).add([SOURCE])


def test_another_tools_export_is_not_blamed_for_lack_of_memory():
    model = seq2onnx.load(other_exports.optimum("t5", "cached"), threads=1)
    with one_more_gigabyte(), pytest.raises(MemoryError, match="shorter inputs"):
        model.generate(SOURCE, max_new_tokens=1, max_input_tokens=len(SOURCE))
    assert model.generate(SOURCE[:9], max_new_tokens=1).token_ids
