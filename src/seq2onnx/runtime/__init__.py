"""Runs an exported model to generate or score tokens. This package never imports onnx."""
