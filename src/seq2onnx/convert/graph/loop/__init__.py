"""`model.onnx`: the encoder and the whole decoding loop in one graph."""

from seq2onnx.convert.graph.loop.model import build_loop
from seq2onnx.convert.graph.loop.saving import save_with_weights
from seq2onnx.convert.graph.loop.settings import LoopSettings

__all__ = ["LoopSettings", "build_loop", "save_with_weights"]
