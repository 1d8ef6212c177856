"""Fuses each residual sum with the norm that reads it, which saves a GPU one kernel launch."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from seq2onnx.convert.graph.builder import Builder, Value


def fuse_skip_norms(b: Builder, sums: Iterable[Value], result: Value) -> Value:
    """Replace each residual Add node in `sums`, and the norm that reads it, by one fused ONNX node.

    Return the graph's `result`, or the value that replaced it.
    """
    for total in sums:
        add = total.producer()
        norm = next((node for node in total.consumers() if node.op_type.endswith("LayerNormalization")), None)
        if add is None or norm is None:
            continue
        epsilon = norm.attributes["epsilon"].value
        fused = b.multiple(f"Skip{norm.op_type}", 4, *add.inputs, *norm.inputs[1:], epsilon=epsilon)
        fused[1].name = fused[2].name = ""  # statistics for training, which WebGPU does not produce
        b.graph.insert_before(norm, b.graph[-1])
        ir.convenience.replace_all_uses_with([norm.outputs[0], total], [fused[0], fused[3]])
        result = fused[0] if result is norm.outputs[0] else result
        b.graph.remove([add, norm], safe=True)
    return result
