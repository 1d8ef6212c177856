"""Lays a matrix out in the kernels' panels, a strip at a time. kernels/program.h describes the layouts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from seq2onnx.runtime.native import abi
from seq2onnx.runtime.native.abi import INT4_RUN, PADDED_INPUTS, PANEL, Format
from seq2onnx.runtime.native.library import Kernels

# Gives zeroed memory.
Allocate = Callable[[tuple[int, ...], DTypeLike], NDArray[Any]]

# fp32 weights are kept in 16 bits if no more than this share of them needs a correction.
_MOST_CORRECTED = 1e-3
_SAMPLE = 1 << 14
_PANELS_AT_ONCE = 32
_SAMPLED_PANELS = 32
_SKETCH_GROUP = 128
# An int4 sketch's errors are bounded in the usual case, not the worst: by this many standard deviations.
_SKETCH_DEVIATIONS = 6


class Strip(NamedTuple):
    """A block of a weight matrix to be packed. It starts at a whole panel, and at a multiple of 4 inputs."""

    first_input: int
    first_output: int
    values: NDArray[Any]  # [inputs, outputs], in either memory order


def panel_count(outputs: int) -> int:
    return -(-outputs // PANEL)


def padded(values: NDArray[Any], *multiples: int) -> NDArray[Any]:
    """Pad each of an array's first axes with zeros, up to a multiple."""
    extra = [(0, -size % multiple) for size, multiple in zip(values.shape, multiples, strict=False)]
    is_whole = not any(after for _, after in extra)
    return values if is_whole else np.pad(values, extra + [(0, 0)] * (values.ndim - len(extra)))


def pack_floats(matrix: abi.Matrix, strips: Callable[[], Iterable[Strip]], allocate: Allocate) -> None:
    """Pack float weights, in 16 bits if they came from a 16-bit checkpoint, which halves their cost."""
    sample = next(iter(strips())).values.ravel("K")[:_SAMPLE]
    if sample.dtype == np.float16:
        choices = [Format.FLOAT16]
    else:
        narrow = (Format.BFLOAT16, Format.FLOAT16)
        choices = [each for each in narrow if _narrowed(sample, each)[1].mean() <= _MOST_CORRECTED]
    for choice in (*choices[:1], Format.FLOAT32):
        if _pack_floats_as(matrix, choice, strips(), allocate):
            return


def pack_int8(matrix: abi.Matrix, strips: Iterable[Strip], scales: NDArray[Any], allocate: Allocate) -> None:
    lines = _allocate_integers(matrix, Format.INT8, matrix.inputs, allocate)
    matrix.scales_target.reshape(-1)[: len(scales)] = scales
    for first_input, first_output, values in strips:
        values = padded(values, 4, PANEL)
        if values.flags.f_contiguous:
            fours = values.T.view(np.uint32).T
        else:
            quarters = np.ascontiguousarray(values).view(np.uint8).reshape(-1, 4, values.shape[1])
            fours = quarters[:, 0].astype(np.uint32)
            for index in range(1, 4):
                fours |= np.left_shift(quarters[:, index], 8 * index, dtype=np.uint32)
        _place(lines, Strip(first_input // 4, first_output, fours))


def pack_int4(matrix: abi.Matrix, strips: Iterable[Strip], scales: NDArray[Any], allocate: Allocate) -> None:
    """Pack int4 weights, given as bytes of two neighbouring inputs, with scales of [outputs, blocks]."""
    lines = _allocate_integers(matrix, Format.INT4, INT4_RUN, allocate)
    _place(matrix.scales_target, Strip(0, 0, padded(scales, PANEL).T))
    for _, first_output, values in strips:
        eights = np.array(padded(values.T, PANEL), order="C").view(np.uint32)
        # From the order 0 1 2 3 4 5 6 7 to 0 4 1 5 2 6 3 7: swap the middle bytes, then the middle halves.
        for shift, mask in ((8, 0x0000FF00), (4, 0x00F000F0)):
            moved = (eights ^ (eights >> shift)) & mask
            eights ^= moved | (moved << shift)
        _place(lines, Strip(0, first_output, eights.T))


def arrange_by_output(matrix: abi.Matrix) -> None:
    """Rearrange a packed int8 matrix in place, so that each output's weights lie together."""
    for first in range(0, len(matrix.panels_target), _PANELS_AT_ONCE):
        panels = matrix.panels_target[first : first + _PANELS_AT_ONCE]
        panels[:] = panels.swapaxes(1, 2).reshape(panels.shape)
    matrix.format = Format.INT8_BY_OUTPUT


def sketch_head(head: abi.Head, kernels: Kernels, allocate: Allocate) -> None:
    """Give the head a cheaper copy for screening: int8 for floats, or int4 for int8, with error bounds.

    The head's `spreads` must point to ones. For a float head they are changed in place.
    """
    matrix = head.matrix_target
    sketch, is_int8 = abi.Matrix(inputs=matrix.inputs, outputs=matrix.outputs), matrix.format == Format.INT8
    kind, group = (Format.INT4, _SKETCH_GROUP) if is_int8 else (Format.INT8, matrix.inputs)
    _allocate_integers(sketch, kind, group, allocate)
    errors, norms = allocate((2, panel_count(matrix.outputs) * PANEL), np.float32)
    centre, spreads = np.zeros(matrix.inputs, np.float32), head.spreads_target
    if not is_int8:  # an int8 head was balanced by the export
        centre[:], spreads[:] = _input_statistics(matrix)
    kernels.sketch_matrix(head.point(sketch=sketch, centre=centre), errors, norms)
    kernels.sum_weights(sketch)
    if is_int8:  # the head itself reads the rounded input
        errors *= _SKETCH_DEVIATIONS / math.sqrt(matrix.inputs)
        norms[:] = 0
    else:  # room for the rounding of the sums themselves
        errors += (norms + np.linalg.norm(centre / spreads)) * np.float32(matrix.inputs * 2**-22)
    head.point(weight_errors=errors, weight_norms=norms)


def _input_statistics(matrix: abi.Matrix) -> tuple[NDArray[Any], NDArray[Any]]:
    """Estimate the mean and the spread of each input's float weights, which a sketch need not round.

    Taking them out makes the error bound of t5-small's sketch six times as tight.
    """
    sample = matrix.panels_target[:: -(-len(matrix.panels_target) // _SAMPLED_PANELS)]
    if matrix.format != Format.FLOAT32:
        sample = _widened(sample.astype(np.uint32), matrix.format)
    with np.errstate(all="ignore"):  # the kernels report a NaN
        mean, spread = sample.mean(axis=(0, 2), dtype=np.float32), sample.std(axis=(0, 2), dtype=np.float32)
        return mean, np.maximum(spread, spread.mean() / 16 + 1e-12)


def _allocate_integers(
    matrix: abi.Matrix, kind: Format, group: int, allocate: Allocate
) -> NDArray[np.uint32]:
    """Give an integer matrix of known size its memory, and return it as [panels, lines, PANEL]."""
    panels, inputs = panel_count(matrix.outputs), matrix.inputs
    step, per_line = (PADDED_INPUTS, 4) if kind == Format.INT8 else (INT4_RUN, 8)
    lines = allocate((panels, -(-inputs // step) * step // per_line, PANEL), np.uint32)
    matrix.format, matrix.panel_bytes, matrix.group = kind, lines.strides[0], group
    scales = allocate((panels, -(-inputs // group), PANEL), np.float32)
    matrix.point(panels=lines, scales=scales, sums=allocate((panels, PANEL), np.float32))
    return lines


def _pack_floats_as(matrix: abi.Matrix, kind: Format, strips: Iterable[Strip], allocate: Allocate) -> bool:
    """Pack a weight matrix in one float format, or return False if too many weights are inexact in it."""
    shape = (panel_count(matrix.outputs), matrix.inputs, PANEL)
    panels = allocate(shape, np.float32 if kind == Format.FLOAT32 else np.uint16)
    corrections, room = [], 10 * _MOST_CORRECTED * matrix.inputs * matrix.outputs
    for first_input, first_output, values in strips:
        stored = (
            values if kind == Format.FLOAT32 else values.view(np.uint16) if values.itemsize == 2 else None
        )
        if stored is None:
            stored, is_inexact = _narrowed(values, kind)
            if count := np.count_nonzero(is_inexact):
                if (room := room - count) < 0:
                    return False
                order: Any = "F" if is_inexact.flags.f_contiguous else "C"
                places = np.unravel_index(np.flatnonzero(is_inexact.ravel(order)), values.shape, order)
                found = np.empty(count, abi.CORRECTION)
                found["input"], found["output"] = places[0] + first_input, places[1] + first_output
                with np.errstate(invalid="ignore"):
                    found["residual"] = values[places] - _widened(stored[places], kind)
                corrections.append(found)
        _place(panels, Strip(first_input, first_output, padded(stored, 1, PANEL)))
    matrix.format, matrix.panel_bytes = kind, panels.strides[0]
    matrix.point(panels=panels)
    if corrections:
        ordered = np.sort(np.concatenate(corrections), order=["output", "input"])
        starts = np.searchsorted(ordered["output"], np.arange(len(panels) + 1) * PANEL).astype(np.int64)
        matrix.point(corrections=ordered, corrected=starts)
    return True


def _narrowed(values: NDArray[np.float32], kind: Format) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Cut floats to 16 bits, and return those bits with a mask of the values that changed."""
    if kind == Format.BFLOAT16:
        bits: NDArray[Any] = values.view(np.uint32)
        return bits >> 16, (bits << 16) != 0
    # NumPy's own conversion is several times slower. This scaling gives the exponent fp16's bias.
    with np.errstate(all="ignore"):
        bits = (np.clip(values, -65504, 65504) * np.float32(2**-112)).view(np.uint32) & 0x8FFFE000
        is_inexact = bits.view(np.float32) * np.float32(2**112) != values
    return (bits >> 13) & 0x7FFF | (bits >> 31 << 15), is_inexact


def _widened(bits: NDArray[Any], kind: Format) -> NDArray[np.floating]:
    return (
        (bits << 16).view(np.float32) if kind == Format.BFLOAT16 else bits.astype(np.uint16).view(np.float16)
    )


def _place(panels: NDArray[Any], strip: Strip) -> None:
    first_line, first_output, values = strip
    first, count = first_output // PANEL, values.shape[1] // PANEL
    by_panel = values.reshape(len(values), count, PANEL).swapaxes(0, 1)
    panels[first : first + count, first_line : first_line + len(values)] = by_panel
