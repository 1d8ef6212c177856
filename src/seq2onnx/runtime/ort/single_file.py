"""Running model.onnx and text_model.onnx."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from seq2onnx.errors import FolderError, InputError
from seq2onnx.runtime.ort.arrays import padded

# A failed check in the graph is a Gather node that is named for the problem.
_PROBLEM = re.compile(r"Gather node\. Name:'(\w+ .*?)' Status Message")
_OPTION_INPUTS = re.compile("max_new_tokens|num_beams|tgt_lang")  # the graph's inputs that are options


def to_bytes(texts: Sequence[str]) -> NDArray[np.uint8]:
    """UTF-8 as [batch, bytes], padded with zeros."""
    rows = [text.encode(errors="surrogatepass") for text in texts]  # which the graph refuses
    width = max(map(len, rows))
    return np.frombuffer(b"".join(row.ljust(width, b"\0") for row in rows), np.uint8).reshape(
        len(rows), width
    )


def from_bytes(rows: NDArray[np.uint8]) -> list[str]:
    return [row.tobytes().rstrip(b"\0").decode() for row in rows]


def text_feed(texts: Sequence[str], tgt_lang: str | None = None) -> dict[str, NDArray[Any]]:
    return {"text": to_bytes(texts), "tgt_lang": to_bytes([tgt_lang or ""])[0]}


def ids_feed(sources: Sequence[list[int]]) -> dict[str, NDArray[Any]]:
    ids, mask = padded(sources)
    nothing = np.zeros((0, 0), np.int64)
    return {
        "input_ids": ids,
        "attention_mask": mask,
        "decoder_input_ids": nothing,
        "decoder_attention_mask": nothing,
    }


def input_names(session: ort.InferenceSession) -> set[str]:
    return {value.name for value in (*session.get_inputs(), *session.get_overridable_initializers())}


def run(
    session: ort.InferenceSession,
    feed: dict[str, NDArray[Any]],
    max_new_tokens: int | None = None,
    num_beams: int | None = None,
) -> dict[str, NDArray[Any]]:
    """The outputs by name. Inputs that this file does not have are left out, and None is the default."""
    numbers = {"max_new_tokens": max_new_tokens, "num_beams": num_beams}
    feed = feed | {
        name: np.array([] if value is None else [value], np.int64) for name, value in numbers.items()
    }
    try:
        outputs = session.run(None, {name: feed[name] for name in input_names(session)})
    except Exception as error:  # ONNX Runtime's errors have no common base
        if problem := _PROBLEM.search(str(error)):
            cause = _OPTION_INPUTS.sub(r"`\g<0>`", problem[1])
            raise InputError.naming(f"The model refuses this input: {cause}.") from None
        raise FolderError(f"The model failed: {error}\nIf the file is damaged, export it again.") from error
    return {output.name: value for output, value in zip(session.get_outputs(), outputs, strict=True)}


def without_padding(sequence: list[int], end_tokens: Sequence[int]) -> list[int]:
    """A row of `sequences`, from its start token to its end token."""
    ends = (length for length, token in enumerate(sequence[1:], 2) if token in end_tokens)
    return sequence[: next(ends, len(sequence))]
