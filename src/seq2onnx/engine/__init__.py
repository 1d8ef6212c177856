"""Running graphs in ONNX Runtime."""
