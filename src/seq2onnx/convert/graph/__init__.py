"""Builds the ONNX graphs of a transformer from its layers and weights."""
