"""Finds the int8 weights whose products overflow on x86 CPUs without VNNI.

Those CPUs multiply uint8 activations by int8 weights and add each even-odd pair of inputs in 16 bits. An
activation is at most 255, so a pair of weights is safe when its sum is at most 128 in size.
"""

from __future__ import annotations

import numpy as np

from seq2onnx.doctor.mending import export_again
from seq2onnx.runtime.foreign.data_files import fetch_whole
from seq2onnx.runtime.foreign.graphs import INT8, Graph, Weight
from seq2onnx.verify.report import Effect, Finding, Report, everywhere
from seq2onnx.verify.subjects import Subject

_SAFE_SUM = 128
# By operator: which input is the matrix [inputs, outputs].
_MATRIX_INPUT = {
    **dict.fromkeys(("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QAttention"), 1),
    "QLinearMatMul": 3,
}


def check_saturation(subject: Subject, report: Report, downloaded: list[Graph]) -> None:
    """Add to a report the int8 matrices that can saturate. On the Hub, only `downloaded` graphs are read."""
    counts = []
    for graph in subject.graphs:
        matrices = int8_matrices(graph)
        if matrices and graph.data_files and not subject.location.source.is_local:
            if graph not in downloaded:
                report.notes.append(
                    f"The weights of {graph.name} were not downloaded to check them for saturation."
                )
                continue
            fetch_whole(subject.location, [graph])
        if unsafe := sum(can_saturate(graph, matrix) for matrix in matrices):
            counts.append(f"{unsafe} of {len(matrices)} in {graph.name}")
    if counts:
        cause = (
            f"Some int8 matrices can saturate ({', '.join(counts)}). On x86 CPUs without VNNI their sums "
            "overflow 16 bits, so the text can be right on one machine and wrong on another."
        )
        mend = export_again(subject, precision="int8")
        report.findings.append(Finding("int8-saturation", cause, everywhere(Effect.UNRELIABLE), mend))


def int8_matrices(graph: Graph) -> set[Weight]:
    """Return the int8 weights that a graph multiplies with integer activations."""
    dequantized = {n.outputs[0]: n.inputs[0] for n in graph.nodes if n.operator == "DequantizeLinear"}
    names = []
    for node in graph.nodes:
        if (index := _MATRIX_INPUT.get(node.operator)) is not None:
            names += node.inputs[index : index + 1]
        elif node.operator == "MatMul" and all(name in dequantized for name in node.inputs):
            names.append(dequantized[node.inputs[1]])  # ONNX Runtime fuses this into an integer matmul
    weights = filter(None, map(graph.weights.get, names))
    return {w for w in weights if w.element == INT8 and len(w.shape) == 2 and w.offset is not None}


def can_saturate(graph: Graph, matrix: Weight) -> bool:
    """Say whether any even-odd pair of a matrix's rows has a sum that can overflow 16 bits."""
    for block in graph.blocks(matrix):
        sums = block[0 : len(block) // 2 * 2 : 2].astype(np.int16) + block[1::2]
        if np.abs(sums).max(initial=0) > _SAFE_SUM:
            return True
    return False
