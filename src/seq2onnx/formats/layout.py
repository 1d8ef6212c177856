"""`onnx/layout*.json`: the transformer that one precision computes, and where each of its weights lies.

The build side writes it from the spec, and the native engine runs it. The weights are those of the portable
pair's data files.
"""

from __future__ import annotations

import math
import types
import typing
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from seq2onnx.errors import FolderError
from seq2onnx.formats.json_files import read_object, write_json

_LARGEST = 1 << 48


@dataclass(frozen=True)
class Array:
    file: Literal["encoder", "decoder"]
    offset: int
    dtype: Literal["float32", "float16", "int8", "uint8"]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Matrix:
    """`values` is [inputs, outputs] or [outputs, inputs]. In int4 it is as MatMulNBits takes it."""

    inputs: int
    outputs: int
    values: Array
    is_by_output: bool
    scales: Array | None = None  # of integer values: for each output, or in int4 each block


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    bias: Array | None
    input_scale: Array | None


@dataclass(frozen=True)
class Norm:
    kind: Literal["rms", "layer"]
    gain: Array
    bias: Array | None
    epsilon: float


@dataclass(frozen=True)
class Summaries:
    """Keys and values for the normalized sum of each block of tokens."""

    block_size: int
    norm: Norm
    bias: Array


@dataclass(frozen=True)
class Attention:
    norm: Norm
    projections: tuple[Linear, ...]  # their outputs, side by side, are the queries, keys and values
    output: Linear
    heads: int
    scale: float
    bias: Array | None  # [key minus query, heads], with 0 in the middle
    window: int | None
    summaries: Summaries | None
    window_ahead: int | None = None  # where the window reaches another distance ahead than behind
    kv_heads: int | None = None  # where there are fewer than `heads`
    rotary: tuple[float, ...] | None = None  # the frequencies
    score_cap: float | None = None
    query_norm: Norm | None = None  # of each head
    key_norm: Norm | None = None
    output_norm: Norm | None = None
    merged: tuple[Linear, ...] | None = None  # the source's keys and values, which join the block's own


@dataclass(frozen=True)
class FeedForward:
    norm: Norm
    gate: Linear | None
    up: Linear
    down: Linear
    activation: Literal["relu", "gelu", "gelu_tanh", "silu"]
    output_norm: Norm | None = None


@dataclass(frozen=True)
class Layer:
    attention: Attention
    cross_attention: Attention | None
    feed_forward: FeedForward


@dataclass(frozen=True)
class Replacement:
    token: int
    vector: Array  # in place of the table's row times the scales


@dataclass(frozen=True)
class Embedding:
    """A token's vector is the weights of one of the table's outputs, times the scales."""

    table: Matrix
    channel_scales: Array | None
    scale: float
    positions: Matrix | None
    skipped_token: int | None  # it has no position, and does not count towards the others'
    norm: Norm | None
    replacement: Replacement | None = None


@dataclass(frozen=True)
class Stack:
    embedding: Embedding
    layers: tuple[Layer, ...]
    norm_first: bool
    final_norm: Norm | None


@dataclass(frozen=True)
class Layout:
    encoder: Stack
    decoder: Stack
    output_scale: float
    head: Linear
    logit_cap: float | None = None

    def write(self, path: Path) -> None:
        write_json(path, asdict(self), indent=None)

    @classmethod
    def read(cls, path: Path) -> Layout:
        """Every value has its declared type. Whether the sizes agree is for the reader of the weights."""
        try:
            layout: Layout = _parse(cls, read_object(path), "the layout")
        except ValueError as error:
            raise damaged_layout(path, error) from error
        return layout


def damaged_layout(path: Path, cause: object) -> FolderError:
    return FolderError(f"{path} is damaged: {cause}. Export or download the model again.")


def _parse(kind: Any, value: Any, name: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _parse(arguments[0], value, name)
    if origin is tuple and isinstance(value, list) and value:
        return tuple(_parse(arguments[0], item, name) for item in value)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        # A field with a default may be newer than the file.
        required, known = {each.name for each in fields(kind) if each.default is MISSING}, _field_types(kind)
        if required <= value.keys() <= known.keys():
            return kind(**{key: _parse(known[key], item, key) for key, item in value.items()})
    if (
        (origin is Literal and isinstance(value, str) and value in arguments)
        or (kind is bool and isinstance(value, bool))
        or (kind is int and type(value) is int and 0 <= value < _LARGEST)
        or (kind is float and type(value) in (int, float) and abs(value) < _LARGEST and math.isfinite(value))
    ):
        return value
    raise ValueError(f"{name} cannot be {str(value)[:60]}")


_field_types: Any = cache(typing.get_type_hints)
