"""Greedy decoding over the encoder and decoder of any export, to port to another language.

python step_loop.py FOLDER TEXT...
"""

import json
import sys
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession
from tokenizers import Tokenizer

MAX_NEW_TOKENS = 256

folder, texts = Path(sys.argv[1]), sys.argv[2:]
settings = json.loads((folder / "generation_config.json").read_bytes())
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
tokenizer.enable_padding(pad_id=settings["pad_token_id"])
precisions = json.loads((folder / "seq2onnx.json").read_bytes())["precisions"]
graphs = next(iter(precisions.values()))  # the first is the folder's default
encoder = InferenceSession(folder / graphs["encoder"])
decoder = InferenceSession(folder / graphs["decoder"])

encoded = tokenizer.encode_batch(texts)
ids = np.array([text.ids for text in encoded], np.int64)
mask = np.array([text.attention_mask for text in encoded], np.int64)
(memory,) = encoder.run(None, {"input_ids": ids, "attention_mask": mask})

feed = {"encoder_hidden_states": memory, "encoder_attention_mask": mask}
caches = [value for value in decoder.get_inputs() if value.name.startswith("past_key_values")]
for cache in caches:
    _, heads, _, head_size = cache.shape
    feed[cache.name] = np.zeros((len(texts), heads, 0, head_size), np.float32)

tokens = np.full(len(texts), settings["decoder_start_token_id"], np.int64)
running = np.ones(len(texts), bool)
outputs = []
for step in range(MAX_NEW_TOKENS):
    logits, *present = decoder.run(None, {"input_ids": tokens[:, None], **feed})
    for cache, value in zip(caches, present, strict=True):
        # The encoder's keys and values come from the first step alone.
        if step == 0 or ".decoder." in cache.name:
            feed[cache.name] = value
    tokens = logits[:, -1].argmax(axis=1)
    if step == 0 and "forced_bos_token_id" in settings:
        tokens[:] = settings["forced_bos_token_id"]
    tokens[~running] = settings["pad_token_id"]
    outputs.append(tokens)
    running &= ~np.isin(tokens, settings["eos_token_id"])
    if not running.any():
        break

print(*tokenizer.decode_batch(np.stack(outputs, axis=1).tolist()), sep="\n")
