"""Builds `model.onnx`, the single file that holds the encoder and the whole decoding loop in one graph."""
