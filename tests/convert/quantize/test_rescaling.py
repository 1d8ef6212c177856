import numpy as np
import pytest

from seq2onnx.convert.quantize import headroom
from seq2onnx.convert.quantize.calibration import calibrate
from seq2onnx.convert.quantize.smoothing import smooth
from seq2onnx.convert.reference import Forward
from tests.support import tiny
from tests.support.checkpoints import FAMILIES
from tests.support.specs import spec_of

SOURCES, FED = tiny.random_ids(0, 17, 6), tiny.random_ids(1, 5, 9)


def assert_same_function(first, second):
    sources, fed = tiny.random_ids(2, 13), tiny.random_ids(3, 7)
    expected, found = (Forward(spec).logits(sources, fed)[0] for spec in (first, second))
    np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_smoothing_changes_weights_but_not_the_function(family):
    spec = spec_of(tiny.checkpoint(family))
    smoothed, _ = smooth(spec, calibrate(spec, SOURCES, FED))
    assert not np.allclose(smoothed.head.weight.read(), spec.head.weight.read())
    assert_same_function(spec, smoothed)


@pytest.mark.parametrize("family", ["t5", "mt5", "longt5_tglobal", "mbart", "nllb", "pegasus"])
def test_shrinking_for_fp16_changes_ranges_but_not_the_function(family, monkeypatch):
    monkeypatch.setattr(headroom, "_TARGET", 0.5)
    spec = spec_of(tiny.checkpoint(family))
    shrunk = headroom.fit_fp16(spec, calibrate(spec, SOURCES, FED))
    ranges = calibrate(shrunk, SOURCES, FED)
    for layer in shrunk.encoder.layers + shrunk.decoder.layers:
        assert ranges[layer.feed_forward.down].largest_output <= 0.5
    assert_same_function(spec, shrunk)


@pytest.mark.parametrize("family", ["t5gemma", "t5gemma2"])
def test_shrinking_blocks_with_output_norms_keeps_the_function(family, monkeypatch):
    monkeypatch.setattr(headroom, "_TARGET", 0.5)
    spec = spec_of(tiny.checkpoint(family, attention_bias=True))
    shrunk = headroom.fit_fp16(spec, calibrate(spec, SOURCES, FED))
    ranges = calibrate(shrunk, SOURCES, FED)
    for layer in shrunk.encoder.layers + shrunk.decoder.layers:
        for linear in (layer.attention.value, layer.attention.output, layer.feed_forward.down):
            assert ranges[linear].largest_output <= 0.5
    assert_same_function(spec, shrunk)
