"""Writes a model's weights to ONNX data files in one precision, each when a graph first asks for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from seq2onnx.convert.graph.data_file import DataFile
from seq2onnx.convert.quantize import rounding
from seq2onnx.convert.spec import RelativeBias, Spec, named_tensors
from seq2onnx.convert.tensor import Floats, Tensor, stack_rows
from seq2onnx.formats.layout import Side

Form = Literal["floats", "by_offset", "matrix", "table", "int8", "int4"]
Initializers = tuple[ir.ExternalTensor, ...]
# The parts of one stored form, each as blocks of rows.
Parts = Mapping[str, Iterable[NDArray[Any]]]

# A graph names each weight by its path in the spec, with these parts of the path spelled differently.
_SPELLINGS = {
    "projections.0": "query",
    "projections.1": "key",
    "projections.2": "value",
    "merged.0": "merged.key",
    "merged.1": "merged.value",
    "summaries": "window.global_blocks",
    "embedding.table": "embedding",
    "embedding.positions": "positions.table",
    "embedding.norm": "embedding_norm",
    "embedding.": "",
}


class Stored(NamedTuple):
    """Records where and in what form an ONNX data file holds one weight, or several concatenated ones."""

    side: Side
    form: Form
    parts: Initializers  # the values, then any scales


@dataclass
class StoredWeights:
    """Writes tensors to one data file in the forms that graphs ask for, and remembers where each is."""

    side: Side
    precision: str
    file: DataFile
    names: Mapping[Tensor, str]
    inputs: Mapping[Tensor, rounding.Moments]  # by weight, from calibration
    on_stored: Callable[[Tensor], None]
    stored: dict[tuple[Tensor, ...], Stored] = field(default_factory=dict)

    @property
    def is_quantized(self) -> bool:
        return self.precision in ("int8", "int4")

    def floats(self, *tensors: Tensor) -> ir.ExternalTensor:
        """Store tensors as floats in their own shape, joined along the first axis."""
        return self._store("floats", tensors, lambda whole: {"": map(self._narrow, whole.blocks())})[0]

    def bias_by_offset(self, bias: RelativeBias) -> ir.ExternalTensor:
        """Store a relative position bias as a table [offsets, heads], with its buckets expanded."""
        return self._store("by_offset", (bias.table,), lambda _: {"": [self._narrow(bias.by_offset().T)]})[0]

    def float_matrix(self, *tensors: Tensor) -> ir.ExternalTensor:
        """Store linear layers' weights as one float matrix, transposed to [inputs, outputs]."""

        def transpose(whole: Tensor) -> Parts:
            return {"": [_transposed(whole.shape, map(self._narrow, whole.blocks()))]}

        return self._store("matrix", tensors, transpose)[0]

    def int8_table(self, tensor: Tensor) -> Initializers:
        """Store an embedding as int8 rows, a scale for each row and a scale for each column."""

        def quantize(whole: Tensor) -> Parts:
            columns = rounding.column_scales(whole.blocks())
            parts = _streamed(rounding.int8_rows(block / columns) for block in whole.blocks())
            return {**parts, "columns": [columns]}

        return self._store("table", (tensor,), quantize)

    def int8_matrix(self, *tensors: Tensor) -> Initializers:
        """Store weights as an int8 matrix [inputs, outputs], and a scale for each output."""

        def quantize(whole: Tensor) -> Parts:
            parts = _streamed(map(rounding.pair_limited, whole.blocks()))
            return {**parts, "": [_transposed(whole.shape, parts[""])]}

        return self._store("int8", tensors, quantize)

    def int4_matrix(self, *tensors: Tensor) -> Initializers:
        """Store weights as the blocks of 4-bit values that MatMulNBits takes, and a scale for each block."""
        inputs = self.inputs[tensors[0]]

        def quantize(whole: Tensor) -> Parts:
            return _streamed(rounding.int4_searched(block, inputs) for block in whole.blocks())

        return self._store("int4", tensors, quantize)

    def _store(
        self, form: Form, tensors: tuple[Tensor, ...], make: Callable[[Tensor], Parts]
    ) -> Initializers:
        if tensors not in self.stored:
            # The side's initial keeps names apart in a graph that uses both files.
            name = f"{self.side[0]}/{self.names[tensors[0]]}{'.joined' if len(tensors) > 1 else ''}.{form}"
            parts = make(stack_rows(list(tensors)))
            written = (self.file.add(f"{name}.{part}".rstrip("."), blocks) for part, blocks in parts.items())
            self.stored[tensors] = Stored(self.side, form, tuple(written))
            for tensor in tensors:
                self.on_stored(tensor)
        assert self.stored[tensors].form == form, "a data file holds each weight in one form"
        return self.stored[tensors].parts

    def _narrow(self, values: Floats) -> NDArray[np.floating]:
        return rounding.to_fp16(values) if self.precision == "fp16" else values


@dataclass(frozen=True)
class StoredModel:
    """Holds a model prepared for one precision: its rescaled weights, and the two data files they go to."""

    spec: Spec
    encoder: StoredWeights
    decoder: StoredWeights

    @classmethod
    def create(
        cls,
        spec: Spec,
        precision: str,
        data_files: tuple[Path, Path],
        inputs: Mapping[Tensor, rounding.Moments],
        on_stored: Callable[[Tensor], None],
    ) -> StoredModel:
        """Start empty data files for the encoder and the decoder. `on_stored` gets each tensor written."""
        names: dict[Tensor, str] = {}
        for path, tensor in named_tensors(spec):
            names.setdefault(tensor, _graph_name(path))  # a shared tensor is named for its first use
        encoder = StoredWeights("encoder", precision, DataFile(data_files[0]), names, inputs, on_stored)
        if spec.classifier:  # its one graph has one data file
            return cls(spec, encoder, encoder)
        decoder = StoredWeights("decoder", precision, DataFile(data_files[1]), names, inputs, on_stored)
        return cls(spec, encoder, decoder)

    @property
    def float_type(self) -> type[np.floating]:
        """Return the float type that the encoder and decoder graphs compute in."""
        return np.float16 if self.encoder.precision == "fp16" else np.float32

    @property
    def source_embedding(self) -> StoredWeights:
        """Return the data file, the encoder's or the decoder's, to load the encoder's embedding from."""
        return self.decoder if self.spec.encoder.embedding.channel_scales else self.encoder

    @property
    def target_embedding(self) -> StoredWeights:
        """Return the data file, the encoder's or the decoder's, to load the decoder's embedding from."""
        is_shared = self.spec.decoder.embedding.table is self.spec.encoder.embedding.table
        return self.source_embedding if is_shared else self.decoder


def _graph_name(path: str) -> str:
    for part, spelling in _SPELLINGS.items():
        path = path.replace(part, spelling)
    return path


def _streamed(blocks: Iterable[tuple[NDArray[Any], Floats]]) -> Parts:
    """Split a stream of quantized blocks into values and scales. Reading the values collects the scales."""
    scales: list[Floats] = []

    def values() -> Iterator[NDArray[Any]]:
        for block, scale in blocks:
            scales.append(scale)
            yield block

    return {"": values(), "scales": scales}


def _transposed(shape: tuple[int, ...], blocks: Iterable[NDArray[Any]]) -> NDArray[Any]:
    result, done = None, 0
    for block in blocks:
        if result is None:
            result = np.empty(shape[::-1], block.dtype)
        # A strip of rows at a time stays in the processor's cache.
        for start in range(0, len(block), 64):
            strip = block[start : start + 64]
            result[:, done : done + len(strip)] = strip.T
            done += len(strip)
    assert result is not None
    return result
