"""The engines that run our graphs in ONNX Runtime."""
