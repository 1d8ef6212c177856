"""Fits a shortlist: a low-rank copy of the output head, which picks the tokens to compute exactly.

The head is whitened by the covariance of its inputs, and its leading singular directions are kept. Of all
heads of that rank, this one has the least squared error in the logits on the text that it was fitted on.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from seq2onnx.convert import samples
from seq2onnx.convert.graph.data_file import DataFile
from seq2onnx.convert.quantize.rounding import pair_limited
from seq2onnx.convert.reference import Forward, Texts
from seq2onnx.convert.spec import Spec
from seq2onnx.convert.tensor import Floats, Tensor
from seq2onnx.formats import layout

SHORTLIST_PRECISIONS = ("int8", "int4")
# Below this vocabulary, the candidates cost about as much as a shortlist saves.
LEAST_VOCABULARY = 8192

# Of the width. Fitted on 60 sentences, t5-small misses under 0.1% of the best tokens, and at 1/8 up to 0.7%.
_RANK_SHARE = 3 / 16
# Each estimate is raised by this many standard deviations of its error, which about halves the misses.
_DEVIATIONS = 4
_HELD_OUT_EVERY = 5
_TEXTS_PER_PASS = 32
_LARGEST_BIAS = 1e4  # the kernels keep estimates in fp16

Doubles = NDArray[np.float64]


class ShortlistTexts(NamedTuple):
    """The pairs that a shortlist is fitted on, and others on which its misses are counted."""

    fitted: samples.Pairs = samples.CALIBRATION
    held_out: samples.Pairs = samples.CHECK

    @classmethod
    def split(cls, pairs: samples.Pairs) -> ShortlistTexts:
        """Hold out every fifth pair. With fewer than five, the built-in texts are held out instead."""
        fitted = list(dict.fromkeys(pairs))
        held_out = fitted[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY]
        del fitted[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY]
        return cls(fitted, held_out or samples.CHECK)


def write_shortlist(path: Path, spec: Spec, sources: Texts, decoder_ids: Texts) -> layout.Shortlist:
    """Fit a shortlist on these texts, write its weights to a data file, and return their places."""
    weight, file = spec.head.weight, DataFile(path)
    mean_input, covariance = _input_moments(spec, sources, decoder_ids)
    # What all tokens' weights have in common changes no ranking, so no rank is spent on it.
    mean_weight, weight_covariance = _weight_moments(weight)
    down, up, lost = _factorize(covariance, weight_covariance, math.ceil(weight.shape[1] * _RANK_SHARE))
    table, biases = [], []
    for block in weight.blocks():
        centred = block - mean_weight
        table.append(pair_limited(centred @ up))
        biases.append(centred @ mean_input + _DEVIATIONS * np.linalg.norm(centred @ lost, axis=1))
    bias = np.concatenate(biases) + (spec.head.bias.read() if spec.head.bias else 0)
    return layout.Shortlist(
        projection=_write_linear(file, [pair_limited(down)], -down @ mean_input),
        head=_write_linear(file, table, bias.clip(-_LARGEST_BIAS, _LARGEST_BIAS)),
    )


def _input_moments(spec: Spec, sources: Texts, decoder_ids: Texts) -> tuple[Floats, Doubles]:
    """Return the mean and the covariance of the head's inputs."""
    width = spec.head.weight.shape[1]
    count, sums, products = 0, np.zeros(width), np.zeros((width, width))
    for start in range(0, len(sources), _TEXTS_PER_PASS):
        part = slice(start, start + _TEXTS_PER_PASS)
        inputs = Forward(spec).head_input(sources[part], decoder_ids[part]).astype(np.float64)
        if spec.head.input_scale:
            inputs *= spec.head.input_scale.read()
        count, sums, products = count + len(inputs), sums + inputs.sum(axis=0), products + inputs.T @ inputs
    mean = sums / count
    covariance = products / count - np.outer(mean, mean)
    # A short text leaves many directions unseen, so the covariance is shrunk towards its diagonal.
    shrinkage = width / (width + count)
    variances = covariance.diagonal() + 1e-6 * products.trace() / (count * width) + 1e-20
    return mean.astype(np.float32), (1 - shrinkage) * covariance + shrinkage * np.diag(variances)


def _weight_moments(weight: Tensor) -> tuple[Floats, Doubles]:
    """Return the mean and the covariance of the tokens' weights."""
    count, width = weight.shape
    sums, products = np.zeros(width), np.zeros((width, width))
    for block in weight.blocks():
        sums += block.sum(axis=0)
        products += block.T @ block
    mean = sums / count
    return mean.astype(np.float32), products / count - np.outer(mean, mean)


def _factorize(inputs: Doubles, weights: Doubles, rank: int) -> tuple[Floats, Floats, Floats]:
    """Return `down` [rank, width] and `up` [width, rank], such that head @ up @ down is close to the head.

    The arguments are the covariances of the head's inputs and of its weights. The third result has the other
    directions: the norm of a token's weights along them is the standard deviation of its estimate's error.
    """
    root = np.linalg.cholesky(inputs)
    variances, directions = np.linalg.eigh(root.T @ weights @ root)
    variances, kept, lost = variances[-rank:], directions[:, -rank:], root @ directions[:, :-rank]
    # Both factors are rounded to int8, so each takes half of a direction's range.
    balance = np.maximum(variances, 1e-8 * variances[-1] + 1e-30) ** 0.25
    down, up = np.linalg.solve(root.T, kept * balance).T, root @ kept / balance
    return down.astype(np.float32), up.astype(np.float32), lost.astype(np.float32)


def _write_linear(
    file: DataFile, blocks: list[tuple[NDArray[np.int8], Floats]], bias: Floats
) -> layout.Linear:
    def write(parts: Iterable[NDArray[Any]]) -> layout.Array:
        tensor = file.add("shortlist", parts)
        dtype = cast(Any, tensor.dtype.numpy().name)
        return layout.Array("shortlist", tensor.offset or 0, dtype, tensor.shape.numpy())

    values, scales = map(write, zip(*blocks, strict=True))
    outputs, inputs = values.shape
    return layout.Linear(layout.Matrix(inputs, outputs, values, True, scales), write([bias]))
