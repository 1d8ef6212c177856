"""From a checkpoint's config and tensor names to a spec."""

from __future__ import annotations

from seq2onnx.convert.checkpoint import Checkpoint
from seq2onnx.convert.families.bart import M2M100, Bart, Marian, MBart, Pegasus
from seq2onnx.convert.families.t5 import MT5, T5, UMT5, LongT5
from seq2onnx.convert.spec import Spec

__all__ = ["build_spec"]

_FAMILIES: dict[str, type[T5 | Bart]] = {
    "t5": T5,
    "mt5": MT5,
    "umt5": UMT5,
    "longt5": LongT5,
    "bart": Bart,
    "mbart": MBart,
    "marian": Marian,
    "m2m_100": M2M100,
    "pegasus": Pegasus,
}


def build_spec(checkpoint: Checkpoint) -> Spec:
    return _FAMILIES[checkpoint.config["model_type"]](checkpoint).build()
