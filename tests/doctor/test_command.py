"""The command's output, its exit statuses, and what it must not do."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from seq2onnx.formats.protobuf import encode, encode_header
from tests.support import other_exports as made
from tests.support import tiny
from tests.support.fake_hub import FakeHub

IDS = ["b", "n"]


def test_the_text_report_gives_files_sample_verdicts_and_commands(command_line):
    status, out, _ = command_line("doctor", made.optimum("t5", "cached"), "--text", "the house")
    assert status == 1
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert lines[0].endswith(": merged export in fp32")
    assert {"Input: the house", "seq2onnx works", "Optimum made for it fails (see 1)", "Problems"} <= set(
        lines
    )
    assert any(line.startswith("Mend: python -c") and "'hidden_size': 30" in line for line in lines)


def test_no_file_is_changed(doctor, tmp_path):
    def state():
        return {
            path: (path.read_bytes(), path.stat().st_mtime_ns)
            for path in tmp_path.rglob("*")
            if path.is_file()
        }

    folders = [
        made.copy_of(made.frozen("t5"), tmp_path / "a"),
        made.copy_of(made.split("t5"), tmp_path / "b"),
    ]
    before = state()
    assert all(doctor(folder)["sample"] for folder in folders)
    assert state() == before


def test_bad_files_get_a_diagnosis_and_no_traceback(doctor, tmp_path):
    path = tmp_path / "model.onnx"
    for content, words in (
        (b"not a model", "not an ONNX"),
        ((made.optimum("t5", "monolith") / path.name).read_bytes()[:999], "cut short"),
    ):
        path.write_bytes(content)
        for target in (path, tmp_path):
            (finding,) = doctor(target)["findings"]
            assert words in finding["cause"]
            assert finding["is_problem"]
    made.write_signature(path, {"pixel_values": ["b", 3, 9, 9]}, {"logits": IDS})
    assert "not an encoder-decoder" in doctor(path).problems["cannot-generate"]["cause"]


def test_a_beam_search_graph_is_fine_where_it_belongs(doctor, tmp_path):
    path = made.write_signature(
        tmp_path / "m.onnx", {"input_ids": IDS, "num_beams": [1]}, {"sequences": IDS}, "BeamSearch"
    )
    report = doctor(path)
    assert (report["ok"], report.verdicts["ONNX Runtime"], report.verdicts["seq2onnx"]) == (
        True,
        "works",
        "fails",
    )


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [([], 1, "holds no ONNX files"), (["--precision", "int3"], 2, "no precision")],
)
def test_nothing_to_diagnose_is_an_error(command_line, flags, status, words):
    found, out, err = command_line("doctor", made.checkpoint("t5"), *flags)
    assert (found, out) == (status, "")
    assert words in err


def test_a_hub_model_is_diagnosed_from_the_files_that_would_be_run(doctor, tmp_path, monkeypatch):
    hub, folder = FakeHub(), made.with_external_data("t5")
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    hub.publish(
        "org/m", {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    )
    try:
        report = doctor("org/m", "--no-generate")
        assert report.problems["undeclared-external-data"]["mend"].startswith("hf download org/m")
        assert not any(name.endswith("_data") for name in hub.downloads)
        assert doctor("org/m")["sample"]
    finally:
        hub.shutdown()
        hub.server_close()


def append_inline_weight(path, size):
    """Protobuf merges a second graph field into the first. The zeros are a hole, and take no disk space."""
    tensor = (
        encode(1, size // 4096) + encode(1, 1024) + encode(2, 1) + encode(8, "big") + encode_header(9, size)
    )
    initializer = encode_header(5, len(tensor) + size) + tensor
    with path.open("ab") as file:
        file.write(encode_header(7, len(initializer) + size) + initializer)
        file.truncate(file.tell() + size)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_gigabytes_of_inline_weights_are_not_loaded(tmp_path):
    folder = made.copy_of(made.optimum("t5", "cached"), tmp_path / "m")
    for name in ("encoder_model.onnx", "decoder_model_merged.onnx"):
        append_inline_weight(folder / name, 1800 << 20)
    code = (
        "import atexit, sys; from seq2onnx.cli.app import run;"
        "atexit.register(lambda: sys.stderr.write(open('/proc/self/status').read())); run()"
    )
    result = subprocess.run(
        [sys.executable, "-c", code, "doctor", folder, "--json"], capture_output=True, text=True
    )
    report = json.loads(result.stdout)
    assert report["findings"][0]["code"] == "head-size"
    assert report["skipped"] == ["No text was generated, as that loads 3.8 GB. Ask with --generate."]
    assert int(result.stderr.split("VmHWM:")[1].split()[0]) < 250_000  # kB


def test_our_export_on_the_hub_has_its_hashes_checked_once_it_is_downloaded(doctor, tmp_path, monkeypatch):
    hub, folder = FakeHub(), tiny.export("t5", ("int8",))
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    paths = filter(Path.is_file, folder.rglob("*"))
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    name = "onnx/encoder_model_quantized.onnx_data"
    hub.publish("someone/sound", files)
    hub.publish("someone/zeroed", files | {name: bytes(len(files[name]))})
    try:
        assert doctor("someone/sound")["ok"]
        assert "to check their hashes" in str(doctor("someone/zeroed", "--no-generate"))
        assert name in doctor("someone/zeroed").problems["damaged-export"]["cause"]
    finally:
        hub.shutdown()
        hub.server_close()
