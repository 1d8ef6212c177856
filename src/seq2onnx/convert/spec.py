"""Defines the spec, which describes a transformer's layers and holds a checkpoint's tensors for them.

Each model family builds a spec, and the graphs, the layout and the NumPy reference are all made from it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from seq2onnx.convert.tensor import Floats, Tensor
from seq2onnx.formats import schema
from seq2onnx.formats.manifest import Shapes


class RelativeBias(schema.Part, frozen=True):
    """T5's learned attention bias by distance. Layers that share a table share this object."""

    table: Tensor  # [buckets, heads]
    max_distance: int
    bidirectional: bool

    def by_offset(self) -> Floats:
        """Return the bias [heads, offsets] for each key minus query from -max_distance to max_distance."""
        offsets = np.arange(-self.max_distance, self.max_distance + 1)
        buckets = self.table.shape[0] // 2 if self.bidirectional else self.table.shape[0]
        distance = np.abs(offsets) if self.bidirectional else np.maximum(-offsets, 0)
        exact = buckets // 2
        # Float32 at every step, as in Transformers: some distances lie exactly on a bucket's edge.
        ratio = np.maximum(distance, 1).astype(np.float32) / np.float32(exact)
        share = np.log(ratio, dtype=np.float64).astype(np.float32)
        share /= np.float32(math.log(self.max_distance / exact))
        far = np.minimum(exact + (share * np.float32(buckets - exact)).astype(np.int64), buckets - 1)
        bucket = np.where(distance < exact, distance, far)
        if self.bidirectional:
            bucket += buckets * (offsets > 0)
        return np.ascontiguousarray(self.table.read()[bucket].T)


Linear = schema.Linear[Tensor, Tensor]
Norm = schema.Norm[Tensor]
Summaries = schema.Summaries[Tensor, RelativeBias]
Attention = schema.Attention[Tensor, Tensor, RelativeBias]
FeedForward = schema.FeedForward[Tensor, Tensor]
Layer = schema.Layer[Tensor, Tensor, RelativeBias]
Embedding = schema.Embedding[Tensor, Tensor]
Classifier = schema.Classifier[Tensor, Tensor]


class Stack(schema.Stack[Tensor, Tensor, RelativeBias], frozen=True):
    """A checkpoint's encoder or decoder: its layers and weights, its length limit and its padding rule."""

    length_limit: int | None = None  # for a limit that no position table implies
    counts_padding: bool = True  # whether a decoder prefix's padding takes up rotary positions

    @property
    def max_length(self) -> int | None:
        positions = self.embedding.positions
        return positions.shape[0] if positions else self.length_limit


class Spec(schema.Transformer[Tensor, Tensor, RelativeBias], kw_only=True, frozen=True):
    """A checkpoint's transformer, whose tensors are read on demand. Tied weights are one tensor object."""

    encoder: Stack
    decoder: Stack
    family: str  # Transformers' model_type

    @property
    def has_tied_head(self) -> bool:
        return self.head.weight is self.decoder.embedding.table


def shapes_of(spec: Spec) -> Shapes:
    """Return a model's hidden size, layer and head counts, vocabulary sizes and length limits."""
    attention = spec.decoder.layers[0].attention
    return Shapes(
        width=spec.decoder.hidden_size,
        layers=len(spec.decoder.layers),
        heads=attention.heads,
        head_size=attention.head_size,
        source_vocabulary=spec.encoder.vocabulary,
        target_vocabulary=spec.decoder.vocabulary,
        source_length=spec.encoder.max_length,
        target_length=spec.decoder.max_length,
    )


def named_tensors(part: object, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in a spec or a part of one, with its dotted path. A shared one comes once per use."""
    if isinstance(part, Tensor):
        yield path.lstrip("."), part
    elif isinstance(part, tuple):
        for index, item in enumerate(part):
            yield from named_tensors(item, f"{path}.{index}")
    elif isinstance(part, schema.Part):
        for name in part.__struct_fields__:
            yield from named_tensors(getattr(part, name), f"{path}.{name}")
