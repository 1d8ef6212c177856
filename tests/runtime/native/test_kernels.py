"""Each kernel against NumPy, on odd sizes, for every instruction set that this processor runs.

scripts/test-kernels also runs this file under sanitizers and under QEMU, so it needs only NumPy and pytest.
"""

import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from seq2onnx.formats.manifest import Manifest
from seq2onnx.runtime.native import abi, build, packing
from seq2onnx.runtime.native.abi import PANEL, Activation, Format, Kind, NormKind, SpanSet, Update
from seq2onnx.runtime.native.engine import NativeEngine
from seq2onnx.runtime.native.instruction_sets import agree
from seq2onnx.runtime.native.kv_cache import PagedCache, packed_bytes
from seq2onnx.runtime.native.library import Kernels
from seq2onnx.runtime.protocol import Limits, Need

FOLDER = Path(os.environ.get("SEQ2ONNX_TEST_KERNELS", build.LIBRARIES))
STORED = Path(__file__).parents[2] / "compatibility"
THREADS = 3


def library(name):
    return Kernels(FOLDER / build.library_name(build.this_platform(), name))


RUNNABLE = list(filter(library("generic").supports, build.instruction_sets(build.this_platform())))


@pytest.fixture(scope="module", params=os.environ.get("SEQ2ONNX_TEST_ISAS", "").split() or RUNNABLE)
def kernels(request):
    return library(request.param)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def logsumexp(x):
    return np.logaddexp.reduce(x.astype(np.float64), axis=-1)


class Bench:
    """A call whose arrays are no larger than they must be, so that a sanitizer sees any overrun."""

    def __init__(self, kernels, activations, lengths=None):
        self.kernels, self.x = kernels, np.array(activations, np.float32)
        rows, columns = self.x.shape
        lengths = np.array(lengths or [rows])
        self.spans = np.zeros((SpanSet.PAGED, len(lengths), 3), np.int64)
        self.spans[SpanSet.TOKENS, :, :2] = np.stack([lengths.cumsum() - lengths, lengths], axis=1)
        self.bytes, self.quantizations = (
            np.zeros((rows, -(-columns // 64) * 64), np.uint8),
            np.zeros((rows, 2), "f"),
        )
        self.call = abi.Call(THREADS, len(lengths), stride=columns, byte_stride=self.bytes.shape[1])
        self.call.point(
            spans=self.spans, activations=self.x, bytes=self.bytes, quantizations=self.quantizations
        )

    def run(self, *steps):
        operations = [abi.Operation(kind, True, abi.address_of(arguments)) for kind, arguments in steps]
        self.kernels.run((abi.Operation * len(steps))(*operations), self.call, self.call.threads - 1)

    def quantize(self, size):
        """Returns the first columns as the integer matmuls will see them."""
        one = Bench(self.kernels, [[1]])
        one.run((Kind.NORM, abi.Norm(size=1, quantizes=True)))
        are_signed = one.quantizations[0, 1] < 0
        self.run((Kind.NORM, abi.Norm(size=size, quantizes=True)))
        scale, zero_point = self.quantizations.T[:, :, None]
        return (self.bytes[:, :size].view(np.int8 if are_signed else np.uint8) - zero_point) * scale


def packed(kernels, kind, inputs, outputs, by_output=False):
    """A random matrix in this format, and its values as floats [inputs, outputs]."""
    random, matrix = np.random.default_rng(inputs * outputs), abi.Matrix(inputs=inputs, outputs=outputs)

    def strips(values):
        return [packing.Strip(0, 0, np.asfortranarray(values) if by_output else np.ascontiguousarray(values))]

    if kind == "int8":
        # The largest pairs that an export may hold, and random ones.
        values, scales = random.integers(-64, 65, (inputs, outputs), np.int8), normal(1, outputs) / 64
        values[:, 0], values[:, -1] = 64, -64
        packing.pack_int8(matrix, strips(values), scales, np.zeros)
        weights = values * scales
    elif kind == "int4":
        levels = random.integers(0, 16, (outputs, -(-inputs // 32) * 32), np.uint8)
        levels[0], scales = 0, normal(1, outputs, levels.shape[1] // 32) / 8
        pairs = levels[:, 0::2] | levels[:, 1::2] << 4
        packing.pack_int4(matrix, [packing.Strip(0, 0, pairs.T)], scales, np.zeros)
        weights = ((levels - 8.0) * scales.repeat(32, axis=1))[:, :inputs].T
    else:
        weights = normal(inputs, inputs, outputs)
        if kind in ("fp16", "fp16 in fp32"):
            weights = (weights * np.where(weights > 1, 1e-5, 1)).astype(np.float16)  # some are subnormal
            weights = weights if kind == "fp16" else weights.astype(np.float32)
        elif kind == "bf16 in fp32":
            exact = (weights.view(np.uint32) & 0xFFFF0000).view(np.float32)
            weights = np.where(np.arange(weights.size).reshape(weights.shape) % 2500 == 2499, weights, exact)
        packing.pack_floats(matrix, lambda: strips(weights), np.zeros)
    if matrix.format >= Format.INT8:
        kernels.sum_weights(matrix)
    return matrix, weights.astype(np.float64)


FORMATS = {
    "fp32": Format.FLOAT32,
    "fp16": Format.FLOAT16,
    "fp16 in fp32": Format.FLOAT16,
    "bf16 in fp32": Format.BFLOAT16,
    "int8": Format.INT8,
    "int4": Format.INT4,
}


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(("inputs", "outputs"), [(7, 3), (37, 65), (130, 147), (64, 16)])
def test_a_linear_layer_in_every_tile_size(kernels, kind, inputs, outputs):
    matrix, weights = packed(kernels, kind, inputs, outputs, by_output=outputs % 2 == 0 or inputs == 37)
    assert matrix.format == FORMATS[kind]
    x, bias = normal(2, 101, inputs + outputs), packing.padded(normal(3, outputs), PANEL)
    x[0, :inputs], x[1, :inputs] = 3, 0  # every byte at its largest, and a row with no range
    linear, first = abi.Linear(output=inputs).point(matrix=matrix, bias=bias), None
    for rows in (101, 1, 2, 3, 4, 5, 6, 7, 13):
        bench = Bench(kernels, x[:rows])
        seen = bench.quantize(inputs) if matrix.format >= Format.INT8 else x[:rows, :inputs]
        bench.call.threads = 1 + rows % THREADS
        bench.run((Kind.LINEAR, linear))
        np.testing.assert_allclose(bench.x[:, inputs:], seen @ weights + bias[:outputs], atol=2e-4, rtol=2e-6)
        first = bench.x if first is None else first
        np.testing.assert_array_equal(bench.x, first[:rows])  # whatever the tiles and the threads


def test_integer_sums_are_exactly_the_generic_kernels(kernels):
    assert agree(kernels, library("generic"))


@pytest.mark.parametrize("kind", [kind for kind in FORMATS if kind != "int4"])
@pytest.mark.parametrize("rows", [1, 3, 101])
@pytest.mark.parametrize("density", [0.04, 0.5])
def test_skipping_zeros_changes_no_bit(kernels, kind, rows, density):
    inputs, outputs = 130, 147
    matrix, _ = packed(kernels, kind, inputs, outputs)
    x = np.abs(normal(0, rows, inputs + outputs))
    x[:, :inputs] *= np.random.default_rng(1).random((rows, inputs)) < density
    x[0, inputs - 1], x[1:2] = 1, 0  # the last input, and a row of zeros
    dense, sparse = Bench(kernels, x), Bench(kernels, x)
    linear = abi.Linear(output=inputs, update=Update.ADD).point(matrix=matrix)
    dense.quantize(inputs)
    dense.run((Kind.LINEAR, linear))
    sparse.quantize(inputs)
    sparse.call.point(nonzeros=(lists := np.zeros(x.shape, np.uint16)))
    linear.is_sparse = True
    sparse.run((Kind.LIST_NONZEROS, linear), (Kind.LINEAR, linear))
    np.testing.assert_array_equal(sparse.x, dense.x)
    if kind != "int8":
        assert lists[0, 1 : 1 + lists[0, 0]].tolist() == np.flatnonzero(x[0, :inputs]).tolist()


def test_calls_from_several_threads_share_the_helpers(kernels):
    matrix, _ = packed(kernels, "fp32", 70, 330)
    x, linear = normal(0, 9, 400), abi.Linear(output=70, update=Update.ADD).point(matrix=matrix)
    steps = [(Kind.LINEAR, linear), (Kind.NORM, abi.Norm(0, 70, 0, 70, NormKind.RMS).point(gain=x[0]))] * 5

    def result(threads):
        bench = Bench(kernels, x)
        bench.call.threads = threads
        bench.run(*steps)
        return bench.x.tobytes()

    with ThreadPoolExecutor(3) as callers:
        assert set(callers.map(result, [2, 3, 8, 70] * 4)) == {result(1)}


ACTIVATIONS = {
    Activation.IDENTITY: lambda x: x,
    Activation.RELU: lambda x: np.maximum(x, 0),
    Activation.GELU: lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    Activation.GELU_TANH: lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    Activation.SILU: lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("update", Update)
def test_activations_and_updates(kernels, activation, update):
    values = np.array([*np.linspace(-9, 9, 73), -1e4, -100, 100, 1e4, 1e-9, np.nan], np.float32)
    matrix = abi.Matrix(inputs=1, outputs=len(values))
    packing.pack_floats(matrix, lambda: [packing.Strip(0, 0, values[None])], np.zeros)
    before = normal(0, 1, len(values))
    bench = Bench(kernels, np.hstack([[[1]], before]))
    bench.run((Kind.LINEAR, abi.Linear(output=1, activation=activation, update=update).point(matrix=matrix)))
    y = ACTIVATIONS[activation](values.astype(np.float64))
    np.testing.assert_allclose(
        bench.x[:, 1:], [y[None], y + before, y * before][update], atol=2e-6, rtol=1e-6
    )


@pytest.mark.parametrize("kind", NormKind)
@pytest.mark.parametrize("size", [1, 5, 16, 45])
def test_norms_and_their_quantization(kernels, kind, size):
    x, gain, bias = normal(0, 9, size) * 30 + 5, normal(1, size), normal(2, size)
    bench = Bench(kernels, np.hstack([x, x]))
    bench.run((Kind.NORM, abi.Norm(0, size, 0, size, kind, epsilon=0.1).point(gain=gain, bias=bias)))
    centred = x - x.mean(axis=1, keepdims=True) * (kind == NormKind.LAYER)
    spread = np.sqrt(np.square(centred).mean(axis=1, keepdims=True) + 0.1) if kind else 1
    expected = centred / spread * gain + bias
    np.testing.assert_allclose(bench.x, np.hstack([expected, x]), atol=2e-5)
    step = (np.maximum(expected.max(axis=1), 0) - np.minimum(expected.min(axis=1), 0))[:, None] / 254
    assert (np.abs(bench.quantize(size) - expected) <= 0.501 * step + 2e-5).all()


def test_quantizing_keeps_a_nan(kernels):
    assert np.isnan(Bench(kernels, [[1, np.nan, 2]]).quantize(3)).all()


@pytest.mark.parametrize("kind", [kind for kind in FORMATS if kind != "int4"])
def test_embeddings(kernels, kind):
    table, vectors = packed(kernels, kind, 37, 147, by_output=True)
    positions, offsets = packed(kernels, "fp32", 37, 5, by_output=True)
    ids, places, gain = np.arange(147), np.arange(147) % 6 - 1, normal(0, 37)
    bench = Bench(kernels, normal(1, 147, 37))
    bench.call.point(token_ids=ids, position_ids=places)
    bench.run((Kind.EMBED, abi.Embed().point(table=table, gain=gain, positions=positions)))
    np.testing.assert_allclose(
        bench.x, vectors.T * gain + offsets.T[places] * (places >= 0)[:, None], atol=2e-6
    )


def test_a_token_with_a_vector_of_its_own(kernels):
    table, vectors = packed(kernels, "fp32", 37, 20, by_output=True)
    bench, own = Bench(kernels, normal(1, 3, 37)), normal(2, 37)
    bench.call.point(token_ids=np.array([0, 19, 3]))
    bench.run((Kind.EMBED, abi.Embed(replaced_token=19).point(table=table, replacement=own)))
    np.testing.assert_array_equal(bench.x, [vectors[:, 0], own, vectors[:, 3]])


@pytest.mark.parametrize("size", [1, 16, 45])
def test_a_norm_added_to_its_output(kernels, size):
    x, before, gain = normal(0, 9, size) * 30, normal(1, 9, size), normal(2, size)
    bench = Bench(kernels, np.hstack([before, x]))
    bench.run((Kind.NORM, abi.Norm(0, size, 0, size, NormKind.RMS, epsilon=0.1, adds=True).point(gain=gain)))
    expected = before + x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + 0.1) * gain
    np.testing.assert_allclose(bench.x[:, :size], expected, atol=2e-6)


@pytest.mark.parametrize("half", [1, 5, 16, 35])
def test_rotary_positions(kernels, half):
    positions, frequencies = np.array([0, 1, 7, 4095, 100_000, 3]), np.abs(normal(0, half))
    x = normal(1, len(positions), 1 + 6 * half)
    bench = Bench(kernels, x)
    bench.call.point(position_ids=positions)
    bench.run((Kind.ROTATE, abi.Rotate(1, 3, 2 * half).point(frequencies=frequencies)))
    pairs, angles = x[:, 1:].reshape(-1, 3, 2, half), positions.astype(np.float32)[:, None] * frequencies
    turned = (pairs[:, :, 0] + 1j * pairs[:, :, 1]) * np.exp(1j * angles.astype(np.float64))[:, None]
    expected = np.stack([turned.real, turned.imag], axis=2).reshape(len(x), -1)
    np.testing.assert_allclose(bench.x, np.hstack([x[:, :1], expected]), atol=2e-6)


def test_a_soft_cap(kernels):
    values = np.array([*np.linspace(-90, 90, 73), -1e9, 1e9, 1e-9, np.nan], np.float32)
    matrix = abi.Matrix(inputs=1, outputs=len(values))
    packing.pack_floats(matrix, lambda: [packing.Strip(0, 0, values[None])], np.zeros)
    bench = Bench(kernels, np.ones((1, 1 + len(values))))
    bench.run((Kind.LINEAR, abi.Linear(output=1, cap=30).point(matrix=matrix)))
    np.testing.assert_allclose(bench.x[0, 1:], 30 * np.tanh(values / 30), atol=1e-5)


def attend(queries, keys, values, heads, bias, cap=0):
    size = queries.shape[1] // heads
    q, k, v = (x.reshape(len(x), -1, size).swapaxes(0, 1).astype(np.float64) for x in (queries, keys, values))
    k, v = (x.repeat(heads // len(x), axis=0) for x in (k, v))
    scores = q @ k.swapaxes(1, 2) * 0.5
    scores = (cap * np.tanh(scores / cap) if cap else scores) + bias
    return (np.exp(scores - logsumexp(scores)[..., None]) @ v).swapaxes(0, 1).reshape(len(queries), -1)


def relative(table, offsets):
    return table[:, np.clip(offsets, -3, 3) + 3]


def keys_of(cache, table, window=-1, block_size=1):
    return abi.Keys(cache, window, window, block_size, 3).point(
        bias=np.pad(table, [(0, 0), (PANEL, PANEL)], "edge")
    )


def as_cached(x, kind):
    if kind == Format.SCALED_BYTES:  # each channel has its own scale
        largest = np.abs(x).max(axis=0)
        return np.rint(x * (np.float32(127) / largest)) * (largest / 127)
    return x.astype(np.float16) if kind == Format.FLOAT16 else x


def give_scratch(bench, size, keys):
    bench.call.scratch_stride = stride = sum(packing.panel_count(count) * PANEL for count in (size, *keys))
    bench.call.point(scratch=np.empty((THREADS, abi.QUERY_ROWS, stride), np.float32))


@pytest.mark.parametrize("kind", [Format.FLOAT32, Format.FLOAT16])
@pytest.mark.parametrize(
    ("size", "window", "block"), [(5, -1, 0), (32, -1, 0), (19, 4, 0), (70, 20, 3), (8, 0, 7)]
)
def test_attention_over_packed_keys(kernels, kind, size, window, block):
    lengths, heads, inner = np.array([1, 53, 16, 2]), 3, 3 * size
    counts, tokens = lengths // block if block else lengths * 0, lengths.sum()
    bench = Bench(kernels, normal(0, tokens + counts.sum(), 3 * inner), lengths.tolist())
    x, tables, memory, parts, steps = bench.x.copy(), normal(1, 2, heads, 7), [], [], []
    bench.spans[SpanSet.SUMMARIES, :, :2] = np.stack([tokens + counts.cumsum() - counts, counts], axis=1)
    if block:
        steps.append((Kind.SUM_BLOCKS, abi.SumBlocks(inner, 2 * inner, block)))
    for span_set, table in zip([SpanSet.TOKENS, SpanSet.SUMMARIES][: 1 + bool(block)], tables, strict=False):
        cache = abi.KvCache(span_set, 1, kind, heads, size)
        for span in bench.spans[span_set]:
            memory.append(np.full(packed_bytes(cache, span[1]), 0xFF, np.uint8))
            span[2] = memory[-1].ctypes.data
        steps.append((Kind.STORE_KV, abi.StoreKv(inner, 2 * inner, cache)))
        parts.append(keys_of(cache, table, block_size=block) if span_set else keys_of(cache, table, window))
    give_scratch(bench, size, [lengths.max(), counts.max()])
    bench.run(*steps, (Kind.ATTENTION, abi.Attention(0, 0, len(parts), tuple(parts), 0.5, heads)))

    for (first, length, _), (summary, count, _) in zip(*bench.spans[:2], strict=True):
        own, positions = x[first : first + length], np.arange(length)
        offsets, seen = positions - positions[:, None], own[:, inner:]
        bias = np.where((np.abs(offsets) <= window) | (window < 0), relative(tables[0], offsets), -np.inf)
        if count:
            owners, sums = (
                np.minimum(positions // block, count - 1),
                bench.x[summary : summary + count, inner:],
            )
            np.testing.assert_allclose(sums, [seen[owners == i].sum(axis=0) for i in range(count)], atol=1e-5)
            seen = np.concatenate([seen, sums])
            bias = np.concatenate([bias, relative(tables[1], np.arange(count) - owners[:, None])], axis=2)
        expected = attend(own[:, :inner], *np.split(as_cached(seen, kind), 2, axis=1), heads, bias)
        np.testing.assert_allclose(bench.x[first : first + length, :inner], expected, atol=3e-5)


@pytest.mark.parametrize("kind", [Format.FLOAT32, Format.FLOAT16])
@pytest.mark.parametrize(
    ("size", "beams", "counts"), [(5, 1, [29, 1, 3, 40, 1]), (32, 3, [1] * 40), (70, 2, [1] * 3)]
)
def test_attention_over_the_paged_cache(kernels, kind, size, beams, counts):
    heads, inner, table = 2, 2 * size, normal(0, 2, 7)
    cache = abi.KvCache(SpanSet.PAGED, 1, kind, heads, size)
    paged, histories, keys = PagedCache(cache, beams), [], keys_of(cache, table)
    for step, count in enumerate(counts):
        if step < 2:  # the second source joins late
            paged.add(1)
            histories += [np.zeros((0, 2 * inner), np.float32)] * beams
        if beams > 1:
            row, parent = step % beams, (step + 1) % beams
            paged.reorder(np.array([parent if at == row else at for at in range(len(histories))]))
            histories[row] = histories[parent]
        x = normal(step, len(histories), count, 3 * inner)
        bench = Bench(kernels, x.reshape(-1, 3 * inner), [beams * count] * (len(histories) // beams))
        positions = paged.extend(count)
        bench.call.point(lengths=paged.lengths, slots=paged.slots)
        bench.call.new_tokens, bench.call.slot_stride = count, paged.slots.shape[1]
        give_scratch(bench, size, [paged.lengths.max()])
        attention = abi.Attention(0, 0, 1, (keys,), 0.5, heads)
        bench.run((Kind.STORE_KV, abi.StoreKv(inner, 2 * inner, cache)), (Kind.ATTENTION, attention))
        for row, found in enumerate(bench.x.reshape(x.shape)):
            histories[row] = np.concatenate([histories[row], as_cached(x[row, :, inner:], kind)])
            offsets = np.arange(len(histories[row])) - positions[row, :, None]
            bias = np.where(offsets <= 0, relative(table, offsets), -np.inf)
            expected = attend(x[row, :, :inner], *np.split(histories[row], 2, axis=1), heads, bias)
            np.testing.assert_allclose(found[:, :inner], expected, atol=3e-5)


@pytest.mark.parametrize("kind", [Format.FLOAT32, Format.FLOAT16])
@pytest.mark.parametrize(("size", "kv_heads", "cap"), [(5, 2, 1.5), (64, 3, 0), (18, 1, 4)])
def test_grouped_capped_attention_in_windows_and_merged(kernels, kind, size, kv_heads, cap):
    heads, inner, kv_size, length = 6, 6 * size, kv_heads * size, 45
    packed_cache, slots = (
        abi.KvCache(each, 0, kind, kv_heads, size) for each in (SpanSet.SOURCE, SpanSet.PAGED)
    )
    memory, source = (
        np.empty(packed_bytes(packed_cache, length), np.uint8),
        normal(0, length, inner + 2 * kv_size),
    )

    def run(bench, cache, *parts):
        bench.spans[SpanSet.SOURCE, 0] = 0, length, memory.ctypes.data
        give_scratch(bench, size, [length, 70])
        attention = abi.Attention(0, 0, len(parts), parts, 0.5, heads, cap)
        bench.run((Kind.STORE_KV, abi.StoreKv(inner, inner + kv_size, cache)), (Kind.ATTENTION, attention))
        return bench.x[:, :inner]

    def expected(queries, seen, is_visible):
        keys, values = np.split(as_cached(seen[:, inner:], kind), 2, axis=1)
        return attend(queries[:, :inner], keys, values, heads, np.where(is_visible, 0, -np.inf), cap)

    offsets = np.arange(length) - np.arange(length)[:, None]
    found = run(Bench(kernels, source), packed_cache, abi.Keys(packed_cache, 2, 19, 1))
    np.testing.assert_allclose(found, expected(source, source, (offsets >= -2) & (offsets <= 19)), atol=3e-5)

    paged, seen = PagedCache(slots, 1), source
    paged.add(1)
    for count in (1, 37, 1):
        x, positions = normal(len(seen), count, source.shape[1]), paged.extend(count)
        bench, seen = Bench(kernels, x), np.concatenate([seen, x])
        bench.call.point(lengths=paged.lengths, slots=paged.slots)
        bench.call.new_tokens, bench.call.slot_stride = count, paged.slots.shape[1]
        found = run(bench, slots, abi.Keys(slots, 3, 0, 1), abi.Keys(packed_cache, -1, -1, 1))
        own = np.arange(len(seen)) - length
        is_visible = (own < 0) | ((own <= positions.T) & (own >= positions.T - 3))
        np.testing.assert_allclose(found, expected(x, seen, is_visible), atol=3e-5)


@pytest.mark.parametrize(("size", "length", "rows"), [(5, 1, 1), (64, 45, 4), (70, 130, 29)])
def test_cross_attention_over_an_int8_cache(kernels, size, length, rows):
    heads, inner = 4, 4 * size
    cache = abi.KvCache(SpanSet.SOURCE, 1, Format.SCALED_BYTES, 2, size)
    memory = np.full(packed_bytes(cache, length), 0xFF, np.uint8)
    source, queries = normal(0, length, inner) * np.abs(normal(1, inner)), normal(2, rows, inner)

    def attend_to(seen):
        prefill, step = Bench(kernels, seen), Bench(kernels, queries)
        prefill.spans[SpanSet.SOURCE, 0] = step.spans[SpanSet.SOURCE, 0] = 0, length, memory.ctypes.data
        prefill.run((Kind.STORE_KV, abi.StoreKv(0, inner // 2, cache)))
        give_scratch(step, size, [length])
        # This is the second layer, and its last head and its first are recorded.
        step.call.point(weights=recorded, places=np.array([2, -1, -1, -1, 1, -1, -1, 0]))
        step.call.heads, step.call.tokens = recorded.shape[1:]
        keys = abi.Keys(cache, -1, -1, 1)
        step.run((Kind.ATTENTION, abi.Attention(0, 0, 1, (keys,), 0.5, heads, first_head=heads)))
        return step.x

    recorded = np.zeros((rows, 3, length), np.float32)
    keys, values = np.split(as_cached(source, Format.SCALED_BYTES), 2, axis=1)
    np.testing.assert_allclose(attend_to(source), attend(queries, keys, values, heads, 0), atol=3e-5)
    scores = 0.5 * np.stack([queries[:, -size:] @ keys[:, -size:].T, queries[:, :size] @ keys[:, :size].T], 1)
    np.testing.assert_allclose(recorded[:, :2], np.exp(scores - logsumexp(scores)[..., None]), atol=3e-5)
    assert not recorded[:, 2].any()
    source[-1, -1] = np.nan
    assert np.isnan(attend_to(source)[:, -1]).all()


def top_k_of(bench, head, steps, named, top_k, with_logsumexp):
    """Run a head's operations. A step is a kind for `head`, or a kind with arguments of its own."""
    rows, panels = len(bench.x), packing.panel_count(head.matrix_target.outputs)
    scratch = panels * (PANEL // 2 if Kind.COMPUTE_CANDIDATES in steps else 2)
    ids = np.hstack([named, np.zeros((rows, top_k), np.int64)])
    logits, sums = np.empty(ids.shape, np.float32), np.empty((rows, 2), np.float32)
    bench.call.named, bench.call.top_k = named.shape[1], top_k
    bench.call.point(
        ids=ids,
        logits=logits,
        logsumexp=sums if with_logsumexp else None,
        candidates=np.empty((rows, abi.SEGMENTS, top_k), abi.CANDIDATE),
        partial=np.empty(rows * max(abi.SEGMENTS, scratch), np.float32),
        floors=np.full(rows, -np.inf, np.float32),
    )
    bench.run(*(step if isinstance(step, tuple) else (step, head) for step in steps))
    assert (bench.call.floors_target == -np.inf).all(), "the next call starts from these"
    return ids, logits, sums


def sketch(bench, head):
    """Give the head its sketch, and the bench the bytes that the sketch reads."""
    size, x = head.matrix_target.inputs, bench.x.copy()
    packing.sketch_head(head.point(spreads=np.ones(size, np.float32)), bench.kernels, np.zeros)
    bench.run((Kind.NORM, abi.Norm(size=size, quantizes=True).point(gain=head.spreads_target)))
    bench.x[:] = x


def all_logits(bench, head):
    bench.call.point(logits=(logits := np.empty((len(bench.x), head.matrix_target.outputs), np.float32)))
    bench.run((Kind.ALL_LOGITS, head))
    return logits


def ranked(everything, top_k):
    """Name up to three tokens in each row. Return them, and the top-k and the logsumexps to expect."""
    named, others = np.full((len(everything), 3), -1), everything.copy()
    for row, logits in enumerate(everything):
        tokens = sorted({logits.argmax(), len(logits) - 1, 0})[: 3 - row % 4]
        named[row, : len(tokens)], others[row, tokens] = tokens, -np.inf
    ids = np.hstack([named, np.argsort(-others, axis=1, kind="stable")[:, :top_k]])
    values = np.where(ids < 0, -np.inf, np.take_along_axis(everything, ids, axis=1))
    return named, (ids.tolist(), values.tolist()), [logsumexp(everything), logsumexp(others)]


@pytest.mark.parametrize("kind", ["fp32", "bf16 in fp32", "int8"])
@pytest.mark.parametrize(
    ("vocabulary", "rows", "top_k", "cap"),
    [(11, 1, 1, 0), (131, 99, 5, 0), (4507, 3, 8, 0), (4507, 3, 8, 70)],
)
def test_the_head_ranks_as_all_the_logits_would(kernels, kind, vocabulary, rows, top_k, cap):
    size = 133 if rows < 9 else 21
    matrix, _ = packed(kernels, kind, size, vocabulary)
    bias = packing.padded(normal(0, vocabulary) - 60, PANEL)  # so that the padding would win
    head, bench = abi.Head().point(matrix=matrix, bias=bias), Bench(kernels, normal(1, rows, size))
    head.cap = cap
    bench.quantize(size)
    named, expected, totals = ranked(all_logits(bench, head), top_k)

    ids, logits, sums = top_k_of(bench, head, [Kind.SCAN_VOCABULARY, Kind.MERGE_TOP_K], named, top_k, True)
    assert (ids.tolist(), logits.tolist()) == expected
    np.testing.assert_allclose(sums.T, totals, rtol=1e-6, atol=1e-5)

    sketch(bench, head)
    ids, logits, _ = top_k_of(bench, head, [Kind.SCREEN_VOCABULARY, Kind.RESCORE], named, top_k, False)
    assert (ids.tolist(), logits.tolist()) == expected
    if vocabulary > 1000:
        bounds = bench.call.partial_target.reshape(rows, 2, -1)[:, 0]
        assert np.isnan(bounds).mean() < 0.75, "most panels are never computed"


SCREENED_SUM = (Kind.SCREEN_VOCABULARY, Kind.RESCORE, Kind.REFINE_SUMS, Kind.ADD_UP_SUMS)


@pytest.mark.parametrize(
    ("vocabulary", "rows", "spread", "cap"),
    [(11, 1, 3, 0), (4507, 99, 3, 0), (4507, 3, 9, 0), (4507, 3, 5, 30), (12_001, 2, 0.01, 0)],
)
def test_a_screened_head_gives_the_logsumexp(kernels, vocabulary, rows, spread, cap):
    size, matrix = 133, abi.Matrix(inputs=133, outputs=vocabulary)
    # As in T5, the inputs' weights differ in size and are far from centred.
    sizes = np.exp(normal(2, size, 1))
    weights = (normal(0, size, vocabulary) + 3 * normal(3, size, 1)) * sizes
    packing.pack_floats(matrix, lambda: [packing.Strip(0, 0, weights)], np.zeros)
    head = abi.Head().point(matrix=matrix, bias=packing.padded(normal(4, vocabulary) * spread / 9 - 9, PANEL))
    head.cap, x = cap, normal(1, rows, size) / sizes.T * spread / math.sqrt(size)
    together, alone = Bench(kernels, x), Bench(kernels, x[:1])
    named, expected, totals = ranked(all_logits(together, head), 4)
    sketch(together, head)
    ids, logits, sums = top_k_of(together, head, SCREENED_SUM, named, 4, True)
    assert (ids.tolist(), logits.tolist()) == expected
    np.testing.assert_allclose(sums.T, totals, rtol=0, atol=1e-4)
    sketch(alone, head)
    alone.call.threads = 1
    np.testing.assert_array_equal(top_k_of(alone, head, SCREENED_SUM, named[:1], 4, True)[2], sums[:1])


@pytest.mark.parametrize(("inputs", "outputs"), [(7, 3), (37, 65), (130, 147), (64, 16)])
def test_int8_arranged_by_output_gives_the_same_bits(kernels, inputs, outputs):
    def results():
        bench = Bench(kernels, normal(0, 5, inputs))
        bench.quantize(inputs)
        logits = all_logits(bench, abi.Head().point(matrix=matrix))
        bench.call.point(token_ids=np.arange(5) * 37 % outputs)
        bench.run((Kind.EMBED, abi.Embed().point(table=matrix)))
        return np.hstack([logits, bench.x])

    matrix, _ = packed(kernels, "int8", inputs, outputs)
    expected = results()
    packing.arrange_by_output(matrix)
    np.testing.assert_array_equal(results(), expected)


def shortlist_of(kernels, size, vocabulary, bias):
    """Return a head, and the steps of a shortlist whose estimates are its logits without `bias`."""
    (matrix, _), (copy, _) = (packed(kernels, "int8", size, vocabulary) for _ in range(2))
    packing.arrange_by_output(matrix)
    low_rank = abi.Head().point(matrix=copy, bias=packing.padded(np.zeros(vocabulary, np.float32), PANEL))
    head = abi.Head().point(matrix=matrix, bias=packing.padded(bias.astype(np.float32), PANEL))
    return head, [(Kind.ESTIMATE_VOCABULARY, low_rank), Kind.COMPUTE_CANDIDATES]


@pytest.mark.parametrize(
    ("vocabulary", "rows", "top_k", "cap"),
    [(11, 1, 1, 0), (1031, 99, 5, 0), (9001, 3, 64, 0), (9001, 3, 8, 200)],
)
def test_a_shortlist_with_good_estimates_ranks_as_all_the_logits_would(kernels, vocabulary, rows, top_k, cap):
    head, steps = shortlist_of(kernels, 37, vocabulary, normal(0, vocabulary) / 50 - 20)
    head.cap, bench = cap, Bench(kernels, normal(1, rows, 37) / 4)
    bench.quantize(37)
    named, expected, totals = ranked(all_logits(bench, head), top_k)
    ids, logits, sums = top_k_of(bench, head, steps, named, top_k, True)
    assert (ids.tolist(), logits.tolist()) == expected
    np.testing.assert_allclose(sums.T, totals, atol=0.1)  # a third or more of the sum is estimated


def test_a_shortlist_misses_an_underrated_winner_unless_it_is_named(kernels):
    bench, bias = Bench(kernels, normal(1, 1, 37).repeat(2, axis=0)), np.zeros(9001)
    bench.quantize(37)
    winner = all_logits(bench, shortlist_of(kernels, 37, 9001, bias)[0])[0].argmin()
    bias[winner] = 1000
    head, steps = shortlist_of(kernels, 37, 9001, bias)
    everything = all_logits(bench, head)[0]
    ids, logits, _ = top_k_of(bench, head, steps, np.array([[winner], [-1]]), 1, False)
    assert logits[0, 0] == everything.max()
    assert ids[:, 1].tolist() == [everything.argsort()[-2]] * 2


def test_a_shortlist_reports_a_nan(kernels):
    head, steps = shortlist_of(kernels, 3, 9001, np.zeros(9001))
    bench = Bench(kernels, [[1, np.nan, 2]])
    bench.quantize(3)
    assert np.isnan(top_k_of(bench, head, steps, np.zeros((1, 0), np.int64), 2, True)[1]).all()


@pytest.mark.parametrize(
    "steps", [(Kind.SCAN_VOCABULARY, Kind.MERGE_TOP_K), (Kind.SCREEN_VOCABULARY, Kind.RESCORE)]
)
@pytest.mark.parametrize("token", [0, 77, 4506])
def test_one_nan_weight_in_the_head_is_reported(kernels, steps, token):
    weights, matrix = normal(0, 21, 4507), abi.Matrix(inputs=21, outputs=4507)
    weights[3, token] = np.nan
    packing.pack_floats(matrix, lambda: [packing.Strip(0, 0, weights)], np.zeros)
    head, bench = abi.Head().point(matrix=matrix), Bench(kernels, normal(1, 2, 21))
    sketch(bench, head)
    _, logits, _ = top_k_of(bench, head, steps, np.zeros((2, 0), np.int64), 2, False)
    assert np.isnan(logits).any(axis=1).all()


def test_the_int4_sketch_keeps_a_winner_that_it_underrates_by_five_deviations(kernels):
    size, winner, rival = 128, 5, 40
    values, scales = np.zeros((size, 64), np.int8), np.ones(64, np.float32)
    # The first weight makes the sketch's step 8, so that it rounds every 3 to 0.
    values[0, winner], values[1:, winner] = 60, 3
    values[1, rival] = 60  # which the sketch keeps nearly as it is
    matrix = abi.Matrix(inputs=size, outputs=64)
    packing.pack_int8(matrix, [packing.Strip(0, 0, values)], scales, np.zeros)
    kernels.sum_weights(matrix)
    x = np.zeros((1, size), np.float32)
    x[0, 1:26] = 1  # 25 equal errors add up to 5 times their usual sum
    bias = np.zeros(64, np.float32)
    bias[rival] = 10
    head, bench = abi.Head().point(matrix=matrix, bias=bias), Bench(kernels, x)
    sketch(bench, head)
    steps = [Kind.SCREEN_VOCABULARY, Kind.RESCORE]
    assert top_k_of(bench, head, steps, np.zeros((1, 0), np.int64), 1, False)[0].tolist() == [[winner]]


@pytest.mark.parametrize(
    ("precision", "limit"), [("fp32", 1e-4), ("fp16", 0.01), ("int8", 0.15), ("int4", 1)]
)
def test_a_stored_export_gives_transformers_log_probabilities(kernels, precision, limit):
    folder, answers = STORED / "format_2", json.loads((STORED / "format_2.json").read_text())
    manifest = Manifest.read(folder)
    graphs = manifest.precisions[precision]
    data_files = [folder / name for name in graphs.data_files]
    batch = NativeEngine(
        folder / graphs.layout, data_files, Limits.of(manifest.shapes), kernels, THREADS
    ).open(1)
    batch.add(answers["sources"])
    length = min(map(len, answers["ids"]["1"]))
    tokens = np.array([[0, *ids[:length]] for ids in answers["ids"]["1"]])
    for position in range(length):
        scores = batch.step(tokens[:, [position]], Need(1, True, tokens[:, [position + 1]]))
        expected = [logprobs[position] for logprobs in answers["logprobs"]]
        assert np.abs(scores.values[:, 0] - scores.logsumexp - expected).mean() < limit
