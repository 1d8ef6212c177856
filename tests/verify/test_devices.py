"""`verify --device cuda`, with ONNX Runtime's CPU provider in the GPU's place."""

import json
import shutil

import pytest
from onnxruntime import IOBinding
from typer.testing import CliRunner

from seq2onnx.cli.app import app
from seq2onnx.errors import DeviceError
from seq2onnx.runtime.ort import cuda, step
from seq2onnx.runtime.ort.sessions import Device
from seq2onnx.verify.run import verify
from tests.support import tiny

SEARCHES = ["greedy", "prompt lookup", "beams", "penalized beams", "diverse beams", "sampling"]


@pytest.fixture
def gpu(monkeypatch):
    bind = IOBinding.bind_output
    monkeypatch.setattr(IOBinding, "bind_output", lambda binding, name, *_: bind(binding, name))
    monkeypatch.setattr(Device, "provider", "CPUExecutionProvider")
    monkeypatch.setattr(cuda, "free_memory", lambda index: 1 << 30)


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_each_search_is_compared_with_the_cpu_and_timed_on_both(gpu, family):
    arguments = ["verify", str(tiny.export(family)), "--device", "cuda", "--max-new-tokens", "6", "--json"]
    report = json.loads(CliRunner().invoke(app, [*arguments, "--threads", "1"]).stdout)
    compared = [each for each in report["findings"] if each["check"].endswith("against the CPU")]
    assert report["passed"]
    assert [each["check"].removesuffix(" against the CPU") for each in compared] == SEARCHES
    for each in compared:
        figures = each["figures"]
        assert each["subject"] == "fp32 on cuda" and figures["exact_matches"] == figures["texts"]
        assert f"{figures['gpu_tokens_per_second']:,.0f} tokens/s" in each["summary"]
        assert f"{figures['cpu_tokens_per_second']:,.0f} on the CPU" in each["summary"]


def test_a_device_with_a_wrong_top_k_fails_every_search(gpu, monkeypatch):
    sound = step.StepBatch.step

    def faulty(batch, tokens, need):
        logits = sound(batch, tokens, need)
        is_hit = batch._engine.gpu_budget and logits.ids is not None
        return logits._replace(ids=(logits.ids + 1) % 60) if is_hit else logits

    monkeypatch.setattr(step.StepBatch, "step", faulty)
    failed = verify(tiny.export("t5", ("fp32",)), device="cuda", new_tokens=6, threads=1).problems
    assert {each.subject for each in failed} == {"fp32 on cuda"}
    assert {each.check for each in failed} >= {f"{search} against the CPU" for search in SEARCHES}


def test_graphs_without_a_manifest_are_compared_too(gpu, tmp_path):
    folder = shutil.copytree(tiny.export("t5", ("fp32",)), tmp_path / "copy")
    (folder / "seq2onnx.json").unlink()
    report = verify(folder, device="cuda", new_tokens=3, threads=1)
    compared = [each.subject for each in report.findings if each.check.endswith("against the CPU")]
    assert report.passed and compared == ["fp32 onnx/decoder_model_merged.onnx on cuda"] * len(SEARCHES)


def test_a_folder_that_cuda_cannot_run_is_refused(gpu):
    with pytest.raises(DeviceError, match="--precision fp16"):
        verify(tiny.export("t5", ("int8",)), device="cuda")
