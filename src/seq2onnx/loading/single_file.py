"""Defines the `Model` that `load` gives for a model.onnx or a text_model.onnx."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from threading import Event
from typing import Any

from tqdm.auto import tqdm

from seq2onnx.errors import InputError, OptionError
from seq2onnx.model import Model
from seq2onnx.options import GenerationOptions
from seq2onnx.results import Result
from seq2onnx.runtime import calls
from seq2onnx.runtime.inputs import as_batch, as_iterator, at_index
from seq2onnx.runtime.ort.sessions import Device, SessionSettings
from seq2onnx.runtime.runner import OnDone, Runner
from seq2onnx.runtime.single_file import SingleFileLocation, SingleFileRunner
from seq2onnx.sources.hub import Source


class SingleFileModel(Model):
    """A model that runs a model.onnx or text_model.onnx. It generates, but cannot stream or score."""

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
            f"{self.single_file.file.location.label} holds the whole decoding loop, so it can only generate "
            "whole outputs. To stream, score, serve or run a file job, name the exported folder."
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
        with tqdm(disable=not progress, unit="input") as bar:

            def show(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            return self._generate(*as_batch(inputs), options, show)

    async def agenerate(self, inputs: Any, **options: Any) -> Any:
        """Run `generate` on another thread. Cancelling it stops the work after the file's current batch."""
        is_over = Event()

        def check(done: int, total: int) -> None:
            if is_over.is_set():
                raise CancelledError

        try:
            return await calls.in_thread(lambda: self._generate(*as_batch(inputs), options, check))
        finally:
            is_over.set()

    def generate_iter(self, inputs: Iterable[Any], **options: Any) -> Generator[Result, None, None]:
        """Yield a result for each input, in order, generating for one window of inputs at a time."""
        self.single_file.settings(options)  # refuses a bad option at once
        return self._in_order(calls.read_ahead(as_iterator(inputs)), options)

    def _in_order(
        self, windows: Iterator[list[object]], options: dict[str, Any]
    ) -> Generator[Result, None, None]:
        index = 0
        for items in windows:
            try:
                results = self._generate(items, False, options)
            except InputError:  # the results before the bad input are still due
                results = (self._generate([item], True, options) for item in items)
            try:
                for result in results:
                    yield result
                    index += 1
            except InputError as error:
                raise at_index(index, error) from None

    def _generate(
        self, items: list[object], single: bool, options: dict[str, Any], progress: OnDone | None = None
    ) -> Any:
        results = self.single_file.generate(items, options, progress)
        self._warn_if_cut(results, self.single_file.settings(options), options)
        return results[0] if single else results
