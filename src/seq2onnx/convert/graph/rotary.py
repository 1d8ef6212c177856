"""Builds the nodes of rotary position embeddings.

The angles are float32 in every precision, because fp16 cannot count past 2,048.
"""

from __future__ import annotations

import numpy as np

from seq2onnx.convert.graph.builder import Builder, Value


class Rotation:
    """Rotates queries and keys by their positions. Layers with the same frequencies share the angles."""

    def __init__(self, b: Builder, positions: Value) -> None:
        """Prepare to rotate by `positions`, which is [batch or 1, tokens]."""
        self._b = b
        self._positions = b("Unsqueeze", b.cast(positions, np.float32), [2, 3])
        self._built: dict[tuple[float, ...], list[Value]] = {}

    def __call__(self, x: Value, frequencies: tuple[float, ...]) -> Value:
        """Rotate queries or keys, which are [batch, tokens, heads, size]."""
        b, half = self._b, np.array(frequencies, np.float32)
        if frequencies not in self._built:
            # Negative angles give the first half's sines their sign.
            angles = b("Mul", self._positions, np.concatenate([-half, half]))
            self._built[frequencies] = [b.from_float32(b(name, angles)) for name in ("Cos", "Sin")]
        cos, sin = self._built[frequencies]
        first, second = b.multiple("Split", 2, x, [len(half)] * 2, axis=-1)
        return b("Add", b("Mul", x, cos), b("Mul", b("Concat", second, first, axis=-1), sin))
