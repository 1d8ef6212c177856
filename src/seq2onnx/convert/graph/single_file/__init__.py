"""Builds `model.onnx`, the single file that holds the encoder and the whole decoding loop in one graph."""

from seq2onnx.convert.graph.single_file.model import build_loop
from seq2onnx.convert.graph.single_file.saving import save_with_weights
from seq2onnx.convert.graph.single_file.settings import LoopSettings

__all__ = ["LoopSettings", "build_loop", "save_with_weights"]
