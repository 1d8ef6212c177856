import dataclasses
import shutil

import numpy as np
import onnxruntime
import pytest

import seq2onnx
from seq2onnx.errors import DeviceError, FolderError, OptionError, Seq2OnnxWarning
from seq2onnx.runtime import cores
from seq2onnx.runtime.protocol import Need
from seq2onnx.storage.manifest import Manifest
from tests.support import tiny

SOURCES = tiny.random_ids(0, 5, 12, 30)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny.export("t5"), tmp_path / "copy")


def test_tuned_graphs_of_another_version_give_way_to_the_portable_pair(folder):
    expected = seq2onnx.load(folder).generate(SOURCES, num_beams=3, max_new_tokens=12)
    dataclasses.replace(Manifest.read(folder), tuned_version=0).write(folder)
    with pytest.warns(Seq2OnnxWarning, match="portable graphs are used"):
        model = seq2onnx.load(folder)
    found = model.generate(SOURCES, num_beams=3, max_new_tokens=12)
    assert [result.token_ids for result in found] == [result.token_ids for result in expected]


def test_a_damaged_graph_is_reported_when_loading(folder):
    graph = folder / "onnx/tuned_step.onnx"
    graph.write_bytes(b"\xff" * graph.stat().st_size)
    with pytest.raises(FolderError, match=r"cannot load .*tuned_step\.onnx"):
        seq2onnx.load(folder)


def test_a_missing_device_is_an_error(folder, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(DeviceError, match="onnxruntime-gpu"):
        seq2onnx.load(folder, device="cuda")
    with pytest.raises(OptionError, match="tpu"):
        seq2onnx.load(folder, device="tpu")


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_device_that_does_not_start_never_falls_back_to_the_cpu(folder, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.warns(Seq2OnnxWarning, match="CUDA cannot run"), pytest.raises(DeviceError, match="999"):
        seq2onnx.load(folder, device="cuda:999", precision="int8")


def test_several_workers_give_the_output_of_one(folder):
    sources = tiny.random_ids(1, *range(1, 100))
    one, three = (seq2onnx.load(folder, threads=n).generate(sources, max_new_tokens=9) for n in (1, 3))
    assert one == three


@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_a_loaded_model_outlives_its_folder(folder, change):
    sources = tiny.random_ids(1, *range(1, 20))
    expected = seq2onnx.load(folder, threads=1).generate(sources, max_new_tokens=6)
    model = seq2onnx.load(folder, threads=2)
    if change == "replaced":
        seq2onnx.export(tiny.checkpoint("mt5"), folder)
    else:
        shutil.rmtree(folder)
    with pytest.warns(Seq2OnnxWarning, match="keeps its old weights"):
        assert model.generate(sources, max_new_tokens=6) == expected
    assert model.generate(sources[5], max_new_tokens=6) == expected[5]


def test_mostly_long_sources_get_one_worker(folder):
    engine = seq2onnx.load(folder, threads=2).runner.engine
    assert engine.workers([2000] * 16, 1) == 1
    assert engine.workers([2000] + [30] * 100, 1) == 2


def test_a_long_output_limits_how_many_sources_join_it(folder):
    batch = seq2onnx.load(folder).runner.engine.open(1)
    batch.add([[5, 6]])
    assert batch.room([10] * 100) == 63
    batch.step(np.full((1, 2048), 5), Need.LOGITS)
    assert batch.room([10] * 100) == 2


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"fs/cgroup/cpu.max": "250000 100000"}, 3),
        ({"fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n", "fs/cgroup/cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"fs/cgroup/cpu/cpu.cfs_quota_us": "50000\n", "fs/cgroup/cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({f"devices/system/cpu/cpu{i}/topology/thread_siblings_list": str(i % 4) for i in range(8)}, 4),
    ],
)
def test_usable_cores(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.usable_cores(tmp_path) == expected
