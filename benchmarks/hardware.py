"""What the machine can do, and the least time in which it could do a workload."""

import os
import platform
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np

from seq2onnx.formats.layout import Layout, Linear
from seq2onnx.formats.manifest import Manifest
from seq2onnx.formats.schema import Layer

_PACKAGES = ("seq2onnx", "onnxruntime", "ctranslate2", "transformers", "torch", "optimum-onnx")
_WEIGHT_BYTES = {"fp32": 4, "int8": 1}


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    name = info.read_text().partition("model name")[2].partition("\n")[0] if info.exists() else ""
    return name.strip("\t :") or platform.processor() or platform.machine()


def describe_machine() -> dict[str, Any]:
    return {
        "cpu": f"{core_count()} cores of {cpu_name()}",
        "versions": {"Python": platform.python_version(), **_versions()},
        "bytes_per_second": _read_bandwidth(),
        "multiply_adds_per_second": {precision: _matrix_rate(precision) for precision in _WEIGHT_BYTES},
    }


@dataclass(frozen=True)
class Weights:
    """How many weights of matrix products each source token and each decoder step meets."""

    per_source_token: int
    per_step: int

    @classmethod
    def of(cls, folder: Path) -> "Weights":
        graphs, *_ = Manifest.read(folder).precisions.values()
        model = Layout.read(folder / str(graphs.layout))

        def count(*linears: Linear | None) -> int:
            return sum(linear.weight.inputs * linear.weight.outputs for linear in linears if linear)

        def without_cross_attention(layer: Layer) -> int:
            attention, block = layer.attention, layer.feed_forward
            return count(*attention.projections, attention.output, block.gate, block.up, block.down)

        crosses = [layer.cross_attention for layer in model.decoder.layers if layer.cross_attention]
        encoder, decoder = (
            sum(map(without_cross_attention, x.layers)) for x in (model.encoder, model.decoder)
        )
        return cls(
            per_source_token=encoder + sum(count(*block.projections[1:]) for block in crosses),
            per_step=decoder + count(model.head) + sum(count(x.projections[0], x.output) for x in crosses),
        )

    def least_seconds(
        self, machine: dict[str, Any], precision: str, calls: list[tuple[int, list[int]]], beams: int
    ) -> float:
        """`calls` has each call's source tokens and output lengths. Attention and caches count as free.

        The encoder and the decoder each take the longer of reading their weights and multiplying by them.
        """
        read = _WEIGHT_BYTES[precision] / machine["bytes_per_second"]
        multiply = 1 / machine["multiply_adds_per_second"][precision]
        return sum(
            self.per_source_token * max(read, source_tokens * multiply)
            + self.per_step * max(max(lengths) * read, sum(lengths) * beams * multiply)
            for source_tokens, lengths in calls
        )


def _versions() -> dict[str, str]:
    found = {}
    for package in _PACKAGES:
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found


def _best_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def _read_bandwidth() -> float:
    """Over 512 MB, which no cache holds."""
    values = np.ones(1 << 27, np.int32)
    parts = np.array_split(values, core_count())
    with ThreadPoolExecutor(len(parts)) as pool:
        return values.nbytes / _best_seconds(lambda: list(pool.map(np.max, parts)), 10)


def _matrix_rate(precision: str, rows: int = 1024, width: int = 1024) -> float:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    operator, row_type, weight_type, result_type = {
        "fp32": ("MatMul", np.float32, np.float32, TensorProto.FLOAT),
        "int8": ("MatMulInteger", np.uint8, np.int8, TensorProto.INT32),
    }[precision]
    feed = np.ones((rows, width), row_type)
    graph = helper.make_graph(
        [helper.make_node(operator, ["rows", "weight"], ["result"])],
        "product",
        [helper.make_tensor_value_info("rows", helper.np_dtype_to_tensor_dtype(feed.dtype), feed.shape)],
        [helper.make_tensor_value_info("result", result_type, feed.shape)],
        [numpy_helper.from_array(np.ones((width, width), weight_type), "weight")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = core_count()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return rows * width * width / _best_seconds(lambda: session.run(None, {"rows": feed}), 40)
