"""A model with a real tokenizer, over an engine that copies its input."""

import numpy as np
from transformers import AutoTokenizer

from seq2onnx.model import Model
from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.protocol import Limits
from seq2onnx.tokenizer import Tokenizer
from tests.support.engines import ScriptedEngine


def copying_model(tokenizer_folder, spare_ids=0, **lengths):
    reference = AutoTokenizer.from_pretrained(tokenizer_folder)
    size = max(reference.get_vocab().values()) + 1 + spare_ids

    def script(source, fed):
        logits = -np.arange(size) / size
        logits[source[min(len(fed), len(source)) - 1]] = 20
        return logits

    defaults = GenerationOptions(decoder_start_token_id=0, eos_token_id=reference.eos_token_id)
    return Model(
        ScriptedEngine(script, Limits(size, size, **lengths)), Tokenizer.load(tokenizer_folder), defaults
    )
