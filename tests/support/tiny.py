"""Tiny checkpoints and their exports, made once per test process. Only read them."""

import os
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

import seq2onnx
from tests.support.checkpoints import make_checkpoint


@cache
def checkpoint(family, **config):
    root = tempfile.mkdtemp(dir=os.environ["SEQ2ONNX_TEST_FOLDER"])
    return make_checkpoint(Path(root, family), family, **config)


@cache
def export(family, precisions=("fp32", "int8"), **config):
    source = checkpoint(family, **config)
    folder = source.with_name("-".join(precisions))
    seq2onnx.export(source, folder, list(precisions))
    return folder


def random_ids(seed, *lengths):
    random = np.random.default_rng(seed)
    return [random.integers(5, 60, length).tolist() for length in lengths]
