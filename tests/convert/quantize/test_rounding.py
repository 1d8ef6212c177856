import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seq2onnx.convert.quantize import rounding
from seq2onnx.errors import ExportError

shapes = st.tuples(st.integers(1, 9), st.integers(1, 140))


def weights(seed, shape):
    """Heavy tails, a common sign and a dead row: the cases that break simple scaling."""
    random = np.random.default_rng(seed)
    rows = (random.standard_t(3, shape) + random.choice([0, 8])).astype(np.float32)
    rows[1:2] = 0
    return rows


def centred(variance):
    return rounding.Moments(np.zeros(len(variance), np.float32), variance.astype(np.float32))


def unpack(values, scales, inputs):
    levels = np.stack([values & 15, values >> 4], -1).reshape(*values.shape[:2], -1).astype(np.float32) - 8
    return (levels * scales.reshape(*values.shape[:2], 1)).reshape(len(values), -1)[:, :inputs]


@given(st.integers(0, 999), shapes)
def test_no_pair_of_int8_weights_can_saturate_a_16_bit_sum(seed, shape):
    rows = weights(seed, shape)
    values, scales = rounding.pair_limited(rows)
    pairs = np.pad(values.astype(np.int32), ((0, 0), (0, shape[1] % 2))).reshape(shape[0], -1, 2)
    assert 255 * np.maximum(pairs, 0).sum(-1).max() <= 32767
    assert 255 * np.minimum(pairs, 0).sum(-1).min() >= -32768
    assert (np.abs(values * scales[:, None] - rows) <= 0.501 * scales[:, None]).all()
    assert (scales <= np.abs(rows).max(1) / 63 + 1e-29).all()


@given(st.integers(0, 999), shapes)
def test_int4_is_within_a_step_and_a_half(seed, shape):
    rows = weights(seed, shape)
    values, scales = rounding.int4_searched(rows, centred(np.ones(shape[1])))
    error = np.abs(unpack(values, scales, shape[1]) - rows)
    assert (error <= 1.5 * np.abs(rows).max(1, keepdims=True) / 8 + 1e-20).all()


def test_the_int4_search_beats_plain_rounding_where_inputs_are_large():
    random = np.random.default_rng(0)
    rows = random.standard_normal((64, 256), np.float32)
    importance = random.lognormal(0, 1.5, 256).astype(np.float32)
    blocks = rows.reshape(64, -1, 32)
    step = np.abs(blocks).max(-1, keepdims=True) / 7

    def loss(rounded):
        return (np.square(rounded.reshape(rows.shape) - rows) * importance).sum()

    searched = loss(unpack(*rounding.int4_searched(rows, centred(importance)), 256))
    unweighted = loss(unpack(*rounding.int4_searched(rows, centred(np.ones(256))), 256))
    assert searched < 0.9 * unweighted < 0.8 * loss(np.rint(blocks / step) * step)


def test_int4_errors_cancel_along_the_inputs_mean():
    random = np.random.default_rng(0)
    rows, mean = random.standard_normal((1024, 500), np.float32), random.standard_normal(500, np.float32)
    inputs = mean + random.standard_normal((200, 500))

    def loss(moments):
        return np.square(inputs @ (unpack(*rounding.int4_searched(rows, moments), 500) - rows).T).mean()

    plain = centred(np.ones(500))
    assert loss(plain._replace(mean=mean)) < 0.6 * loss(plain)


def test_a_weight_too_large_for_fp16_is_refused():
    with pytest.raises(ExportError, match="70000 does not fit in fp16"):
        rounding.to_fp16(np.array([1, -70000], np.float32))
