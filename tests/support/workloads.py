"""A tiny model and inputs for it, shared by the tests of file jobs, the server and Ray."""

import os
import random
from pathlib import Path

from filelock import FileLock

WORDS = ["the", "small", "old", "house", "is", "red", "häuser", "cat", "dog", "we", "see", "a", "big", "tree"]


def tiny_export():
    """Made once for the whole run: only read it."""
    folder = Path(os.environ["SEQ2ONNX_TEST_FOLDER"], "workloads")
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            import seq2onnx
            from tests.support.checkpoints import make_checkpoint

            seq2onnx.export(make_checkpoint(folder.with_name("workloads-checkpoint")), folder)
    return folder


def sentences(count, seed=0):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=generator.randint(2, 7))) for _ in range(count)]
