"""Gives graph tensors NumPy's notation, for a tokenizer's arithmetic. Each operation appends ONNX nodes."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

from seq2onnx.convert.graph.builder import Builder, Operand, Value

_END = 2**31


class Step(NamedTuple):
    """Holds one ONNX Loop iteration's results: whether to continue, the new state, and values to collect."""

    again: Array
    state: Sequence[Array]
    collected: Sequence[Array] = ()  # each is stacked over the iterations


class Scope:
    """Appends nodes to an ONNX graph, or to the body of the Loop that is being built."""

    def __init__(self, b: Builder) -> None:
        self.b = b

    def __call__(self, operator: str, dtype: DTypeLike, *operands: Like, **attributes: Any) -> Array:
        values = (operand.value if isinstance(operand, Array) else operand for operand in operands)
        return Array(self, self.b(operator, *values, **attributes), dtype)

    def constant(self, values: NDArray[Any] | Sequence[int]) -> Array:
        """Add a one-dimensional constant to the graph. Equal constants are stored once."""
        array = values if isinstance(values, np.ndarray) else np.array(values, np.int64)
        digest = hashlib.sha256(array.tobytes()).hexdigest()[:16]
        return Array(self, self.b.value(ir.Tensor(array, name=f"{array.dtype}_{digest}")), array.dtype)

    def join(self, *parts: Like, axis: int = 0) -> Array:
        """Concatenate arrays and constants along an axis."""
        dtype = next(part.dtype for part in parts if isinstance(part, Array))
        return self("Concat", dtype, *parts, axis=axis)

    def repeat(self, step: Callable[..., Step], *state: Array) -> list[Array]:
        """Add an ONNX Loop that runs `step(iteration, *state)` at least once.

        Return the last state, and then the values that were collected.
        """
        outer = self.b
        self.b = body = outer.subgraph("loop")
        iteration = Array(self, body.input(f"{body.graph.name}_iteration", np.int64, []), np.int64)
        body.input(f"{body.graph.name}_again", bool, [])
        carried = []
        for index, initial in enumerate(state):
            value = body.input(f"{body.graph.name}_{index}", initial.dtype, [])
            value.shape = None
            carried.append(Array(self, value, initial.dtype))
        result = step(iteration, *carried)
        outputs = [*result.state, *result.collected]
        body.output(body("Squeeze", result.again.value), bool, [])
        for output in outputs:
            body.output(output.value, output.dtype)
        self.b = outer
        initials = (array.value for array in state)
        final = outer.multiple("Loop", len(outputs), None, np.array(True), *initials, body=body.graph)
        return [Array(self, value, output.dtype) for value, output in zip(final, outputs, strict=True)]


def _binary(operator: str, dtype: DTypeLike | None = None) -> Callable[[Array, Like], Array]:
    return lambda self, other: self.scope(operator, dtype or self.dtype, self, other)


class Array:
    """A tensor in a graph, with NumPy's operators.

    It has one axis unless a comment says otherwise, and a count has shape [1].
    """

    def __init__(self, scope: Scope, value: Value, dtype: DTypeLike) -> None:
        self.scope, self.value, self.dtype = scope, value, np.dtype(dtype)

    __add__, __sub__, __mul__, __mod__ = _binary("Add"), _binary("Sub"), _binary("Mul"), _binary("Mod")
    __floordiv__ = _binary("Div")  # of numbers that are not negative
    __and__, __or__ = _binary("And"), _binary("Or")
    __lt__, __le__ = _binary("Less", bool), _binary("LessOrEqual", bool)
    __gt__, __ge__ = _binary("Greater", bool), _binary("GreaterOrEqual", bool)
    __eq__ = _binary("Equal", bool)  # type: ignore[assignment]

    def __ne__(self, other: Like) -> Array:  # type: ignore[override]
        return ~(self == other)

    def __invert__(self) -> Array:
        return self.scope("Not", bool, self)

    def __bool__(self) -> bool:
        raise TypeError("An Array has no value while its graph is built.")

    def __getitem__(self, index: Like | slice) -> Array:
        """Select along the first axis by a slice, a mask or indices."""
        if isinstance(index, slice):
            bounds = (index.start, 0), (index.stop, _END)
            given = (default if bound is None else bound for bound, default in bounds)
            return self.scope("Slice", self.dtype, self, *([at] if type(at) is int else at for at in given))
        if isinstance(index, Array) and index.dtype == bool:
            return self.scope("Compress", self.dtype, self, index, axis=0)
        return self.scope("Gather", self.dtype, self, index)

    def astype(self, dtype: DTypeLike) -> Array:
        return self if self.dtype == dtype else Array(self.scope, self.scope.b.cast(self.value, dtype), dtype)

    def size(self, axis: int = 0) -> Array:
        return Array(self.scope, self.scope.b.size(self.value, axis), np.int64)

    def reshape(self, *shape: int) -> Array:
        return self.scope("Reshape", self.dtype, self, shape)

    def column(self) -> Array:
        return self.scope("Unsqueeze", self.dtype, self, [1])

    def transposed(self) -> Array:
        return self.scope("Transpose", self.dtype, self, perm=[1, 0])

    def count_to(self) -> Array:
        return Array(self.scope, self.scope.b.count_to(self.value), np.int64)

    def indices(self, axis: int = 0) -> Array:
        return self.size(axis).count_to()

    def filled(self, value: Like) -> Array:
        """Return an array of this shape that holds `value`, an integer or an array that broadcasts."""
        return self.scope("Expand", np.int64, value, self.scope("Shape", np.int64, self))

    def cumsum(self, axis: int = 0, **attributes: int) -> Array:
        return self.scope("CumSum", np.int64, self.astype(np.int64), axis, **attributes)

    def sum(self) -> Array:
        return self.scope("ReduceSum", np.int64, self.astype(np.int64))

    def max(self, axis: int | None = None) -> Array:
        return self._reduce("ReduceMax", axis)

    def min(self, axis: int | None = None) -> Array:
        return self._reduce("ReduceMin", axis)

    def any(self, axis: int | None = None) -> Array:
        return self.max(axis) > 0

    def _reduce(self, operator: str, axis: int | None) -> Array:
        if axis is None:
            return self.scope(operator, np.int64, self.astype(np.int64).reshape(-1))
        return self.scope(operator, np.int64, self.astype(np.int64), [axis], keepdims=0)

    def nonzero(self) -> Array:
        return self.scope("NonZero", np.int64, self).reshape(-1)

    def scatter(self, indices: Array, values: Array, reduction: str = "none") -> Array:
        return self.scope("ScatterElements", self.dtype, self, indices, values, reduction=reduction)

    def at_most(self, limit: Like) -> Array:
        return where(self < limit, self, limit)

    def at_least(self, limit: Like) -> Array:
        return where(self > limit, self, limit)

    def before(self) -> Array:
        """Return each element's left neighbour. The ends wrap around."""
        return self.scope.join(self[-1:], self[:-1])

    def after(self) -> Array:
        """Return each element's right neighbour. The ends wrap around."""
        return self.scope.join(self[1:], self[:1])

    def last_true(self) -> Array:
        """Return the index of the nearest true element at or before each one. The first must be true."""
        return self.nonzero()[self.cumsum() - 1]

    def next_true(self) -> Array:
        """Return the index of the nearest true element at or after each one. The last must be true."""
        return self.nonzero()[self.cumsum(exclusive=1)]

    def checked(self, condition: Array, problem: str) -> Array:
        """Return this array with a run-time assertion: the graph fails with `problem` unless `condition`."""
        return Array(self.scope, self.scope.b.require(self.value, condition.value, problem), self.dtype)


Like = Array | Operand


def where(condition: Array, then: Like, otherwise: Like) -> Array:
    """Choose between two values for each element, as `np.where` does. ONNX Runtime cannot choose booleans."""
    dtype = next((part.dtype for part in (then, otherwise) if isinstance(part, Array)), np.int64)
    return condition.scope("Where", dtype, condition, then, otherwise)


def follow(jumps: Array, start: Array) -> Array:
    """Mark the indices on the path from `start`, where index i leads to `jumps[i]`, up to a fixed point.

    Each round doubles the length of the jumps, so the number of rounds is logarithmic.
    """

    def double(_: Array, visited: Array, jumps: Array) -> Step:
        visited = jumps.scope.join(visited, jumps[visited])
        return Step(jumps[visited[-1:]] != visited[-1:], [visited, jumps[jumps]])

    visited, _ = jumps.scope.repeat(double, start, jumps)
    return jumps.filled(0).scatter(visited, visited.filled(1), "max") > 0
