"""Chooses the fastest kernels for this processor, and checks those that no hardware of ours has run."""

from __future__ import annotations

import os
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seq2onnx.errors import OptionError, notify
from seq2onnx.runtime.native import abi, build, packing
from seq2onnx.runtime.native.abi import Kind, SpanSet
from seq2onnx.runtime.native.library import Kernels

# The int8 kernels of the others have been tested only by emulation, so they must prove themselves at load.
_RUN_ON_HARDWARE = ("generic", "avx2", "avx512", "avx512vnni")
# It has state in every thread, which a check at load cannot exercise, so it is used only on request.
_ON_REQUEST = "amx"
# Inputs and outputs that leave a part of a line, a panel and a block, and rows for every tile size.
_INPUTS, _OUTPUTS, _ROWS = 203, 147, (1, 2, 3, 4, 5, 6, 7, 8, 11, 17, 37)


def load_kernels() -> Kernels:
    """Load the fastest kernels that the processor runs and SEQ2ONNX_ISA allows, or raise OSError."""
    return open_library(best_instruction_set())


def best_instruction_set() -> str:
    """Name the fastest instruction set that works here. A notice explains any that had to be passed over."""
    names = list(build.instruction_sets(build.this_platform()))
    cap = os.environ.get("SEQ2ONNX_ISA", "").strip().lower()
    if cap and cap not in names:
        raise OptionError(f"SEQ2ONNX_ISA is {cap!r}. On this processor, choose from {', '.join(names)}.")
    allowed = names[: names.index(cap) + 1] if cap else [name for name in names if name != _ON_REQUEST]
    usable = list(filter(open_library("generic").supports, allowed))
    if cap == _ON_REQUEST and cap not in usable:
        notify(
            "SEQ2ONNX_ISA asks for amx, but this processor lacks it or the operating system refused it "
            "(Linux allows it from 5.16). Slower kernels are used. Unset the variable to hide this notice."
        )
    return _fastest_proven(usable)


def _fastest_proven(names: list[str]) -> str:
    """Return the last of these instruction sets, unless it disagrees with the next one down that works."""
    *slower, fastest = names
    if fastest in _RUN_ON_HARDWARE:
        return fastest
    proven = _fastest_proven(slower)
    if agree(open_library(fastest), open_library(proven)):
        return fastest
    notify(
        f"The {fastest} kernels gave wrong results on this processor, so they are not used. "
        f"Please report this. Set SEQ2ONNX_ISA={proven} to hide this notice."
    )
    return proven


@cache
def open_library(instruction_set: str) -> Kernels:
    """Open the installed library for one instruction set."""
    return Kernels(build.LIBRARIES / build.library_name(build.this_platform(), instruction_set))


@cache
def agree(first: Kernels, second: Kernels) -> bool:
    """Tell whether two libraries give exactly the same int8 products on ragged shapes."""
    return np.array_equal(_products(first), _products(second))


def _products(kernels: Kernels) -> NDArray[Any]:
    """Multiply small integers in every tile size. No step rounds them, so any correct kernel agrees."""
    matrix = abi.Matrix(inputs=_INPUTS, outputs=_OUTPUTS)
    weights = packing.Strip(0, 0, (_scrambled(_INPUTS, _OUTPUTS) % 129 - 64).astype(np.int8))
    packing.pack_int8(matrix, [weights], np.ones(_OUTPUTS, np.float32), np.zeros)
    kernels.sum_weights(matrix)
    norm, linear = abi.Norm(size=_INPUTS, quantizes=True), abi.Linear(output=_INPUTS).point(matrix=matrix)
    steps = (Kind.NORM, norm), (Kind.LINEAR, linear)
    program = (abi.Operation * 2)(*(abi.Operation(kind, True, abi.address_of(each)) for kind, each in steps))
    products = []
    for rows in _ROWS:
        x = (_scrambled(rows, _INPUTS + _OUTPUTS) % 255 - 100).astype(np.float32)
        x[:, :2] = -100, 154  # this range has a scale of 1
        spans = np.zeros((SpanSet.PAGED, 1, 3), np.int64)
        spans[SpanSet.TOKENS, 0, 1] = rows
        call = abi.Call(threads=1, sources=1, stride=x.shape[1], byte_stride=_INPUTS + abi.PADDED_INPUTS)
        quantized, quantizations = (
            np.zeros((rows, call.byte_stride), np.uint8),
            np.zeros((rows, 2), np.float32),
        )
        kernels.run(
            program, call.point(spans=spans, activations=x, bytes=quantized, quantizations=quantizations)
        )
        products.append(x)
    return np.concatenate(products)


def _scrambled(rows: int, columns: int) -> NDArray[np.int64]:
    """Return integers with no short pattern. Importing NumPy's random generators would slow start-up."""
    return np.arange(rows * columns, dtype=np.int64).reshape(rows, columns) ** 2 * 7919 % 65521
