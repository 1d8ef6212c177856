"""A spec's tensors as one precision stores them. Each is written once, when a graph first asks for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from seq2onnx.convert.graph.data_file import DataFile
from seq2onnx.convert.quantize import rounding
from seq2onnx.convert.spec import RelativeBias, Spec, named_tensors
from seq2onnx.convert.tensor import Floats, Tensor, stack_rows

Stored = tuple[ir.ExternalTensor, ...]
# The parts of one stored form, each as blocks of rows.
Parts = Mapping[str, Iterable[NDArray[Any]]]


@dataclass
class StoredWeights:
    """The tensors of one data file."""

    precision: str
    file: DataFile
    names: Mapping[Tensor, str]
    inputs: Mapping[Tensor, rounding.Moments]  # by weight, from calibration
    on_stored: Callable[[Tensor], None]
    _stored: dict[tuple[str, tuple[Tensor, ...]], Stored] = field(default_factory=dict)

    @property
    def is_quantized(self) -> bool:
        return self.precision in ("int8", "int4")

    def floats(self, *tensors: Tensor) -> ir.ExternalTensor:
        """The tensors as they are, joined along the first axis."""
        return self._store("floats", tensors, lambda whole: {"": map(self._narrow, whole.blocks())})[0]

    def bias_by_offset(self, bias: RelativeBias) -> ir.ExternalTensor:
        """[offsets, heads]."""
        return self._store("by_offset", (bias.table,), lambda _: {"": [self._narrow(bias.by_offset().T)]})[0]

    def float_matrix(self, *tensors: Tensor) -> ir.ExternalTensor:
        """[inputs, outputs]."""

        def transpose(whole: Tensor) -> Parts:
            return {"": [_transposed(whole.shape, map(self._narrow, whole.blocks()))]}

        return self._store("matrix", tensors, transpose)[0]

    def int8_table(self, tensor: Tensor) -> Stored:
        """An embedding: int8 rows, a scale for each row and a scale for each column."""

        def quantize(whole: Tensor) -> Parts:
            columns = rounding.column_scales(whole.blocks())
            return {
                **_streamed(rounding.int8_rows(block / columns) for block in whole.blocks()),
                "columns": [columns],
            }

        return self._store("table", (tensor,), quantize)

    def int8_matrix(self, *tensors: Tensor) -> Stored:
        """Pair-limited int8 [inputs, outputs], and a scale for each output."""

        def quantize(whole: Tensor) -> Parts:
            parts = _streamed(map(rounding.pair_limited, whole.blocks()))
            return {**parts, "": [_transposed(whole.shape, parts[""])]}

        return self._store("int8", tensors, quantize)

    def int4_matrix(self, *tensors: Tensor) -> Stored:
        """Blocks of 4-bit values as MatMulNBits takes them, and a scale for each block."""
        inputs = self.inputs[tensors[0]]
        return self._store(
            "int4",
            tensors,
            lambda whole: _streamed(rounding.int4_searched(block, inputs) for block in whole.blocks()),
        )

    def _store(self, form: str, tensors: tuple[Tensor, ...], make: Callable[[Tensor], Parts]) -> Stored:
        if (form, tensors) not in self._stored:
            name = f"{self.names[tensors[0]]}{'.joined' if len(tensors) > 1 else ''}.{form}"
            parts = make(stack_rows(list(tensors)))
            self._stored[form, tensors] = tuple(
                self.file.add(f"{name}.{part}".rstrip("."), blocks) for part, blocks in parts.items()
            )
            for tensor in tensors:
                self.on_stored(tensor)
        return self._stored[form, tensors]

    def _narrow(self, values: Floats) -> NDArray[np.floating]:
        return rounding.to_fp16(values) if self.precision == "fp16" else values


@dataclass(frozen=True)
class StoredModel:
    """One precision of a model: its spec, rescaled for that precision, and the two data files."""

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
        names = {tensor: name for name, tensor in reversed(list(named_tensors(spec)))}
        encoder, decoder = (
            StoredWeights(precision, DataFile(path, prefix), names, inputs, on_stored)
            for path, prefix in zip(data_files, ("e/", "d/"), strict=True)
        )
        return cls(spec, encoder, decoder)

    @property
    def float_type(self) -> type[np.floating]:
        """What the portable graphs compute in."""
        return np.float16 if self.encoder.precision == "fp16" else np.float32

    @property
    def source_embedding(self) -> StoredWeights:
        """Where a graph that may use both files finds the encoder's embedding."""
        return self.decoder if self.spec.encoder.channel_scales else self.encoder

    @property
    def target_embedding(self) -> StoredWeights:
        is_shared = self.spec.decoder.embedding is self.spec.encoder.embedding
        return self.source_embedding if is_shared else self.decoder


def _streamed(blocks: Iterable[tuple[NDArray[Any], Floats]]) -> Parts:
    """Values and their scales. The scales fill in while the values are read."""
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
