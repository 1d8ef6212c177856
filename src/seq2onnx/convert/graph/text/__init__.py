"""`text_model.onnx`: the tokenizer, the decoding loop and the detokenizer in one graph."""
