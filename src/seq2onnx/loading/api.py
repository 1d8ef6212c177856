"""Defines `seq2onnx.load`, and `ModelChoice`, which holds its arguments as one value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from seq2onnx.errors import FolderError, OptionError
from seq2onnx.formats.manifest import PRECISIONS, parse_precision
from seq2onnx.loading.cache import cached_export
from seq2onnx.loading.exported import fetch_export, open_export
from seq2onnx.loading.fingerprint import is_same_model, model_fingerprint
from seq2onnx.loading.trimmed import check_numbering
from seq2onnx.model import Model
from seq2onnx.runtime.cores import check_threads, thread_count
from seq2onnx.runtime.devices import precision_on
from seq2onnx.runtime.engines import parse_engine
from seq2onnx.sources.hub import locate
from seq2onnx.sources.location import find_location


def load(
    model: str | Path,
    precision: str | None = None,
    *,
    device: str = "cpu",
    engine: str | None = None,
    threads: int | None = None,
    revision: str | None = None,
    tokenizer: str | Path | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> Model:
    """Load an export, ours or another tool's, or a checkpoint, which is exported into the cache on first use.

    Args:
        model: A Hub id, a folder, an ONNX file or an Argos package.
        precision: "fp32", "fp16", "int8" or "int4". The default is an export's first that the device
            runs, or else fp32.
        device: "cpu", "cuda" or "cuda:N".
        engine: "native" or "onnxruntime". The default is the fastest that works.
        threads: How many cores to use. The default is the physical cores that the process may use.
        revision: A branch, tag or commit on the Hub.
        tokenizer: A Hub id or folder to take the tokenizer from, when the model has none. For
            another tool's export, it also supplies a missing config.
        progress: Called with a label, the work done and the total while a checkpoint is exported.
    """
    precision = None if precision is None else parse_precision(precision)
    check_threads(threads)
    engine, location = parse_engine(engine), find_location(model, revision)
    source = location.source

    if location.kind == "foreign":
        from seq2onnx.loading.single_file import SingleFileModel
        from seq2onnx.runtime.foreign.opening import open_foreign
        from seq2onnx.runtime.single_file import SingleFileLocation

        file = SingleFileLocation.at(location)
        if engine == "native":
            cause = f"{model} holds the whole decoding loop" if file else f"Another tool exported {model}"
            raise OptionError(
                f"{cause}, so only ONNX Runtime can run it. "
                "For the native engine, load or export its checkpoint."
            )
        cores, supplier = thread_count(threads), None if tokenizer is None else locate(tokenizer)
        if supplier:
            check_numbering(source, supplier)
        if file:
            loaded: Model = SingleFileModel(file, precision, device, cores, supplier)
        else:
            opened = open_foreign(location, precision, device=device, threads=cores, supplier=supplier)
            loaded = Model(*opened)
    elif location.kind == "export":
        if tokenizer is not None:
            raise OptionError(f"{model} is an export, which has its own tokenizer. Leave out the tokenizer.")
        precision = precision_on(device, precision, source.manifest().precisions)
        loaded = open_export(fetch_export(source, precision), precision, device, threads, engine)
    else:
        vocabulary = None if tokenizer is None else locate(tokenizer)
        chosen = precision_on(device, precision, PRECISIONS)
        folder = cached_export(source, revision, vocabulary, chosen, progress)
        loaded = open_export(folder, precision, device, threads, engine)

    choice = ModelChoice(model, precision, device, threads, revision, tokenizer, engine).with_absolute_paths()
    loaded.reload = partial(_load_again, model_fingerprint(location, precision, tokenizer), **vars(choice))
    return loaded


@dataclass(frozen=True)
class ModelChoice:
    """The arguments of `load` as one value, which can be fingerprinted or sent to another machine."""

    model: str | Path
    precision: str | None = None
    device: str = "cpu"
    threads: int | None = None
    revision: str | None = None
    tokenizer: str | Path | None = None
    engine: str | None = None

    def load(self, progress: Callable[[str, int, int], None] | None = None) -> Model:
        """Load the chosen model."""
        return load(**vars(self), progress=progress)

    def with_absolute_paths(self) -> ModelChoice:
        """Return these arguments of `load` with the local model and tokenizer paths made absolute."""
        tokenizer = self.tokenizer and absolute_name(self.tokenizer)
        return replace(self, model=absolute_name(self.model), tokenizer=tokenizer)

    def fingerprint(self) -> str:
        """Return the chosen model's fingerprint, without loading the model."""
        precision = self.precision and parse_precision(self.precision)
        location = find_location(self.model, self.revision)
        if location.kind == "export":
            precision = precision_on(self.device, precision, location.source.manifest().precisions)
        return model_fingerprint(location, precision, self.tokenizer)


def absolute_name(name: str | Path) -> str:
    """Return a name for a model that means the same in any working directory. A Hub id stays as it is."""
    return str(Path(name).resolve() if Path(name).exists() else name)


def _load_again(fingerprint: str, **arguments: Any) -> Model:
    """Load a pickled model. Pickles name this function, so it must keep its name, module and arguments."""
    location = find_location(arguments["model"], arguments["revision"])
    current = model_fingerprint(location, arguments["precision"], arguments["tokenizer"])
    if not is_same_model(fingerprint, current):
        raise FolderError(
            f"{arguments['model']} has changed since the pickled model was loaded from it. "
            "Put the earlier files back, or call seq2onnx.load for the new ones."
        )
    return load(**arguments)
