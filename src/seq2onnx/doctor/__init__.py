"""Says what some ONNX files are, which runtimes they work in, and how to fix them."""
