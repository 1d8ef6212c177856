"""Converts a checkpoint into the files of an exported folder. It never imports onnxruntime."""
