"""Mirrors in ctypes the types of kernels/program.h, which documents them."""

from __future__ import annotations

from ctypes import Structure, addressof, c_char, c_float, c_int64, c_void_p
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np

PANEL, INT4_RUN, PADDED_INPUTS, QUERY_ROWS, SEGMENTS = 16, 32, 64, 24, 32
BLOCK, BLOCK_ROWS = 64, 96  # the outputs and the rows of a matmul's task
# The most inputs for which an int8 dot product fits in 32 bits.
MOST_INPUTS = 1 << 16

Format = IntEnum("Format", "FLOAT32 FLOAT16 BFLOAT16 SCALED_BYTES INT8 INT4 INT8_BY_OUTPUT", start=0)
SpanSet = IntEnum("SpanSet", "TOKENS SUMMARIES SOURCE PAGED", start=0)
NormKind = IntEnum("NormKind", "NONE RMS LAYER", start=0)
Activation = IntEnum("Activation", "IDENTITY RELU GELU GELU_TANH SILU", start=0)
Update = IntEnum("Update", "ASSIGN ADD MULTIPLY", start=0)
Kind = IntEnum(
    "Kind",
    "EMBED NORM LINEAR SUM_BLOCKS STORE_KV ATTENTION ALL_LOGITS SCAN_VOCABULARY MERGE_TOP_K "
    "SCREEN_VOCABULARY RESCORE ROTATE LIST_NONZEROS ESTIMATE_VOCABULARY COMPUTE_CANDIDATES REFINE_SUMS "
    "ADD_UP_SUMS",
    start=0,
)
_NO_BYTES = c_char * 0
CORRECTION = np.dtype([("input", np.int32), ("output", np.int32), ("residual", np.float32)])
CANDIDATE = np.dtype([("id", np.int64), ("logit", np.float32)], align=True)


Fields = tuple[tuple[str, Any], ...]
_S = TypeVar("_S", bound="Struct")


class Struct(Structure):
    """A C struct that keeps alive whatever its pointers point to."""

    def point(self: _S, **targets: Any) -> _S:
        """Set pointer fields to arrays or other structs."""
        for name, target in targets.items():
            setattr(self, name, address_of(target))
            vars(self)[f"{name}_target"] = target
        return self


def address_of(target: Any) -> int:
    if isinstance(target, np.ndarray):
        # This is twice as fast as `ctypes.data`, and refuses an array that is not contiguous.
        return addressof(_NO_BYTES.from_buffer(target.data))
    return 0 if target is None else addressof(target)


def _fields(kind: Any, names: str) -> Fields:
    return tuple((name, kind) for name in names.split())


def _integers(names: str) -> Fields:
    return _fields(c_int64, names)


def _pointers(names: str) -> Fields:
    return _fields(c_void_p, names)


class Matrix(Struct):
    _fields_ = (
        *_integers("format inputs outputs panel_bytes"),
        *_pointers("panels"),
        *_integers("group"),
        *_pointers("scales sums corrected corrections"),
    )


class Call(Struct):
    _fields_ = (
        *_integers("threads sources"),
        *_pointers("spans activations"),
        *_integers("stride"),
        *_pointers("bytes"),
        *_integers("byte_stride"),
        *_pointers("quantizations nonzeros token_ids position_ids"),
        *_integers("new_tokens"),
        *_pointers("lengths slots"),
        *_integers("slot_stride"),
        *_pointers("scratch"),
        *_integers("scratch_stride"),
        # Its TopK.
        *_integers("named top_k"),
        *_pointers("ids logits logsumexp candidates partial floors"),
        # Its Recording.
        *_pointers("weights places"),
        *_integers("heads tokens"),
    )


class Embed(Struct):
    _fields_ = (
        *_integers("output"),
        *_pointers("table gain positions"),
        *_integers("replaced_token"),
        *_pointers("replacement"),
    )


class Norm(Struct):
    _fields_ = (
        *_integers("rows input output size kind quantizes"),
        *_pointers("gain bias"),
        ("epsilon", c_float),
        *_integers("adds"),
    )


class Rotate(Struct):
    _fields_ = (*_integers("column heads head_size"), *_pointers("frequencies"))


class Linear(Struct):
    _fields_ = (
        *_integers("rows input output activation update"),
        *_pointers("matrix bias"),
        ("cap", c_float),
        *_integers("is_sparse"),
    )


class SumBlocks(Struct):
    _fields_ = _integers("column size block_size")


class KvCache(Struct):
    _fields_ = _integers("set layer format heads head_size")


class StoreKv(Struct):
    _fields_ = (*_integers("keys values"), ("cache", KvCache))


class Keys(Struct):
    _fields_ = (("cache", KvCache), *_integers("behind ahead block_size max_distance"), *_pointers("bias"))


class Attention(Struct):
    _fields_ = (
        *_integers("queries output parts"),
        ("keys", Keys * 2),
        ("scale", c_float),
        *_integers("heads"),
        ("cap", c_float),
        *_integers("first_head"),
    )


class Head(Linear):
    _fields_ = _pointers("sketch weight_errors weight_norms centre spreads")


class Operation(Struct):
    _fields_ = (*_integers("kind waits"), *_pointers("arguments"))
