"""One description of an encoder-decoder transformer. Families fill it; graphs are built from it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Literal

import numpy as np

from seq2onnx.convert.tensor import Floats, Tensor
from seq2onnx.formats.manifest import Shapes

# "gelu" is the exact (erf) form, "gelu_tanh" is Transformers' "gelu_new".
Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]


@dataclass(frozen=True, eq=False)
class Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    input_scale: Tensor | None = None  # multiplies the input first: smoothing that had nowhere to fold


@dataclass(frozen=True, eq=False)
class Norm:
    kind: Literal["rms", "layer"]  # a layer norm subtracts the mean first
    gain: Tensor
    epsilon: float
    bias: Tensor | None = None


@dataclass(frozen=True, eq=False)
class RelativeBias:
    """T5's learned attention bias by distance. Layers that share a table share this object."""

    table: Tensor  # [buckets, heads]
    max_distance: int
    bidirectional: bool

    def by_offset(self) -> Floats:
        """[heads, 2 * max_distance + 1]: the bias for key minus query, from -max_distance upwards."""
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


@dataclass(frozen=True, eq=False)
class GlobalBlocks:
    """LongT5's transient global tokens: the normalized sum of each block, which every token attends to."""

    block_size: int
    norm: Norm
    bias: RelativeBias  # by distance in blocks


@dataclass(frozen=True, eq=False)
class Window:
    """Sliding-window attention: how far from a token those that it sees may be."""

    behind: int
    ahead: int
    global_blocks: GlobalBlocks | None = None


@dataclass(frozen=True, eq=False)
class Merged:
    """Keys and values for the encoder's output, which share one softmax with the decoder's own."""

    key: Linear
    value: Linear


@dataclass(frozen=True, eq=False)
class Attention:
    """With fewer keys than queries it is grouped-query attention: neighbouring heads share a KV head."""

    norm: Norm
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    heads: int
    scale: float  # multiplies query . key
    bias: RelativeBias | None = None
    window: Window | None = None
    # Rotary positions: value i of a head and value i + head_size / 2 turn by position * rotary[i].
    rotary: tuple[float, ...] | None = None
    score_cap: float | None = None  # a soft cap, cap * tanh(score / cap)
    query_norm: Norm | None = None  # of each head, before it turns
    key_norm: Norm | None = None
    output_norm: Norm | None = None  # before the residual sum
    merged: Merged | None = None

    @property
    def head_size(self) -> int:
        return self.query.weight.shape[0] // self.heads

    @property
    def kv_heads(self) -> int:
        return self.key.weight.shape[0] // self.head_size


@dataclass(frozen=True, eq=False)
class FeedForward:
    """down(activation(up(x))), or down(activation(gate(x)) * up(x)) when there is a gate."""

    norm: Norm
    up: Linear
    down: Linear
    activation: Activation
    gate: Linear | None = None
    output_norm: Norm | None = None  # before the residual sum


@dataclass(frozen=True, eq=False)
class Layer:
    attention: Attention
    feed_forward: FeedForward
    cross_attention: Attention | None = None

    @property
    def source_attention(self) -> Attention:
        """How a decoder layer reads the encoder's output, in a block of its own or merged."""
        if merged := self.attention.merged:
            return replace(
                self.attention, key=merged.key, value=merged.value, window=None, rotary=None, merged=None
            )
        assert self.cross_attention
        return self.cross_attention


@dataclass(frozen=True, eq=False)
class Positions:
    """Vectors added to the embeddings. Row 0 is for the first token, and the rows limit the length."""

    table: Tensor
    # M2M100 gives this token a zero vector, and does not count it when it numbers the others.
    skipped_token: int | None = None


@dataclass(frozen=True, eq=False)
class Replacement:
    """A token whose vector is not its scaled row of the embedding. A tied head still uses the row."""

    token: int
    vector: Tensor


@dataclass(frozen=True, eq=False)
class Stack:
    embedding: Tensor  # [vocabulary, hidden_size]
    layers: tuple[Layer, ...]
    norm_first: bool  # x + block(norm(x)), otherwise norm(x + block(x))
    embedding_scale: float = 1.0
    positions: Positions | None = None
    embedding_norm: Norm | None = None
    final_norm: Norm | None = None
    length_limit: int | None = None  # for a limit that no position table implies
    channel_scales: Tensor | None = None  # undo the smoothing of an embedding that is also the head
    replacement: Replacement | None = None
    counts_padding: bool = True  # whether a decoder prefix's padding takes up rotary positions

    @property
    def hidden_size(self) -> int:
        return self.embedding.shape[1]

    @property
    def max_length(self) -> int | None:
        return self.positions.table.shape[0] if self.positions else self.length_limit


@dataclass(frozen=True, eq=False)
class Spec:
    family: str  # Transformers' model_type
    encoder: Stack
    decoder: Stack
    head: Linear  # when tied, its weight is the decoder's embedding object
    output_scale: float = 1.0  # multiplies the decoder's output before the head
    logit_cap: float | None = None  # a soft cap, cap * tanh(logit / cap)


def shapes_of(spec: Spec) -> Shapes:
    attention = spec.decoder.layers[0].attention
    return Shapes(
        width=spec.decoder.hidden_size,
        layers=len(spec.decoder.layers),
        heads=attention.heads,
        head_size=attention.head_size,
        source_vocabulary=spec.encoder.embedding.shape[0],
        target_vocabulary=spec.head.weight.shape[0],
        source_length=spec.encoder.max_length,
        target_length=spec.decoder.max_length,
    )


def named_tensors(part: object, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Every tensor under a spec or a part of one, with its dotted path. A shared one comes once per use."""
    if isinstance(part, Tensor):
        yield path.lstrip("."), part
    elif isinstance(part, tuple):
        for index, item in enumerate(part):
            yield from named_tensors(item, f"{path}.{index}")
    elif is_dataclass(part):
        for field in fields(part):
            yield from named_tensors(getattr(part, field.name), f"{path}.{field.name}")
