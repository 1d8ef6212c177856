"""Builds the ONNX nodes of linear layers and embeddings. No other nodes depend on the weights' precision."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from seq2onnx.convert.graph.builder import Builder, Operand, Value, onnx_type
from seq2onnx.convert.graph.weights import StoredWeights
from seq2onnx.convert.quantize.rounding import INT4_BLOCK
from seq2onnx.convert.spec import Embedding, Linear
from seq2onnx.convert.tensor import Tensor

# An int8 matmul's input: uint8 values, a scale for each row, and the zero point.
Quantized = tuple[Value, Value, Operand]


class LinearLayers:
    """Adds linear layers and embedding look-ups to a graph, in the precision of one data file.

    All the activations given to one instance must have the same batch and token axes.
    """

    def __init__(self, b: Builder, weights: StoredWeights) -> None:
        self.b = b
        self.weights = weights
        self._scaled: dict[tuple[Value, Tensor], Value] = {}
        self._quantized: dict[Value, Quantized] = {}
        self._zero_points: Value | None = None

    def floats(self, *tensors: Tensor) -> Value:
        """Return unquantized weights, joined along their first axis, in the graph's float type."""
        return self.widen(self.weights.floats(*tensors))

    def widen(self, stored: ir.ExternalTensor | Value, stored_type: ir.DataType | None = None) -> Value:
        """Cast stored floats to the graph's float type. ONNX Runtime folds a weight's cast on loading."""
        if (stored_type or stored.dtype) == onnx_type(self.b.float_type):
            return self.b.value(stored)
        return self.b.cast(stored, self.b.float_type)

    def look_up(self, table: Tensor, ids: Value) -> Value:
        """Return the rows of an unquantized table for these ids."""
        stored = self.weights.floats(table)
        return self.widen(self.b("Gather", stored, ids), stored.dtype)

    def embed(self, embedding: Embedding, ids: Value) -> Value:
        """Return the token embeddings of these ids, from a table in any precision."""
        b, table = self.b, embedding.table
        if not self.weights.is_quantized:
            return self.look_up(table, ids)
        if embedding.channel_scales:  # a column of the head's matrix
            matrix, scales = self.weights.int8_matrix(table)
            columns = b("Mul", b.cast(b("Gather", matrix, ids, axis=1), np.float32), b("Gather", scales, ids))
            return b("Mul", b("Transpose", columns, perm=[1, 2, 0]), self.floats(embedding.channel_scales))
        values, row_scales, column_scales = self.weights.int8_table(table)
        rows = b("Mul", b.cast(b("Gather", values, ids), np.float32), b("Gather", row_scales, ids))
        return b("Mul", rows, column_scales)

    def linear(self, x: Value, *linears: Linear, relu_first: bool = False) -> Value:
        """Apply linear layers to one input, and return their outputs side by side.

        They must have the same input scale. With `relu_first`, the input goes through a ReLU.
        """
        b, matrices = self.b, [linear.weight for linear in linears]
        x = self.scale_input(x, linears[0])
        if self.weights.precision == "int8":
            quantized = self.quantize_positive(x) if relu_first else self.quantize(x)
            y = self.int8_matmul(quantized, *self.weights.int8_matrix(*matrices))
            return self.add_bias(y, *linears)
        if relu_first:
            x = b("Relu", x)
        if self.weights.precision == "int4":
            values, scales = self.weights.int4_matrix(*matrices)
            shape = {"K": matrices[0].shape[1], "N": values.shape[0], "bits": 4, "block_size": INT4_BLOCK}
            y = b("MatMulNBits", x, values, scales, accuracy_level=4, **shape)
        else:
            y = b("MatMul", x, self.widen(self.weights.float_matrix(*matrices)))
        return self.add_bias(y, *linears)

    def head(self, x: Value, head: Linear, table: LinearLayers) -> Value:
        """Apply the output head. It keeps 8 bits even in int4, and shares a tied embedding's table."""
        b, x = self.b, self.scale_input(x, head)
        if self.weights.is_quantized:
            y = self.int8_matmul(self.quantize(x), *self.weights.int8_matrix(head.weight))
        else:
            vocabulary, hidden_size = head.weight.shape
            y = b("Gemm", b("Reshape", x, [-1, hidden_size]), table.floats(head.weight), transB=1)
            y = b("Reshape", y, b.join(b("Shape", x, end=2), vocabulary))
        return self.add_bias(y, head)

    def scale_input(self, x: Value, linear: Linear) -> Value:
        """Multiply a linear layer's input by its SmoothQuant factors, if it has any."""
        if linear.input_scale is None:
            return x
        if (x, linear.input_scale) not in self._scaled:
            self._scaled[x, linear.input_scale] = self.b("Mul", x, self.floats(linear.input_scale))
        return self._scaled[x, linear.input_scale]

    def add_bias(self, y: Value, *linears: Linear) -> Value:
        biases = [linear.bias for linear in linears if linear.bias]
        assert len(biases) in (0, len(linears))
        if not biases:
            return y
        return self.b("Add", y, self.floats(*biases))

    def quantize(self, x: Value) -> Quantized:
        """Quantize activations to uint8, with a scale for each row so that batching changes no result."""
        if x not in self._quantized:
            b = self.b
            scale = b("Mul", b("ReduceMax", b("Abs", x), [-1]), 1 / 127)
            if self._zero_points is None:
                middle = ir.tensor(np.array([128], np.uint8))
                self._zero_points = b("ConstantOfShape", b("Shape", scale), value=middle)
            self._quantized[x] = self._round(x, scale, self._zero_points), scale, np.uint8(128)
        return self._quantized[x]

    def int8_matmul(self, x: Quantized, matrix: Operand, column_scales: Operand) -> Value:
        # The operator's own bias input stays unused: it would be multiplied by the rows' scales.
        values, row_scales, zero_point = x
        return self.b("MatMulIntegerToFloat", values, matrix, row_scales, column_scales, zero_point)

    def quantize_positive(self, x: Value) -> Quantized:
        """Apply a ReLU and quantize to uint8, in one step.

        With no zero point, negative values saturate to 0 and the others gain a bit.
        """
        b = self.b
        scale = b("Mul", b("Relu", b("ReduceMax", x, [-1])), 1 / 255)
        return self._round(x, scale, None), scale, None

    def _round(self, x: Value, scale: Value, zero_points: Value | None) -> Value:
        # A block at least as long as a row means one scale per row.
        return self.b("QuantizeLinear", x, scale, zero_points, axis=-1, block_size=1 << 20)
