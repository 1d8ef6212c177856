"""Builds ONNX graphs from a spec."""
