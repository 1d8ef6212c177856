"""Folders written by earlier releases. Never regenerate one: add a folder for each new format version.

Each `format_N` is a tiny random T5, and `format_N.json` has Transformers' answers for its checkpoint.
The folders with longer names are tiny random BARTs, for the optional parts of a format.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import seq2onnx
from seq2onnx.errors import FolderError, Seq2OnnxWarning
from seq2onnx.formats.manifest import FORMAT_VERSION, FileRecord, Manifest
from seq2onnx.runtime.native.abi import Format, SpanSet
from seq2onnx.runtime.ort.sessions import Device
from tests.support import tiny

HERE = Path(__file__).parent
every_version = pytest.mark.parametrize("version", [1, 2, 3])
pytestmark = pytest.mark.filterwarnings("ignore:.*exported before that engine existed")


def answers(version):
    return json.loads((HERE / f"format_{version}.json").read_text())


@pytest.mark.parametrize("variant", ["1", "2", "3", "3_classifier", "3_shortlist"])
def test_the_stored_files_are_unchanged(variant):
    folder = HERE / f"format_{variant}"
    manifest = Manifest.read(folder)
    assert manifest.format_version == int(variant[0])
    assert {name: FileRecord.of(folder / name) for name in manifest.files} == manifest.files


@every_version
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("engine", [None, "onnxruntime"])
def test_fp32_gives_transformers_ids(version, beams, engine):
    expected = answers(version)
    model = seq2onnx.load(HERE / f"format_{version}", engine=engine)
    results = model.generate(expected["texts"], num_beams=beams, max_new_tokens=12)
    assert [result.token_ids for result in results] == expected["ids"][str(beams)]


@every_version
@pytest.mark.parametrize(
    ("precision", "limit"), [("fp32", 1e-4), ("fp16", 0.01), ("int8", 0.15), ("int4", 1)]
)
def test_every_precision_gives_transformers_log_probabilities(version, precision, limit):
    expected = answers(version)
    scores = seq2onnx.load(HERE / f"format_{version}", precision).score(
        expected["texts"], expected["ids"]["1"]
    )
    found = np.concatenate([score.token_logprobs for score in scores])
    assert np.abs(found - np.concatenate(expected["logprobs"])).mean() < limit


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-4), ("int8", 0.05)])
@pytest.mark.parametrize("engine", ["native", "onnxruntime"])
def test_a_classifier_gives_transformers_probabilities(precision, limit, engine):
    expected = answers("3_classifier")
    found = seq2onnx.load(HERE / "format_3_classifier", precision, engine=engine).classify(expected["texts"])
    assert found == [pytest.approx(each, abs=limit) for each in expected["probabilities"]]


@pytest.mark.filterwarnings("ignore:.*ids that the tokenizer lacks")
def test_a_shortlist_gives_transformers_ids():
    expected, model = answers("3_shortlist"), seq2onnx.load(HERE / "format_3_shortlist")
    assert model.runner.engine.programs.shortlisted
    results = model.generate(expected["texts"], num_beams=1, max_new_tokens=5)
    assert [result.token_ids for result in results] == expected["ids"]


def test_format_1_runs_on_onnx_runtime_and_says_how_to_run_faster():
    with pytest.warns(Seq2OnnxWarning, match="export it again"):
        assert seq2onnx.load(HERE / "format_1").engine == "onnxruntime"
    assert seq2onnx.load(HERE / "format_2").engine == "native"


def test_a_folder_without_a_step_graph_says_that_it_is_slow_on_a_gpu(monkeypatch):
    monkeypatch.setattr(Device, "named", lambda _: Device("cuda"))
    monkeypatch.setattr(Device, "provider", "CPUExecutionProvider")
    with pytest.warns(Seq2OnnxWarning, match="no step graph.*Export it again"):
        model = seq2onnx.load(HERE / "format_2", device="cuda")
    assert model.generate(answers(2)["texts"][0], max_new_tokens=12).token_ids == answers(2)["ids"]["1"][0]


def test_a_newer_format_is_refused(tmp_path):
    folder = shutil.copytree(HERE / "format_1", tmp_path / "newer")
    (folder / "seq2onnx.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(FolderError, match="Upgrade seq2onnx"):
        seq2onnx.load(folder)


def test_only_a_new_quantized_export_caches_its_input_in_int8():
    def cache_format(folder, precision):
        return seq2onnx.load(folder, precision).runner.engine.programs.caches[SpanSet.SOURCE].format

    for precision, new in (("int8", Format.SCALED_BYTES), ("fp32", Format.FLOAT32)):
        assert cache_format(tiny.export("t5"), precision) == new
    for precision in ("int8", "int4"):
        assert cache_format(HERE / "format_2", precision) == Format.FLOAT16
