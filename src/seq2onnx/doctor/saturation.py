"""int8 weights whose products overflow on x86 CPUs without VNNI.

Those CPUs multiply uint8 activations by int8 weights and add each even-odd pair of inputs in 16 bits. An
activation is at most 255, so a pair of weights is safe when its sum is at most 128 in size.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from seq2onnx.doctor.case import Case
from seq2onnx.doctor.mending import export_again
from seq2onnx.doctor.report import Effect, Finding, everywhere
from seq2onnx.runtime.foreign.graphs import Graph
from seq2onnx.runtime.foreign.outline import INT8, Outline, Weight

_SAFE_SUM = 128
# By operator: which input is the matrix [inputs, outputs].
_MATRIX_INPUT = {
    **dict.fromkeys(("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QAttention"), 1),
    "QLinearMatMul": 3,
}


def check_saturation(case: Case, graphs: list[Graph]) -> Iterator[Finding]:
    counts = []
    for graph in graphs:
        matrices = int8_matrices(graph.outline)
        if unsafe := sum(can_saturate(graph.outline, matrix) for matrix in matrices):
            counts.append(f"{unsafe} of {len(matrices)} in {graph.name}")
    if counts:
        yield Finding(
            "int8-saturation",
            f"Some int8 matrices can saturate ({', '.join(counts)}). On x86 CPUs without VNNI their sums "
            "overflow 16 bits, so the text can be right on one machine and wrong on another.",
            everywhere(Effect.UNRELIABLE),
            export_again(case, precision="int8"),
        )


def int8_matrices(outline: Outline) -> set[Weight]:
    dequantized = {n.outputs[0]: n.inputs[0] for n in outline.nodes if n.operator == "DequantizeLinear"}
    names = []
    for node in outline.nodes:
        if (index := _MATRIX_INPUT.get(node.operator)) is not None:
            names += node.inputs[index : index + 1]
        elif node.operator == "MatMul" and all(name in dequantized for name in node.inputs):
            names.append(dequantized[node.inputs[1]])  # ONNX Runtime fuses this into an integer matmul
    weights = filter(None, map(outline.weights.get, names))
    return {w for w in weights if w.element == INT8 and len(w.shape) == 2 and w.offset is not None}


def can_saturate(outline: Outline, matrix: Weight) -> bool:
    for block in outline.blocks(matrix):
        sums = block[0 : len(block) // 2 * 2 : 2].astype(np.int16) + block[1::2]
        if np.abs(sums).max(initial=0) > _SAFE_SUM:
            return True
    return False
