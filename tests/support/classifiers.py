"""Tiny random checkpoints with a classification head, and their exports. Only read them."""

import os
import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers

import seq2onnx
from tests.support import tiny

NLI = ("contradiction", "neutral", "entailment")
MOODS = ("sad", "calm", "glad", "cross")


@cache
def checkpoint(family="bart", labels=NLI, **config):
    folder = Path(tempfile.mkdtemp(dir=os.environ["SEQ2ONNX_TEST_FOLDER"]), family)
    names = {"id2label": dict(enumerate(labels)), "label2id": {name: at for at, name in enumerate(labels)}}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        tiny.checkpoint(family), **names, **config
    )
    generator = torch.Generator().manual_seed(0)
    for weight in model.classification_head.parameters():
        weight.data.normal_(0, 0.25, generator=generator)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tiny.checkpoint(family)).save_pretrained(folder)
    return folder


@cache
def export(family="bart", labels=NLI, precisions=("fp32",), **config):
    source = checkpoint(family, labels, **config)
    return seq2onnx.export(source, source.with_name("-".join(precisions)), list(precisions))


@cache
def reference(task, family="bart", labels=NLI, **config):
    return transformers.pipeline(task, model=str(checkpoint(family, labels, **config)), device="cpu")
