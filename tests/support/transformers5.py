"""Run code under the newest Transformers 5, in the environment that `scripts/install-transformers5` makes.

    def version():
        import transformers
        return transformers.__version__

    assert transformers5.call(version).startswith("5.")

One process serves all the calls of a test process, so PyTorch is imported once.
"""

import atexit
import os
import pickle
import subprocess
import sys
import traceback
from functools import cache
from pathlib import Path

import seq2onnx

PYTHON = Path(sys.prefix, "transformers5", "bin", "python")


def call(function, *arguments, **keywords):
    """All travels by pickle: name a module-level function, and keep to plain values, paths and arrays."""
    process = _process()
    # Pickled twice, so that a request which cannot be imported there is still read to its end.
    pickle.dump(pickle.dumps((function, arguments, keywords)), process.stdin)
    process.stdin.flush()
    result, failure = pickle.load(process.stdout)
    assert failure is None, f"Under Transformers 5:\n{failure}"
    return result


def load(folder):
    """The model in fp32, for a function that is given to `call`."""
    import torch
    import transformers

    # Kernels would be fetched from the Hub.
    options = {"dtype": torch.float32, "use_kernels": False}
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, **options).eval()


def resave(source, folder):
    """The model and its tokenizer as Transformers 5 saves them. For `call`."""
    import transformers

    load(source).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


def log_probabilities(folder, source_ids, decoder_ids):
    """[decoder tokens, vocabulary]. For `call`."""
    import torch

    inputs = {"input_ids": torch.tensor([source_ids]), "decoder_input_ids": torch.tensor([decoder_ids])}
    with torch.no_grad():
        return load(folder)(**inputs, use_cache=False).logits[0].log_softmax(-1).numpy()


@cache
def _process():
    assert PYTHON.exists(), f"There is no {PYTHON}. Run scripts/test, or scripts/install-transformers5."
    # The same tests and the same seq2onnx as here, whichever checkout the environment was installed from.
    paths = [Path(__file__).parents[2], Path(seq2onnx.__file__).parents[1]]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([PYTHON, "-m", __name__], env=environment, **pipes)
    atexit.register(process.communicate)
    return process


def _serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a function prints must not mix with the replies
    while sys.stdin.buffer.peek(1):
        request = pickle.load(sys.stdin.buffer)
        try:
            function, arguments, keywords = pickle.loads(request)
            reply = pickle.dumps((function(*arguments, **keywords), None))
        except Exception:
            reply = pickle.dumps((None, traceback.format_exc()))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    _serve()
