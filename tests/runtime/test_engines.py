import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import seq2onnx
from seq2onnx.errors import DeviceError, FolderError, OptionError, Seq2OnnxWarning
from seq2onnx.formats.manifest import FileRecord, Manifest
from seq2onnx.runtime.native import batch as native_batch
from seq2onnx.runtime.native import build, instruction_sets
from seq2onnx.runtime.protocol import ALL_LOGITS, ENGINES, Need
from tests.support import tiny

SOURCES = tiny.random_ids(0, 5, 12, 30)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny.export("t5"), tmp_path / "copy")


def test_the_native_engine_is_the_default(folder):
    native, portable = seq2onnx.load(folder), seq2onnx.load(folder, engine="ONNXRuntime")
    assert (native.engine, portable.engine) == ("native", "onnxruntime")
    found, expected = (
        model.generate(SOURCES, num_beams=3, max_new_tokens=12) for model in (native, portable)
    )
    assert [result.token_ids for result in found] == [result.token_ids for result in expected]


def test_very_many_beams_are_not_ranked_by_insertion():
    batch = seq2onnx.load(tiny.export("t5", vocab_size=600)).runner.engine.open(1)
    batch.add(SOURCES)
    assert batch.step(np.zeros((3, 1), np.int64), Need(510, True)).ids is None


def test_a_library_that_cannot_load_gives_way_to_onnx_runtime_with_one_notice(folder, monkeypatch):
    expected = seq2onnx.load(folder).generate(SOURCES, max_new_tokens=4)
    monkeypatch.setattr(build, "LIBRARIES", folder)
    monkeypatch.setattr(instruction_sets, "open_library", instruction_sets.open_library.__wrapped__)
    with pytest.warns(Seq2OnnxWarning, match="runs on ONNX Runtime.*cannot load") as notices:
        model = seq2onnx.load(folder)
        assert model.generate(SOURCES, max_new_tokens=4) == expected
    assert (model.engine, len(notices)) == ("onnxruntime", 1)
    with pytest.raises(FolderError, match="install seq2onnx again"):
        seq2onnx.load(folder, engine="native")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"engine": "tuned"}, "native, onnxruntime"), ({"engine": "native", "device": "cuda"}, 'runs on "cpu"')],
)
def test_an_engine_that_cannot_be_used_is_refused(folder, arguments, message):
    with pytest.raises(OptionError, match=message):
        seq2onnx.load(folder, **arguments)


def test_the_instruction_set_can_be_capped(monkeypatch, folder):
    monkeypatch.setenv("SEQ2ONNX_ISA", " Generic")
    assert instruction_sets.best_instruction_set() == "generic"
    monkeypatch.setenv("SEQ2ONNX_ISA", "mmx")
    with pytest.raises(OptionError, match=r"SEQ2ONNX_ISA.*generic"):
        seq2onnx.load(folder)


@pytest.mark.parametrize("engine", ENGINES)
def test_an_absurd_thread_count_is_capped(folder, engine):
    with pytest.warns(Seq2OnnxWarning, match="1,000,000 threads"):
        model = seq2onnx.load(folder, engine=engine, threads=10**6)
    assert model.generate(SOURCES[0], max_new_tokens=3).token_ids


def test_a_damaged_graph_is_reported_when_loading(folder):
    graph = folder / "onnx/encoder_model.onnx"
    graph.write_bytes(b"\xff" * graph.stat().st_size)
    with pytest.raises(FolderError, match=r"encoder_model\.onnx has changed"):
        seq2onnx.load(folder, engine="onnxruntime")
    manifest = Manifest.read(folder)
    replace(manifest, files=manifest.files | {"onnx/encoder_model.onnx": FileRecord.of(graph)}).write(folder)
    with pytest.raises(FolderError, match=r"cannot load .*encoder_model\.onnx"):
        seq2onnx.load(folder, engine="onnxruntime")


def test_a_missing_device_is_an_error(folder, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(DeviceError, match="onnxruntime-gpu"):
        seq2onnx.load(folder, device="cuda")
    with pytest.raises(OptionError, match="tpu"):
        seq2onnx.load(folder, device="tpu")


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_device_that_does_not_start_never_falls_back_to_the_cpu(folder, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(DeviceError, match="999"):
        seq2onnx.load(folder, device="cuda:999")


def test_several_workers_give_the_output_of_one(folder):
    sources = tiny.random_ids(1, *range(1, 100))
    one, three = (seq2onnx.load(folder, threads=n).generate(sources, max_new_tokens=9) for n in (1, 3))
    assert one == three


def test_a_long_output_limits_how_many_sources_join_it(folder, monkeypatch):
    monkeypatch.setattr(native_batch, "_MAX_CACHED_TOKENS", 500)
    batch = seq2onnx.load(folder).runner.engine.open(1)
    batch.add([[5, 6]])
    assert batch.room([10] * 100) == native_batch._MAX_SOURCES - 1
    batch.step(np.full((1, 470), 5), ALL_LOGITS)
    assert batch.room([10] * 100) == 2
