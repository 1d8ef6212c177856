"""Trims a vocabulary: keeps the tokens that some texts or scripts need, and renumbers them everywhere."""

from seq2onnx.convert.trim.folder import trim_export
from seq2onnx.convert.trim.scripts import parse_scripts
from seq2onnx.convert.trim.selection import TrimTo

__all__ = ["TrimTo", "parse_scripts", "trim_export"]
