"""Turns text into token ids and back, for every family, without Transformers."""

from seq2onnx.tokenizer.streaming import Streamer
from seq2onnx.tokenizer.tokenizer import Tokenizer

__all__ = ["Streamer", "Tokenizer"]
