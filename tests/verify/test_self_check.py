"""The self-check must fail on faults planted in the exporter."""

import numpy as np
import pytest
from msgspec.structs import replace

import seq2onnx
from seq2onnx.convert.graph import portable
from seq2onnx.convert.quantize import rounding
from seq2onnx.errors import CheckError, Seq2OnnxWarning
from seq2onnx.formats.manifest import Manifest
from seq2onnx.runtime.native import packing
from seq2onnx.verify import limits, self_check
from tests.support import tiny


def assert_refused(model, folder, precision, message):
    with pytest.raises(CheckError, match=message):
        seq2onnx.export(model, folder / "out", precision)
    assert not (folder / "out").exists()


def test_a_missing_output_scale_fails_though_greedy_text_would_not_change(tmp_path, monkeypatch):
    logits = portable.output_logits
    monkeypatch.setattr(
        portable, "output_logits", lambda p, spec, x: logits(p, replace(spec, output_scale=1), x)
    )
    assert_refused(tiny.checkpoint("t5"), tmp_path, "fp32", "portable graphs differ from the checkpoint")
    seq2onnx.export(tiny.checkpoint("t5"), tmp_path / "unchecked", check=False)
    assert Manifest.read(tmp_path / "unchecked").checks == {}


def test_an_ignored_mask_fails(tmp_path, monkeypatch):
    visible = portable.visible_keys
    monkeypatch.setattr(portable, "visible_keys", lambda b, mask: visible(b, b("Add", mask, 1)))
    assert_refused(tiny.checkpoint("t5"), tmp_path, "fp32", "with padding")


def test_a_cache_that_forgets_its_position_fails(tmp_path, monkeypatch):
    embed = portable.embed
    monkeypatch.setattr(
        portable, "embed", lambda p, stack, ids, start=0, table=None: embed(p, stack, ids, table=table)
    )
    assert_refused(tiny.checkpoint("bart"), tmp_path, "fp32", "with a cache")


@pytest.mark.parametrize("bytes_in_memory", [0, 1 << 30])
def test_a_fault_in_the_native_engine_fails(tmp_path, monkeypatch, bytes_in_memory):
    monkeypatch.setattr(self_check, "_MOST_BYTES_IN_MEMORY", bytes_in_memory)
    assert Manifest.read(seq2onnx.export(tiny.checkpoint("t5"), tmp_path / "sound")).checks
    place = packing._place
    monkeypatch.setattr(
        packing, "_place", lambda to, strip: place(to, strip._replace(values=strip.values[::-1]))
    )
    assert_refused(tiny.checkpoint("t5"), tmp_path, "fp32", "native kernels differ")


@pytest.mark.external
def test_the_kl_ceiling_rejects_one_weight_scale_for_a_whole_matrix_without_smoothing(tmp_path, monkeypatch):
    def one_scale(rows):
        scale = np.abs(rows).max() / np.float32(63)
        return np.rint(rows / scale).astype(np.int8), np.full(len(rows), scale)

    def only_untie(spec, *_, **__):  # smoothing is also what lets a tied table be stored in one form
        return replace(spec, head=replace(spec.head, weight=spec.head.weight.times(1))), {}

    monkeypatch.setattr(rounding, "pair_limited", one_scale)
    monkeypatch.setattr("seq2onnx.convert.write.smooth", only_untie)
    assert_refused("google-t5/t5-small", tmp_path, "int8", "KL divergence")


@pytest.mark.external
def test_real_int8_reports_figures_far_below_the_ceiling(exported):
    figures = Manifest.read(exported("google-t5/t5-small", "int8")).checks["int8"]
    assert 0 < figures["kl"] < 0.004
    assert figures["top1_agreement"] > 0.95


def test_a_poor_precision_warns(tmp_path, monkeypatch):
    monkeypatch.setitem(limits.KL_LIMITS, "int4", (1e-4, 10))
    with pytest.warns(Seq2OnnxWarning, match="int4 follows fp32 poorly"):
        seq2onnx.export(tiny.checkpoint("t5"), tmp_path / "out", "int4")
    verdict = limits.verdict("int4", Manifest.read(tmp_path / "out").checks["int4"])
    assert verdict.startswith("follows the checkpoint poorly")
    assert "(close up to 0.0001, limit 10)" in verdict
