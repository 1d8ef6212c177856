"""Defines the `Model` that `load` gives for a model.onnx or a text_model.onnx."""

from __future__ import annotations

from typing import Any

from tqdm.auto import tqdm

from seq2onnx.errors import OptionError
from seq2onnx.model import Model
from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.inputs import as_batch
from seq2onnx.runtime.ort.sessions import Device, SessionSettings
from seq2onnx.runtime.runner import Runner
from seq2onnx.runtime.single_file import SingleFileLocation, SingleFileRunner
from seq2onnx.sources.hub import Source


class SingleFileModel(Model):
    """A model that runs a model.onnx or text_model.onnx. It can only `generate`, not stream or score."""

    def __init__(
        self,
        file: SingleFileLocation,
        precision: str | None,
        device: str,
        threads: int,
        tokenizer: Source | None,
    ) -> None:
        label, record = file.location.label, file.record
        if precision not in (None, record.precision):
            raise OptionError(f"{label} is {record.precision}, not {precision}. Leave out the precision.")
        if tokenizer and record.with_tokenizer:
            raise OptionError(f"{label} has its tokenizer built in. Leave out the tokenizer.")
        self.reload = None
        vocabulary = None if record.with_tokenizer else file.tokenizer(tokenizer)
        self.single_file = SingleFileRunner(file, SessionSettings(threads, Device.named(device)), vocabulary)

    @property
    def runner(self) -> Runner:  # type: ignore[override]
        """Raise `OptionError`: a file that holds the whole decoding loop cannot be run step by step."""
        raise OptionError(
            f"{self.single_file.file.location.label} holds the whole decoding loop, so its only method is "
            "generate. To stream, score, serve or run a file job, name the exported folder."
        )

    @property
    def engine(self) -> str:
        """The name of the engine that runs the model, which is always ONNX Runtime."""
        return "onnxruntime"

    @property
    def defaults(self) -> GenerationOptions:
        """The generation settings that are built into the model's ONNX file."""
        return self.single_file.defaults

    def generate(self, inputs: Any, *, progress: bool = False, **options: Any) -> Any:
        """Generate a result for one input, or a list of results for a list, with the file's own search."""
        items, single = as_batch(inputs)
        with tqdm(disable=not progress, unit="input") as bar:

            def show(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            results = self.single_file.generate(items, options, show)
        self._warn_if_cut(results, self.single_file.settings(options), options)
        return results[0] if single else results
