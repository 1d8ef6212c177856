"""Running ONNX files that other tools exported."""
