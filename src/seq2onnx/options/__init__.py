"""Describes the generation options once, for Python, the command line and HTTP."""

from seq2onnx.options.defaults import read_defaults
from seq2onnx.options.generation import DEFAULT_INPUT_TOKENS, DEFAULT_NEW_TOKENS, GenerationOptions

__all__ = ["DEFAULT_INPUT_TOKENS", "DEFAULT_NEW_TOKENS", "GenerationOptions", "read_defaults"]
