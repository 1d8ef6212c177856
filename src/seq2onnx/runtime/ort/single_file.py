"""Feeds model.onnx and text_model.onnx in ONNX Runtime, and reads their outputs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from seq2onnx.errors import FolderError, InputError
from seq2onnx.runtime.ort.arrays import padded

# A failed check in the graph is a Gather node that is named for the problem.
_PROBLEM = re.compile(r"Gather node\. Name:'(\w+ .*?)' Status Message")
_OPTION_INPUTS = re.compile("max_new_tokens|num_beams|tgt_lang")  # the graph's inputs that are options


class Answer(NamedTuple):
    """The output that model.onnx or text_model.onnx generated for one input."""

    source: list[int]
    tokens: list[int]  # from the start token to the end token
    score: float
    text: str  # empty if the file has no tokenizer


def to_bytes(texts: Sequence[str]) -> NDArray[np.uint8]:
    """Encode texts as a matrix of UTF-8 bytes, with one row for each text, padded with zeros."""
    rows = [text.encode(errors="surrogatepass") for text in texts]  # which the graph refuses
    width = max(map(len, rows))
    content = b"".join(row.ljust(width, b"\0") for row in rows)
    return np.frombuffer(content, np.uint8).reshape(len(rows), width)


def from_bytes(rows: NDArray[np.uint8]) -> list[str]:
    """Decode a matrix of UTF-8 bytes, padded with zeros, into one text for each row."""
    return [row.tobytes().rstrip(b"\0").decode() for row in rows]


def text_feed(texts: Sequence[str], tgt_lang: str | None = None) -> dict[str, NDArray[Any]]:
    """Build the inputs of text_model.onnx for a batch of texts."""
    return {"text": to_bytes(texts), "tgt_lang": to_bytes([tgt_lang or ""])[0]}


def ids_feed(sources: Sequence[list[int]]) -> dict[str, NDArray[Any]]:
    """Build the inputs of model.onnx for a batch of token ids, with no forced start of the output."""
    ids, mask = padded(sources)
    no_prefix = dict.fromkeys(("decoder_input_ids", "decoder_attention_mask"), np.zeros((0, 0), np.int64))
    return {"input_ids": ids, "attention_mask": mask, **no_prefix}


def input_names(session: ort.InferenceSession) -> set[str]:
    """Return the names of a graph's inputs, both required and optional."""
    return {value.name for value in (*session.get_inputs(), *session.get_overridable_initializers())}


def run(
    session: ort.InferenceSession,
    feed: dict[str, NDArray[Any]],
    max_new_tokens: int | None = None,
    num_beams: int | None = None,
) -> dict[str, NDArray[Any]]:
    """Run model.onnx or text_model.onnx once, and return its outputs by name.

    Inputs that this file does not have are left out, and None stands for the file's own default.
    """
    for name, value in {"max_new_tokens": max_new_tokens, "num_beams": num_beams}.items():
        feed = feed | {name: np.array([] if value is None else [value], np.int64)}
    try:
        outputs = session.run(None, {name: feed[name] for name in input_names(session)})
    except Exception as error:  # ONNX Runtime's errors have no common base
        if problem := _PROBLEM.search(str(error)):
            cause = _OPTION_INPUTS.sub(r"`\g<0>`", problem[1])
            raise InputError.naming(f"The model refuses this input: {cause}.") from None
        raise FolderError(f"The model failed: {error}\nIf the file is damaged, export it again.") from error
    return {output.name: value for output, value in zip(session.get_outputs(), outputs, strict=True)}


def read_answers(
    outputs: dict[str, NDArray[Any]], end_tokens: Sequence[int], sources: Sequence[list[int]]
) -> list[Answer]:
    """Split the batched outputs of model.onnx or text_model.onnx into one result for each source."""
    rows = [without_padding(row, end_tokens) for row in outputs["sequences"].tolist()]
    texts = from_bytes(outputs["output"]) if "output" in outputs else [""] * len(rows)
    return [Answer(*fields) for fields in zip(sources, rows, outputs["scores"].tolist(), texts, strict=True)]


def without_padding(sequence: list[int], end_tokens: Sequence[int]) -> list[int]:
    """Cut a generated row after its first end token. The start token is never taken for one."""
    for length, token in enumerate(sequence[1:], 2):
        if token in end_tokens:
            return sequence[:length]
    return sequence
