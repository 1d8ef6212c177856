"""Text in and text out in bare ONNX Runtime, for a file exported with --with-tokenizer.

python text_model.py FILE TEXT...
"""

import sys

import numpy as np
from onnxruntime import InferenceSession

session = InferenceSession(sys.argv[1])
rows = np.array([text.encode() for text in sys.argv[2:]])  # NumPy pads them with zeros
feed = {
    "text": rows.view(np.uint8).reshape(len(rows), -1),
    # Only a file exported with --required-inputs has the rest. An empty value means the default.
    "num_beams": np.array([4], np.int64),
    "max_new_tokens": np.array([], np.int64),
    "tgt_lang": np.frombuffer(b"", np.uint8),
}
(output,) = session.run(["output"], {value.name: feed[value.name] for value in session.get_inputs()})
for row in output:
    print(row.tobytes().rstrip(b"\0").decode())
