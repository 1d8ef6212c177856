"""Gives the probability of each label for a text, from a generative model or from a classification head."""

from __future__ import annotations

import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from seq2onnx.errors import InputError, OptionError
from seq2onnx.formats.classifiers import entailment_index, label_names
from seq2onnx.options import GenerationOptions
from seq2onnx.options.generation import SCORE_OPTIONS
from seq2onnx.runtime.decoding.scores import refuse_nan
from seq2onnx.runtime.decoding.scoring import score_targets
from seq2onnx.runtime.inputs import InputTokenizer, all_usable, is_blank, is_missing
from seq2onnx.runtime.notices import missing_target_language
from seq2onnx.runtime.ort.arrays import sources_within
from seq2onnx.runtime.pairs import Text, in_turns
from seq2onnx.runtime.protocol import ClassifierEngine
from seq2onnx.runtime.runner import OnDone, Runner
from seq2onnx.runtime.steering.choices import Choices

Scores = NDArray[np.float64]  # [texts, labels]
Probabilities = dict[str, float]

# From scores to probabilities, under Transformers' names. A regression's outputs are left as they are.
FUNCTIONS: dict[str, Callable[[Scores], Scores]] = {
    "softmax": lambda scores: np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)),
    "sigmoid": lambda scores: np.exp(-np.logaddexp(0, -scores)),
    "none": lambda scores: scores,
}
_TEMPLATE = "This example is {}."
_BATCH_TOKENS = 512  # a larger batch is no faster on a CPU


def classifier_for(
    runner: Runner,
    labels: Iterable[str] | None = None,
    hypothesis_template: str | None = None,
    multi_label: bool = False,
    **options: Any,
) -> Classifier:
    """Check the arguments of `Model.classify`, and return the kind of classifier that suits the model."""
    config = runner.tokenizer.model_config
    taken = [name for name in SCORE_OPTIONS if name != "tgt_lang" or not runner.is_classifier]
    if unused := sorted(options.keys() - set(taken)):
        listed = ", ".join(f"`{name}`" for name in taken)
        raise OptionError.naming(f"classify does not use {{}} with this model. It takes {listed}.", unused[0])
    if not isinstance(multi_label, bool):
        raise OptionError.naming("`multi_label` must be True or False, not {!r}.", multi_label)
    if runner.is_classifier and (labels is not None or entailment_index(config) is not None):
        return ZeroShot(runner, options, checked_labels(labels), hypothesis_template, multi_label)
    if hypothesis_template is not None or multi_label:
        raise OptionError.naming(
            "`hypothesis_template` and `multi_label` need a model with an NLI head, such as "
            "facebook/bart-large-mnli. Leave them out."
        )
    if runner.is_classifier:
        return Head(runner, options)
    return Generative(runner, options, checked_labels(labels))


def checked_labels(labels: object) -> list[str]:
    """Return a caller's labels as a list, and refuse them unless they are different strings."""
    if labels is not None and (isinstance(labels, str) or not isinstance(labels, Iterable)):
        raise OptionError.naming("`labels` must be a list of strings, not {!r}.", labels)
    listed = [] if labels is None else list(labels)
    if not listed:
        raise OptionError.naming("There are no labels. Name the ones to choose from with `labels`.")
    for label in listed:
        if not isinstance(label, str) or is_blank(label):
            raise OptionError.naming("`labels` has {!r}. A label must be a string with some text.", label)
    if repeated := [label for label, count in Counter(listed).items() if count > 1]:
        raise OptionError.naming("The label {!r} is given twice. Drop one from `labels`.", repeated[0])
    return list(map(str, listed))


class Classifier:
    """Classifies texts with one model and one set of labels. Any thread may use it."""

    function = "softmax"  # a key of FUNCTIONS

    def __init__(self, runner: Runner, options: GenerationOptions, labels: list[str]) -> None:
        self.labels, self._runner, self._options = labels, runner, options
        self._inputs = InputTokenizer(runner.tokenizer, runner.engine.limits, options, can_split=False)

    def tokenize(self, inputs: Sequence[object], skips_blank: bool = True) -> list[Text | InputError]:
        """Return each input as token ids, or the error that says what is wrong with it."""
        texts: list[Text | InputError] = []
        for item, ids in zip(inputs, self._inputs.tokenize(inputs), strict=True):
            if skips_blank and (is_missing(item) or is_blank(item)):
                texts.append(Text([], 0, []))
                continue
            try:
                texts.append(ids if isinstance(ids, InputError) else self._text(item, ids))
            except InputError as error:
                texts.append(error)
        return texts

    def run(self, texts: Sequence[Text], progress: OnDone | None = None) -> list[Probabilities]:
        """Return each text's labels with their probabilities, likeliest first. A blank text has none."""
        results: list[Probabilities] = [{} for _ in texts]
        done = 0
        for turn in in_turns(texts):
            if filled := [index for index in turn if texts[index].source]:
                rows = FUNCTIONS[self.function](self._scores([texts[index].source for index in filled]))
                for index, row in zip(filled, rows.tolist(), strict=True):
                    labelled = zip(self.labels, row, strict=True)
                    results[index] = dict(sorted(labelled, key=lambda each: -each[1]))
            if progress and turn:
                progress(done := done + len(turn), len(texts))
        return results

    def _text(self, item: object, ids: list[int]) -> Text:
        """Describe an input that has been tokenized, or raise if the model cannot take it."""
        raise NotImplementedError

    def _scores(self, sources: list[list[int]]) -> Scores:
        """Return the score of each label for each source, before `function`."""
        raise NotImplementedError


class Generative(Classifier):
    """Scores each label as a generative model's whole output, with one encoder pass for each text."""

    def __init__(self, runner: Runner, given: Mapping[str, Any], labels: list[str]) -> None:
        settings = runner.prepare(runner.defaults.merge(given), given)
        super().__init__(runner, settings.options, labels)
        self._start = settings.prompt[0]
        Choices(runner.tokenizer, labels, (), self._options.eos_token_id, "label")  # refuses a bad one
        whole = self._options.merge({"truncation": False, "max_input_tokens": None})
        targets = InputTokenizer(runner.tokenizer, runner.engine.limits, whole, target=True)
        self._targets = all_usable(targets.tokenize(labels), single=False, noun="Label")

    def _text(self, item: object, ids: list[int]) -> Text:
        return Text(ids, len(ids) + sum(map(len, self._targets)), self._inputs.notices(item, ids))

    def _scores(self, sources: list[list[int]]) -> Scores:
        repeated = [source for source in sources for _ in self._targets]
        rows = score_targets(self._runner.engine, repeated, self._targets * len(sources), self._start)
        return np.array([sum(row) for row in rows]).reshape(len(sources), -1)


class Head(Classifier):
    """Gives the labels that a classification head was trained on."""

    def __init__(self, runner: Runner, given: Mapping[str, Any]) -> None:
        config = runner.tokenizer.model_config
        super().__init__(runner, runner.defaults.merge(given), label_names(config))
        self._limit = self._inputs.limit
        self._join = partial(runner.tokenizer.join_pair, src_lang=self._options.src_lang)
        if config.get("problem_type") == "regression":
            self.function = "none"
        elif config.get("problem_type") == "multi_label_classification" or len(self.labels) == 1:
            self.function = "sigmoid"

    def pair(self, first: Text, second: str) -> Text:
        """Make one input of two texts, such as a premise and a hypothesis."""
        ids = self._bare_ids(second)
        joined = self._fitted(first.source, ids)
        return Text(joined, len(joined), first.notices + self._text(second, ids).notices)

    def _bare_ids(self, text: str) -> list[int]:
        ids = self._runner.tokenizer.split(text, target=False)
        if max(ids, default=0) >= self._runner.engine.limits.source_vocabulary:
            raise InputError(f"{reprlib.repr(text)} holds a token that the model lacks. Reword it.")
        return ids

    def _fitted(self, first: list[int], second: list[int]) -> list[int]:
        """Join a text to the bare ids of a second one, within the limit. Truncation cuts only the first."""
        length = len(self._join(first, second))
        if length <= self._limit or (self._options.truncation and self._leaves_room(second)):
            return self._join(
                self._runner.tokenizer.truncate(first, len(first) + self._limit - length), second
            )
        raise InputError.naming(
            f"The input has {length:,} tokens with the text after it, and at most {self._limit:,} fit. "
            "Shorten either, or cut the first with `truncation`."
        )

    def _leaves_room(self, second: list[int]) -> bool:
        (empty,) = self._runner.tokenizer.encode([""], self._options.src_lang)
        return len(self._join(empty, second)) < self._limit

    def _text(self, item: object, ids: list[int]) -> Text:
        if not isinstance(item, str):
            raise InputError("A classification head takes text, not token ids. Pass a string.")
        irrelevant = missing_target_language(self._runner.tokenizer.languages.advice)
        return Text(ids, len(ids), [each for each in self._inputs.notices(item, ids) if each != irrelevant])

    def _scores(self, sources: list[list[int]]) -> Scores:
        engine, parts, start = cast(ClassifierEngine, self._runner.engine), [], 0
        while start < len(sources):
            lengths = [len(source) for source in sources[start : start + _BATCH_TOKENS]]
            stop = start + sources_within(_BATCH_TOKENS, lengths, lambda length: length)
            parts.append(engine.classify(sources[start:stop]))
            start = stop
        refuse_nan(logits := np.concatenate(parts))
        return logits.astype(np.float64)


class ZeroShot(Head):
    """Scores each label by how far an NLI head finds that the text entails a hypothesis about it."""

    def __init__(
        self, runner: Runner, given: Mapping[str, Any], labels: list[str], template: object, multi_label: bool
    ) -> None:
        super().__init__(runner, given)
        if (entailment := entailment_index(runner.tokenizer.model_config)) is None:
            raise OptionError.naming(
                "This model has its own labels ({}), and none is entailment. Leave out `labels`, or for an "
                "NLI head name its outputs in config.json's id2label.",
                ", ".join(self.labels),
            )
        template = _TEMPLATE if template is None else template
        if not isinstance(template, str) or "{}" not in template:
            message = "`hypothesis_template` is {!r}, with no {} for the label. Write one such as {!r}."
            raise OptionError.naming(message, template, "{}", _TEMPLATE)
        hypotheses = [template.replace("{}", label) for label in labels]
        for texts, noun in (labels, "label"), (hypotheses, "hypothesis"):
            Choices(runner.tokenizer, texts, (), self._options.eos_token_id, noun)  # refuses a bad one
        self._hypotheses = list(map(self._bare_ids, hypotheses))
        if not self._leaves_room(max(self._hypotheses, key=len)):
            raise OptionError.naming(
                "A hypothesis fills the input's {:,} tokens. Shorten the label or `hypothesis_template`.",
                self._limit,
            )
        # As in Transformers, a lone label is weighed against its contradiction.
        self.labels, self.function = labels, "sigmoid" if multi_label or len(labels) == 1 else "softmax"
        self._entailment = entailment

    def is_cut(self, text: Text) -> bool:
        """Tell whether a text loses tokens to make room for a hypothesis."""
        return len(self._join(text.source, max(self._hypotheses, key=len))) > self._limit

    def _text(self, item: object, ids: list[int]) -> Text:
        return super()._text(item, ids)._replace(tokens=sum(map(len, self._pairs([ids]))))

    def _pairs(self, sources: list[list[int]]) -> list[list[int]]:
        return [self._fitted(source, hypothesis) for source in sources for hypothesis in self._hypotheses]

    def _scores(self, sources: list[list[int]]) -> Scores:
        logits = super()._scores(self._pairs(sources))
        scores: Scores = logits[:, self._entailment]
        if self.function == "sigmoid":
            scores = scores - logits[:, -1 if self._entailment == 0 else 0]
        return scores.reshape(len(sources), -1)
