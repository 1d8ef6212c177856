"""Adds float64 numbers in a graph, with IEEE 754's rounding, by working on their bits as int64.

onnxruntime-web's WebGPU build has no float64. The numbers are not negative, so their bits also compare as
they do.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray

from seq2onnx.convert.graph.text.arrays import Array, where

_ONE = 1 << 52  # the bit of a significand that is not stored
_WIDEST_SHIFT = 60


def bits_of(numbers: ArrayLike) -> NDArray[np.int64]:
    """Return the bits of these numbers' absolute values, as float64 viewed as int64."""
    return np.abs(np.asarray(numbers, np.float64)).view(np.int64)


def add(first: Array, second: Array) -> Array:
    """Add two float64 numbers that are given as bits. Each must be 0 or normal, and so must the sum."""
    is_larger = first > second
    high, low = where(is_larger, first, second), where(is_larger, second, first)
    exponent = high // _ONE
    powers_of_two = first.scope.constant(1 << np.arange(_WIDEST_SHIFT + 1, dtype=np.int64))
    divisor = powers_of_two[(exponent - low // _ONE).at_most(_WIDEST_SHIFT)]
    # Three more bits are enough to round by. The last says whether anything was shifted out.
    smaller = (low % _ONE + _ONE) * 4
    total = (high % _ONE + _ONE) * 8 + smaller // divisor * 2 + (smaller % divisor > 0).astype(np.int64)
    carry = total // (16 * _ONE)
    half = carry * 4 + 4
    rounded = (total + half - 1 + total // (half * 2) % 2) // (half * 2)
    return where(low == 0, high, (exponent + carry - 1) * _ONE + rounded)
