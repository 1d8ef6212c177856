"""Generates the output, or an error, for each text of a file job, in this process or on a Ray worker."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from json import dumps
from typing import Any, NamedTuple

from seq2onnx.errors import OptionError
from seq2onnx.model import Model
from seq2onnx.runtime.classification import Probabilities, classifier_for
from seq2onnx.runtime.groups import RequestGroup
from seq2onnx.runtime.notices import Notice
from seq2onnx.runtime.pairs import Text
from seq2onnx.runtime.runner import OnDone


class Outcome(NamedTuple):
    """The generated text for one row of a job, or the reason that there is none."""

    text: str | None  # None when there is an error
    tokens: int = 0
    finish_reason: str | None = None
    error: str | None = None
    notices: Sequence[Notice] = ()


# Turns each list of texts into a list of outcomes, in order. It may read a few lists ahead.
Backend = Callable[[Iterator[list[str]], OnDone], Iterator[list[Outcome]]]


def local_backend(model: Model, options: Mapping[str, Any]) -> Generator:
    """Make what runs a job's texts on a loaded model. A job that classifies has the option `labels`."""
    return Labeller(model, **options) if "labels" in options else Generator(model, options)


class Generator:
    """Generates from lists of texts with one model and fixed options. It is the local `Backend`."""

    def __init__(self, model: Model, options: Mapping[str, Any]) -> None:
        if (options.get("num_return_sequences") or 1) > 1:
            raise OptionError.naming("Each row gets one result. Leave out `num_return_sequences`.")
        self._runner = model.runner
        self._settings = model.runner.settings(options)
        # An unknown source language would otherwise be found only once the output has been opened.
        self._runner.sources(self._settings.options).tokenize(["a"])

    def __call__(self, chunks: Iterator[list[str]], progress: OnDone) -> Iterator[list[Outcome]]:
        return (self.generate(texts, progress) for texts in chunks)

    def generate(self, texts: Sequence[object], progress: OnDone | None = None) -> list[Outcome]:
        """Return each input text's generated output, or its error. A blank text gives an empty output."""
        [groups] = self._runner.batches([texts], self._settings)
        self._runner.decode(groups, progress)
        return list(map(self._outcome, groups))

    def _outcome(self, group: RequestGroup) -> Outcome:
        if group.error:
            return Outcome(None, error=str(group.error))
        if not group.requests and not group.masked and group.options.format == "text":
            return Outcome("")
        result, notices = self._runner.result(group), group.notices + self._runner.output_notices(group)
        return Outcome(result.text, len(result.token_ids), result.finish_reason, notices=notices)


class Labeller(Generator):
    """Gives each text its likeliest label, in place of generated text.

    With `json`, and where the labels do not exclude each other, it gives all the probabilities as JSON.
    """

    def __init__(self, model: Model, json: bool = False, **arguments: Any) -> None:
        self._classifier = classifier_for(model.runner, **arguments)
        self._gives_all = json or self._classifier.function != "softmax"

    def generate(self, texts: Sequence[object], progress: OnDone | None = None) -> list[Outcome]:
        """Return each input text's label, or its error. A blank text gives an empty label."""
        tokenized = self._classifier.tokenize(texts)
        results = iter(self._classifier.run([text for text in tokenized if isinstance(text, Text)], progress))
        return [
            Outcome(self._written(next(results)), text.tokens, notices=text.notices)
            if isinstance(text, Text)
            else Outcome(None, error=str(text))
            for text in tokenized
        ]

    def _written(self, result: Probabilities) -> str:
        return dumps(result, ensure_ascii=False) if result and self._gives_all else next(iter(result), "")
