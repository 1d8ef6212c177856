"""Wraps onnx-ir thinly, so that the code that builds a graph reads like the arithmetic it does."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

Value = ir.Value
# Python's and NumPy's default integers become int64 constants. Python floats take the builder's float type.
Operand = Value | ir.TensorProtocol | NDArray[Any] | np.generic | int | float | Sequence[int] | None
Shape = Sequence[int | str | None]

# The newest that every JavaScript runtime loads.
IR_VERSION = 10
# CUDA builds of ONNX Runtime were late to get opset 21's If, Shape and Reshape, and ran them on the CPU.
_OPSET = 18
_OPSET_FOR_ROW_SCALES = 21

_CONTRIB_DOMAIN = "com.microsoft"
_CONTRIB_OPERATORS = {
    "FastGelu",
    "Gelu",
    "MatMulIntegerToFloat",
    "MatMulNBits",
    "MultiHeadAttention",
    "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization",
}


def onnx_type(dtype: DTypeLike) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))


class Builder:
    """Builds one ONNX graph. `b("Add", x, 1)` appends a node and returns its output."""

    def __init__(self, name: str, float_type: DTypeLike = np.float32, parent: Builder | None = None) -> None:
        self.float_type = np.dtype(float_type)
        self.graph = ir.Graph([], [], nodes=[], name=name)
        self._root: Builder = parent._root if parent else self
        # Names must be unique across a graph and its subgraphs.
        self._numbers: count[int] = parent._numbers if parent else count()
        self._constants: dict[object, Value] = {}

    def subgraph(self, name: str) -> Builder:
        """Start a graph for the body of an If or a Loop. It can use this graph's values."""
        return Builder(f"{name}_{next(self._numbers)}", self.float_type, self)

    def __call__(self, operator: str, *operands: Operand, **attributes: Any) -> Value:
        return self.multiple(operator, 1, *operands, **attributes)[0]

    def multiple(self, operator: str, outputs: int, *operands: Operand, **attributes: Any) -> Sequence[Value]:
        """Append a node that has several outputs, and return them."""
        name = f"{operator}_{next(self._numbers)}"
        node = ir.node(
            operator,
            [None if operand is None else self.value(operand) for operand in operands],
            attributes,
            domain=_CONTRIB_DOMAIN if operator in _CONTRIB_OPERATORS else "",
            num_outputs=outputs,
            name=name,
        )
        for index, output in enumerate(node.outputs):
            output.name = f"{name}:{index}"
        self.graph.append(node)
        return node.outputs

    def value(self, operand: Operand) -> Value:
        """Turn a number, an array or a tensor into an ONNX value. Equal constants are stored once.

        Constants go in the outermost graph.
        """
        if isinstance(operand, Value):
            return operand
        key: object
        if isinstance(operand, ir.TensorProtocol):
            key, tensor = operand.name, operand
        else:
            array = np.asarray(operand)
            if not isinstance(operand, np.ndarray | np.generic):
                array = array.astype(self.float_type if isinstance(operand, float) else np.int64)
            elif array.dtype == np.int32:  # the default of NumPy 1 on Windows
                array = array.astype(np.int64)
            key = (array.dtype.str, array.shape, array.tobytes())
            tensor = ir.Tensor(array, name=f"constant_{len(self._root._constants)}")
        if key not in self._root._constants:
            self._root._constants[key] = Value(name=tensor.name, const_value=tensor)
            self._root.graph.register_initializer(self._root._constants[key])
        return self._root._constants[key]

    def input(self, name: str, dtype: DTypeLike, shape: Shape) -> Value:
        value = Value(name=name, type=ir.TensorType(onnx_type(dtype)), shape=ir.Shape(shape))
        self.graph.inputs.append(value)
        return value

    def output(self, value: Value, dtype: DTypeLike, shape: Shape | None = None, name: str = "") -> None:
        if value.producer() is None or value.graph is not self.graph or value.is_graph_output():
            value = self("Identity", value)
        value.name = name or value.name
        value.type = ir.TensorType(onnx_type(dtype))
        value.shape = None if shape is None else ir.Shape(shape)
        self.graph.outputs.append(value)

    def choose(self, condition: Value, then: Builder, otherwise: Builder) -> Sequence[Value]:
        """Append an If node that runs one of two subgraphs, and return its outputs."""
        outputs = len(then.graph.outputs)
        return self.multiple("If", outputs, condition, then_branch=then.graph, else_branch=otherwise.graph)

    def require(self, x: Value, condition: Value, problem: str) -> Value:
        """Add a run-time assertion on `condition` to the graph, and return `x` so that it depends on it.

        ONNX has no assertion, but a failing node's name is in the error, so the node is named `problem`.
        """
        zero = self("Gather", [0], self.cast(self("Not", condition), np.int64))
        node = zero.producer()
        assert node is not None
        node.name = problem
        return self("Add", x, zero)

    def cast(self, x: Operand, dtype: DTypeLike) -> Value:
        return self("Cast", x, to=onnx_type(dtype))

    def from_float32(self, x: Value) -> Value:
        return x if self.float_type == np.float32 else self.cast(x, self.float_type)

    def to_float32(self, x: Value) -> Value:
        return x if self.float_type == np.float32 else self.cast(x, np.float32)

    def size(self, x: Value, axis: int) -> Value:
        """Return the length of one axis of `x`, as a tensor of shape [1]."""
        return self("Shape", x, start=axis, end=axis + 1)

    def join(self, *sizes: Value | int) -> Value:
        """Concatenate numbers and one-dimensional values into a shape."""
        return self("Concat", *([size] if isinstance(size, int) else size for size in sizes), axis=0)

    def count_to(self, size: Value) -> Value:
        """Return the integers from 0 up to, but not including, `size`."""
        return self("Range", 0, self("Squeeze", size), 1)

    def move_weights_to_subgraphs(self) -> None:
        """Make each weight that only one subgraph uses an initializer of that subgraph.

        ONNX Runtime packs no weight from two graphs above its matmul. On Arm, releases 1.24 to 1.28 crash
        when they pack one for MatMulNBits from even one graph above.
        """
        for name, value in list(self.graph.initializers.items()):
            users = {node.graph for node in value.consumers()}
            if isinstance(value.const_value, ir.ExternalTensor) and len(users) == 1:
                (user,) = users
                if user is not None and user is not self.graph:
                    user.register_initializer(self.graph.initializers.pop(name))

    def model(self) -> ir.Model:
        """Return the graph as a model, with the oldest opset that serves its operators."""
        nodes = ir.traversal.RecursiveGraphIterator(self.graph)
        opset = _OPSET_FOR_ROW_SCALES if any(node.op_type == "QuantizeLinear" for node in nodes) else _OPSET
        self.graph.opset_imports.update({"": opset, _CONTRIB_DOMAIN: 1})
        return ir.Model(self.graph, ir_version=IR_VERSION, producer_name="seq2onnx")

    def save(self, path: Path) -> None:
        path.write_bytes(ir.to_proto(self.model()).SerializeToString(deterministic=True))
