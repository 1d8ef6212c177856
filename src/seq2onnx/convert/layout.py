"""Builds the layout that tells the native engine where each weight is in the ONNX graphs' data files."""

from __future__ import annotations

import math
from typing import Any, cast

from seq2onnx.convert.graph.weights import Stored, StoredModel, StoredWeights
from seq2onnx.convert.spec import Embedding, Linear, RelativeBias, Stack
from seq2onnx.convert.tensor import Tensor
from seq2onnx.formats import layout, schema


def describe(model: StoredModel, shortlist: layout.Shortlist | None = None) -> layout.Layout:
    """Return a model's structure with each weight's file and offset, once its ONNX graphs are built."""
    spec = model.spec
    encoder = _Locator(model.encoder, spec.encoder.embedding, model.source_embedding)
    decoder = _Locator(model.decoder, spec.decoder.embedding, model.target_embedding)
    fields = {
        name: (encoder if name == "encoder" else decoder).visit(getattr(spec, name))
        for name in schema.Transformer.__struct_fields__
    }
    is_quantized = fields["head"].weight.scales is not None
    return layout.Layout(**fields, int8_cross_attention=is_quantized, shortlist=shortlist)


class _Locator:
    """Copies an encoder's or a decoder's structure, with each tensor replaced by its data file and offset."""

    def __init__(self, weights: StoredWeights, embedding: Embedding, embedding_file: StoredWeights) -> None:
        if embedding.channel_scales:  # the decoder's graph stores none where only the encoder's table is tied
            embedding_file.floats(embedding.channel_scales)
        # Both files hold a shared embedding. The layout names one copy, so that only one is loaded.
        self._stored = dict(weights.stored)
        for tensor in filter(None, (embedding.table, embedding.channel_scales)):
            self._stored[tensor,] = embedding_file.stored[tensor,]

    def visit(self, part: object) -> Any:
        if isinstance(part, Tensor):
            return self._place(part)
        if isinstance(part, RelativeBias):
            return _array(self._stored[part.table,])
        if isinstance(part, tuple):
            return (self._fused(part),) if self._is_fused(part) else tuple(map(self.visit, part))
        if not isinstance(part, schema.Part):
            return part
        kind = schema.Stack if isinstance(part, Stack) else type(part)
        fields = {name: self.visit(getattr(part, name)) for name in kind.__struct_fields__}
        if isinstance(part, schema.Embedding) and (table := self._stored[part.table,]).form == "table":
            fields["channel_scales"] = _array(table, 2)  # rounding made these, so the spec lacks them
        return kind(**fields)

    def _is_fused(self, parts: tuple[object, ...]) -> bool:
        return tuple(part.weight for part in parts if isinstance(part, schema.Linear)) in self._stored

    def _fused(self, linears: tuple[Linear, ...]) -> layout.Linear:
        matrix = self._place(*(linear.weight for linear in linears))
        biases = [linear.bias for linear in linears if linear.bias]
        bias = self._place(*biases) if biases else None
        return layout.Linear(matrix, bias, self.visit(linears[0].input_scale))

    def _place(self, *tensors: Tensor) -> Any:
        """Return the file location of the array or matrix that stores these tensors, concatenated."""
        stored = self._stored[tensors]
        if len(tensors[0].shape) == 1:
            return _array(stored)
        inputs, outputs = tensors[0].shape[1], sum(tensor.shape[0] for tensor in tensors)
        scales = _array(stored, 1) if len(stored.parts) > 1 else None
        return layout.Matrix(inputs, outputs, _array(stored), stored.form not in ("matrix", "int8"), scales)


def _array(stored: Stored, index: int = 0) -> layout.Array:
    """Return the file, offset, type and shape of a weight's values or, at a later index, of its scales."""
    part = stored.parts[index]
    shape = (math.prod(part.shape.numpy()),) if index else part.shape.numpy()
    return layout.Array(stored.side, part.offset or 0, cast(Any, part.dtype.numpy().name), shape)
