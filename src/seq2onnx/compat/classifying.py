"""Stands in for Transformers' zero-shot-classification and text-classification pipelines."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from seq2onnx.compat.auto_model import AutoModelForSeq2SeqLM
from seq2onnx.compat.pipeline_tokenizer import HoldsTokenizer, PipelineTokenizer, as_truncation
from seq2onnx.errors import OptionError, notify
from seq2onnx.formats.classifiers import label_names
from seq2onnx.formats.json_files import Json
from seq2onnx.runtime.classification import FUNCTIONS, Head, Probabilities, ZeroShot, checked_labels
from seq2onnx.runtime.inputs import all_usable
from seq2onnx.runtime.notices import share, warn
from seq2onnx.runtime.pairs import Text
from seq2onnx.runtime.runner import Runner

_WITHOUT_EFFECT = ("batch_size", "num_workers", "padding")
_READ_AHEAD = 64  # texts of an iterator that run together


class _Classifying(HoldsTokenizer):
    """What the two pipelines share: their model, their default arguments and the kinds of input."""

    def __init__(
        self, task: str, model: AutoModelForSeq2SeqLM, tokenizer: PipelineTokenizer, arguments: Json
    ) -> None:
        self.task, self.model, self.device = task, model, model.device
        self._tokenizer, self._arguments = tokenizer, arguments
        if not model.model.runner.is_classifier:
            raise OptionError(
                f"{task} needs a classification head. For this model, use seq2onnx.load and classify."
            )
        model.config.id2label = dict(enumerate(label_names(model.model.runner.tokenizer.model_config)))

    def _each(self, inputs: Any, arguments: Json) -> Any:
        """Return the result for one input, a list of results for a list, or an iterator for an iterator."""
        if isinstance(inputs, list | tuple) or hasattr(inputs, "tolist"):
            return self._run(list(inputs), self._arguments | arguments)
        is_many = isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")
        if is_many and not isinstance(inputs, str | bytes | Mapping) and not hasattr(inputs, "columns"):
            return self._iterate(iter(inputs), arguments)
        return self._each([inputs], arguments)[0]

    def _iterate(self, inputs: Iterator[object], arguments: Json) -> Iterator[Any]:
        while part := list(islice(inputs, _READ_AHEAD)):
            yield from self._each(part, arguments)

    def _run(self, items: list[Any], given: Json) -> list[Any]:
        """Return the result for each input, in Transformers' shape."""
        raise NotImplementedError

    def _prepare(self, given: Json) -> tuple[Runner, Json]:
        """Return the model with the caller's tokenizer, and the arguments that are left as its options."""
        truncation, most = as_truncation(given.pop("truncation", False)), given.pop("max_length", None)
        if unknown := sorted(given.keys() - set(_WITHOUT_EFFECT)):
            raise OptionError(f"The {self.task} pipeline does not take {', '.join(unknown)}. Leave it out.")
        loaded = self.model.model
        runner = Runner(loaded.runner.engine, self._tokenizer.current(), loaded.defaults)
        if truncation and not most and (most := runner.tokenizer.model_max_length):
            most = int(min(most, runner.engine.limits.source_length or most))
        return runner, {"truncation": truncation, "max_input_tokens": most if truncation else None}


class ZeroShotPipeline(_Classifying):
    """A stand-in for Transformers' zero-shot-classification pipeline."""

    def __call__(self, sequences: Any, candidate_labels: Any = None, **arguments: Any) -> Any:
        """Return a dict of the `sequence`, its `labels` and their `scores`, for one text or for each."""
        labels = {} if candidate_labels is None else {"candidate_labels": candidate_labels}
        return self._each(sequences, arguments | labels)

    def _run(self, items: list[Any], given: Json) -> list[Any]:
        labels, template = given.pop("candidate_labels", None), given.pop("hypothesis_template", None)
        if isinstance(labels, str):
            labels = [label.strip() for label in labels.split(",") if label.strip()]
        multi_label = bool(given.pop("multi_label", False))
        cuts_unasked = "truncation" not in given
        runner, options = self._prepare({"truncation": True} | given)
        classifier = ZeroShot(runner, options, checked_labels(labels), template, multi_label)
        texts = _tokenize(classifier, items)
        if cuts_unasked and (cut := sum(map(classifier.is_cut, texts))):
            notify(f"{share(cut, len(texts), 'text')} had to be cut to fit the model, as in Transformers.")
        return [
            {"sequence": item, "labels": list(result), "scores": list(result.values())}
            for item, result in zip(items, _classify(classifier, texts), strict=True)
        ]


class TextClassificationPipeline(_Classifying):
    """A stand-in for Transformers' text-classification pipeline."""

    def __call__(self, inputs: Any, **arguments: Any) -> Any:
        """Return the best `label` and its `score`, or the `top_k` best, for a text or for each of many.

        A pair of texts is a dict of `text` and `text_pair`.
        """
        result = self._each(inputs, arguments)
        return [result] if isinstance(inputs, str) and "top_k" not in arguments else result

    def _run(self, items: list[Any], given: Json) -> list[Any]:
        ranks, top_k = "top_k" in given, given.pop("top_k", None)
        gives_all, function = given.pop("return_all_scores", False), given.pop("function_to_apply", None)
        if top_k is not None and (not isinstance(top_k, int) or top_k < 1):
            raise OptionError(f"top_k must be None or an integer of at least 1, not {top_k!r}.")
        head = Head(*self._prepare(given))
        head.function = str(getattr(function, "value", function or head.function)).lower()
        if head.function not in FUNCTIONS:
            raise OptionError(f"function_to_apply must be one of {', '.join(FUNCTIONS)}, not {function!r}.")
        pairs = [item if isinstance(item, Mapping) else {"text": item} for item in items]
        texts = _tokenize(head, [pair.get("text") for pair in pairs])
        for index, pair in enumerate(pairs):
            if (second := pair.get("text_pair")) is not None:
                texts[index] = head.pair(texts[index], second)
        results: list[Any] = []
        for result in _classify(head, texts):
            labels = head.labels if gives_all and not ranks else list(result)[:top_k]
            records = [{"label": label, "score": result[label]} for label in labels]
            results.append(records if ranks or gives_all else records[0])
        return results


PIPELINES = {
    "zero-shot-classification": ZeroShotPipeline,
    **dict.fromkeys(("text-classification", "sentiment-analysis"), TextClassificationPipeline),
}


def _tokenize(head: Head, items: list[Any]) -> list[Text]:
    return all_usable(head.tokenize(items, skips_blank=False), single=len(items) == 1)


def _classify(head: Head, texts: list[Text]) -> list[Probabilities]:
    warn([text.notices for text in texts])
    return head.run(texts)
