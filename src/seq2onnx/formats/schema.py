"""Describes an encoder-decoder transformer: the one schema that every model family fits.

The schema is generic over how weights are held. `convert/spec.py` fills it with a checkpoint's tensors, and
`layout.py` with their places in an export's data files. A field that is added here is written to the layout
files and validated when they are read. It needs a default, so that older files still open.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Generic, Literal, NamedTuple, Protocol, TypeVar

from msgspec import Meta, Struct, field
from msgspec.structs import force_setattr, replace

# Bounds on the numbers in a file, which keep the kernels' 64-bit arithmetic from overflowing.
_LARGEST = 1 << 48
Size = Annotated[int, Meta(ge=0, lt=_LARGEST)]
Real = Annotated[float, Meta(gt=-_LARGEST, lt=_LARGEST)]
NOT_EMPTY = Meta(min_length=1)

# "gelu" is the exact (erf) form, "gelu_tanh" is Transformers' "gelu_new".
Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]


class Shaped(Protocol):
    """Any weight matrix with a `shape` of [outputs, inputs]. An embedding has one output for each token."""

    @property
    def shape(self) -> tuple[int, ...]: ...


M = TypeVar("M", bound=Shaped)  # a matrix
V = TypeVar("V")  # a vector
B = TypeVar("B")  # an attention bias by relative position


class Part(Struct, frozen=True, eq=False, forbid_unknown_fields=True):
    """The base class of a transformer's parts. They are immutable, and compare by identity."""


class Linear(Part, Generic[M, V], frozen=True):
    """A linear layer: weight @ (x * input_scale) + bias."""

    weight: M = field(name="matrix")
    bias: V | None = None
    input_scale: V | None = None  # smoothing factors that could not be folded into an earlier layer


class Norm(Part, Generic[V], frozen=True):
    """An RMS norm, or a layer norm, which subtracts the mean first."""

    kind: Literal["rms", "layer"]
    gain: V
    bias: V | None
    epsilon: Real


class Summaries(Part, Generic[V, B], frozen=True):
    """LongT5's transient global tokens: the normalized sum of each block, which every token attends to."""

    block_size: Size
    norm: Norm[V]
    bias: B  # by distance in blocks


class Window(NamedTuple):
    """How many positions behind and ahead of itself a token sees in sliding-window attention."""

    behind: int
    ahead: int


class Attention(Part, Generic[M, V, B], frozen=True):
    """A multi-head attention block. With fewer KV heads than heads, neighbouring heads share one."""

    norm: Norm[V]
    # Their outputs, side by side, are the queries, keys and values. A layout may fuse the three into one.
    projections: Annotated[tuple[Linear[M, V], ...], NOT_EMPTY]
    output: Linear[M, V]
    heads: Size
    scale: Real  # multiplies query . key
    bias: B | None = None
    window_behind: Size | None = field(name="window", default=None)
    summaries: Summaries[V, B] | None = None
    window_ahead: Size | None = None  # by default, as far as behind
    kv_heads: Annotated[int, Meta(gt=0, lt=_LARGEST)] = 0  # by default, as many as `heads`
    # Rotary positions: value i of a head and value i + head_size / 2 turn by position * rotary[i].
    rotary: Annotated[tuple[Real, ...], NOT_EMPTY] | None = None
    score_cap: Real | None = None  # a soft cap, cap * tanh(score / cap)
    query_norm: Norm[V] | None = None  # of each head, before it turns
    key_norm: Norm[V] | None = None
    output_norm: Norm[V] | None = None  # before the residual sum
    # The key and value projections of the encoder's output, where those share a softmax with the block's own.
    merged: Annotated[tuple[Linear[M, V], ...], NOT_EMPTY] | None = None

    def __post_init__(self) -> None:
        force_setattr(self, "kv_heads", self.kv_heads or self.heads)

    @property
    def query(self) -> Linear[M, V]:
        return self.projections[0]

    @property
    def key(self) -> Linear[M, V]:
        return self.projections[1]

    @property
    def value(self) -> Linear[M, V]:
        return self.projections[2]

    @property
    def head_size(self) -> int:
        return self.output.weight.shape[1] // self.heads

    @property
    def window(self) -> Window | None:
        behind, ahead = self.window_behind, self.window_ahead
        return None if behind is None else Window(behind, behind if ahead is None else ahead)


class FeedForward(Part, Generic[M, V], frozen=True):
    """A feed-forward block: down(activation(up(x))), or with a gate down(activation(gate(x)) * up(x))."""

    norm: Norm[V]
    gate: Linear[M, V] | None
    up: Linear[M, V]
    down: Linear[M, V]
    activation: Activation
    output_norm: Norm[V] | None = None  # before the residual sum


class Layer(Part, Generic[M, V, B], frozen=True):
    """One transformer layer, with its blocks in the order in which they run."""

    attention: Attention[M, V, B]
    cross_attention: Attention[M, V, B] | None
    feed_forward: FeedForward[M, V]

    @property
    def source_attention(self) -> Attention[M, V, B]:
        """The attention by which a decoder layer reads the encoder's output, as a block of its own."""
        own = self.attention
        if own.merged:
            projections = (own.query, *own.merged)
            return replace(own, projections=projections, window_behind=None, rotary=None, merged=None)
        assert self.cross_attention
        return self.cross_attention


class Replacement(Part, Generic[V], frozen=True):
    """A vector that overrides one token's scaled embedding. A tied output head still uses the table's row."""

    token: Size
    vector: V


class Embedding(Part, Generic[M, V], kw_only=True, frozen=True):
    """Turns token ids into vectors: norm(table[token] * channel_scales * scale + positions[position])."""

    table: M
    channel_scales: V | None = None  # they undo a rescaling of the table's columns for quantization
    scale: Real
    positions: M | None = None  # row 0 is for the first token, and the rows limit the length
    # M2M100 gives this token no position vector, and does not count it when it numbers the others.
    skipped_token: Size | None = None
    norm: Norm[V] | None = None
    replacement: Replacement[V] | None = None


class Stack(Part, Generic[M, V, B], frozen=True):
    """An encoder or a decoder: an embedding, then layers, then an optional norm."""

    embedding: Embedding[M, V]
    layers: Annotated[tuple[Layer[M, V, B], ...], NOT_EMPTY]
    norm_first: bool  # x + block(norm(x)), otherwise norm(x + block(x))
    final_norm: Norm[V] | None

    @property
    def vocabulary(self) -> int:
        return self.embedding.table.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.embedding.table.shape[1]


class Classifier(Part, Generic[M, V], frozen=True):
    """BART's classification head, which reads the decoder's state at a text's last end token.

    Its dense layer and tanh are the transformer's `head` with a `logit_cap` of 1. `output` follows them.
    """

    output: Linear[M, V]  # never quantized
    start_token: Size | None  # mBART has none, and starts with the text's last token
    end_token: Size

    def decoder_ids(self, ids: Sequence[int]) -> list[int]:
        """Shift a text's tokens right for the decoder, and cut them after the position that is classified."""
        position = max(index for index, token in enumerate(ids) if token == self.end_token)
        return [ids[-1] if self.start_token is None else self.start_token, *ids[:position]]


class Transformer(Part, Generic[M, V, B], kw_only=True, frozen=True):
    """A whole encoder-decoder model, from token ids to logits."""

    encoder: Stack[M, V, B]
    decoder: Stack[M, V, B]
    output_scale: Real  # multiplies the decoder's output before the head
    head: Linear[M, V]
    logit_cap: Real | None = None  # a soft cap, cap * tanh(logit / cap)
    classifier: Classifier[M, V] | None = None
