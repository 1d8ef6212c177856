"""Writes an export's config and tokenizer files, patched so that every supported library loads them."""

from seq2onnx.convert.sidecars.folder import write_sidecars
from seq2onnx.convert.sidecars.tokenizer_files import write_tokenizer_files

__all__ = ["write_sidecars", "write_tokenizer_files"]
