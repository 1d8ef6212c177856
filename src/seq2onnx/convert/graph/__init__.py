"""From a spec to ONNX graphs."""
