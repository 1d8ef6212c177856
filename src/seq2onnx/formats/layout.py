"""Reads and writes `onnx/layout*.json`, which describes one precision of a model to the native engine.

A layout gives the transformer's structure, and each weight's offset in the data files of the ONNX graphs.
"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from seq2onnx.errors import FolderError
from seq2onnx.formats import schema
from seq2onnx.formats.json_files import read_object, write_json

Side = Literal["encoder", "decoder"]


class Array(schema.Part, eq=True, frozen=True):
    """The file, byte offset, type and shape of an array in one of an export's data files."""

    file: Literal[Side, "shortlist"]
    offset: schema.Size
    dtype: Literal["float32", "float16", "int8", "uint8"]
    shape: Annotated[tuple[schema.Size, ...], schema.NOT_EMPTY]


class Matrix(schema.Part, eq=True, frozen=True):
    """Says where a data file stores a weight matrix: its floats, or its integers and their scales."""

    inputs: schema.Size
    outputs: schema.Size
    values: Array  # in int4, as MatMulNBits takes them
    is_by_output: bool  # whether `values` is [outputs, inputs], and not [inputs, outputs]
    scales: Array | None = None  # for each output, or in int4 for each block

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, self.inputs


# An attention bias is an array [key minus query, heads], with distance 0 in the middle.
Linear = schema.Linear[Matrix, Array]
Norm = schema.Norm[Array]
Summaries = schema.Summaries[Array, Array]
Attention = schema.Attention[Matrix, Array, Array]
FeedForward = schema.FeedForward[Matrix, Array]
Embedding = schema.Embedding[Matrix, Array]
Stack = schema.Stack[Matrix, Array, Array]


class Shortlist(schema.Part, frozen=True):
    """A low-rank head: head(projection(x)) estimates the logits, but for a constant in each row."""

    projection: Linear
    head: Linear


class Layout(schema.Transformer[Matrix, Array, Array], frozen=True):
    """Describes a transformer to the native engine: its layers, and each weight's data file and offset."""

    int8_cross_attention: bool = False  # whether the source's keys and values are cached in int8
    shortlist: Shortlist | None = None

    def write(self, path: Path) -> None:
        """Write a model's structure and the file offsets of its weights to a JSON file."""
        write_json(path, msgspec.to_builtins(self), indent=None)

    @classmethod
    def read(cls, path: Path) -> Layout:
        """Read a layout file and check each value's type. The native engine checks that the sizes agree."""
        try:
            return msgspec.convert(read_object(path), cls)
        except msgspec.ValidationError as error:
            raise damaged_layout(path, error) from error


def damaged_layout(path: Path, cause: object) -> FolderError:
    """Make the error for a layout file that cannot be used."""
    return FolderError(f"{path} is damaged: {cause}. Export or download the model again.")
