"""`seq2onnx.load`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from seq2onnx.errors import OptionError
from seq2onnx.loading.cache import cached_export
from seq2onnx.loading.exported import fetch_export, open_export
from seq2onnx.model import Model
from seq2onnx.storage.hub import locate, uses_hub
from seq2onnx.storage.location import find_location
from seq2onnx.storage.manifest import parse_precision


@uses_hub
def load(
    model: str | Path,
    precision: str | None = None,
    *,
    device: str = "cpu",
    threads: int | None = None,
    revision: str | None = None,
    tokenizer: str | Path | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> Model:
    """Load an export, ours or another tool's, or a checkpoint, which is exported into the cache on first use.

    Args:
        model: A Hub id, a folder or an ONNX file.
        precision: "fp32", "fp16", "int8" or "int4". The default is an export's first, or else fp32.
        device: "cpu" or "cuda".
        threads: How many cores to use. The default is all that the process may use.
        revision: A branch, tag or commit on the Hub.
        tokenizer: A Hub id or folder to take the tokenizer from, when the model has none. For
            another tool's export, it also supplies a missing config.
        progress: Called with a label, the work done and the total while a checkpoint is exported.
    """
    precision = None if precision is None else parse_precision(precision)
    if threads is not None and (type(threads) is not int or threads < 1):
        raise OptionError(f"threads must be a whole number of at least 1, not {threads!r}.")
    location = find_location(model, revision)
    source = location.source

    if location.kind == "foreign":
        from seq2onnx.runtime.foreign.opening import open_foreign

        return Model(*open_foreign(location, precision, device=device, threads=threads, tokenizer=tokenizer))
    if location.kind == "export":
        if tokenizer is not None:
            raise OptionError(f"{model} is an export, which has its own tokenizer. Leave out the tokenizer.")
        folder = fetch_export(source, precision)
    else:
        vocabulary = None if tokenizer is None else locate(tokenizer)
        folder = cached_export(source, revision, vocabulary, precision or "fp32", progress)
    return open_export(folder, precision, device, threads)
