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
from types import SimpleNamespace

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
    options = {"dtype": torch.float32, "use_kernels": False, "attn_implementation": "eager"}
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


class Model:
    """Stands here for a model that only Transformers 5 has."""

    def __init__(self, folder):
        self._folder = folder
        self.config, self.generation_config = call(_configs, folder)

    def __call__(self, *arguments, **keywords):
        return call(_run, self._folder, "forward", arguments, keywords)

    def generate(self, *arguments, **keywords):
        return call(_run, self._folder, "generate", arguments, keywords)


class _Output(dict):
    def __getattr__(self, name):
        return self[name] if name in self else super().__getattribute__(name)


_loaded = cache(load)


def _configs(folder):
    model = _loaded(folder)
    return [SimpleNamespace(**config.to_dict()) for config in (model.config, model.generation_config)]


def _run(folder, method, arguments, keywords):
    import torch

    with torch.no_grad():
        output = getattr(_loaded(folder), method)(*arguments, **keywords)
    if isinstance(output, torch.Tensor):
        return output
    names = ("logits", "sequences", "sequences_scores")
    return _Output({name: output[name] for name in names if name in output})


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
