"""The run side: an exported folder in, tokens out. It never imports onnx."""
