"""Builds `text_model.onnx`, which holds the tokenizer, the decoding loop and the detokenizer in one graph."""
