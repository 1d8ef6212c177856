"""Beam search in bare ONNX Runtime, for a folder exported with --single-file.

python single_file.py FOLDER TEXT...
"""

import json
import sys
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession
from tokenizers import Tokenizer

folder, texts = Path(sys.argv[1]), sys.argv[2:]
settings = json.loads((folder / "generation_config.json").read_bytes())
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
tokenizer.enable_padding(pad_id=settings["pad_token_id"])
encoded = tokenizer.encode_batch(texts)

feed = {
    "input_ids": [text.ids for text in encoded],
    "attention_mask": [text.attention_mask for text in encoded],
    "num_beams": [4],
    # Only a folder exported with --required-inputs needs the rest. An empty value means the default.
    "max_new_tokens": [],
    "decoder_input_ids": [[] for _ in texts],
    "decoder_attention_mask": [[] for _ in texts],
}
session = InferenceSession(folder / "model.onnx")
(sequences,) = session.run(["sequences"], {name: np.array(value, np.int64) for name, value in feed.items()})
print(*tokenizer.decode_batch(sequences.tolist()), sep="\n")
