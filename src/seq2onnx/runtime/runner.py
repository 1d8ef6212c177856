"""The stages from an input to its result: tokenize, decode, detokenize. Any thread may call them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from seq2onnx.errors import InputError
from seq2onnx.options import GenerationOptions
from seq2onnx.results import Hypothesis, Result
from seq2onnx.runtime.decoding.pool import Pool
from seq2onnx.runtime.decoding.request import DecodingSettings, Output, Request
from seq2onnx.runtime.decoding.scheduler import Scheduler
from seq2onnx.runtime.inputs import InputTokenizer
from seq2onnx.runtime.protocol import Engine

if TYPE_CHECKING:
    from seq2onnx.tokenizer import Tokenizer

OnDone = Callable[[int, int], None]  # done, total

_TOKENIZED_AT_ONCE = 512


@dataclass(eq=False, slots=True)
class RequestGroup:
    """One input: a single request, or one for each of its sentences or of its many samples."""

    requests: list[Request]
    options: GenerationOptions
    join: Callable[[list[str]], str] | None = None  # puts the sentences' outputs back into paragraphs

    @property
    def finished(self) -> bool:
        return all(request.outputs is not None for request in self.requests)

    @property
    def input_tokens(self) -> int:
        return sum(len(request.source) for request in self.requests if not request.copy)


class Runner:
    def __init__(self, engine: Engine, tokenizer: Tokenizer, defaults: GenerationOptions) -> None:
        self.engine = engine
        self.tokenizer = tokenizer
        self.defaults = defaults

    def settings(self, overrides: Mapping[str, Any] | GenerationOptions) -> DecodingSettings:
        """A caller's options over the model's defaults, or complete options, checked against the model."""
        options = overrides if isinstance(overrides, GenerationOptions) else self.defaults.merge(overrides)
        options = self.tokenizer.apply_target_language(options)
        prefix = self.tokenizer.encode_prefix(options.target_prefix) if options.target_prefix else []
        return DecodingSettings(options, self.engine.limits, prefix)

    def sources(self, options: GenerationOptions) -> InputTokenizer:
        limits, tokenizer = self.engine.limits, self.tokenizer
        return InputTokenizer(
            "input",
            lambda texts: tokenizer.encode(texts, options.src_lang, options.tgt_lang),
            tokenizer.truncate,
            limits.source_vocabulary,
            limits.source_length,
            options,
            options.prefix,
        )

    def group(self, item: object, settings: DecodingSettings) -> RequestGroup:
        group = next(self.groups([item], settings))
        if isinstance(group, InputError):
            raise group
        return group

    def groups(
        self, inputs: Sequence[object], settings: DecodingSettings, skip_blank: bool = False
    ) -> Iterator[RequestGroup | InputError]:
        """A group for each input, or what is wrong with that input.

        A model makes something up for a blank text, so with `skip_blank` that gets no request.
        """
        tokenizer, options = self.sources(settings.options), settings.options
        for start in range(0, len(inputs), _TOKENIZED_AT_ONCE):
            part = inputs[start : start + _TOKENIZED_AT_ONCE]
            rows = tokenizer.tokenize([] if options.split_sentences else part)
            for item, ids in zip_longest(part, rows):
                if skip_blank and isinstance(item, str) and not item.strip():
                    yield RequestGroup([], options)
                elif options.split_sentences:
                    yield _document_group(item, tokenizer, settings)
                else:
                    yield ids if isinstance(ids, InputError) else _group([ids], settings)

    def steps(self, groups: Sequence[RequestGroup], progress: OnDone | None = None) -> Iterator[None]:
        """Decode groups of one beam size. Progress counts inputs or sentences, and comes from any thread."""
        requests = [request for group in groups for request in group.requests]
        done, lock = 0, threading.Lock()

        def count(_: Scheduler, left: list[Request]) -> None:
            nonlocal done
            if progress and left:
                with lock:
                    for _request in left:
                        done += 1
                        progress(done, len(requests))

        if requests:
            yield from Pool(self.engine, requests[0].settings.beam_size, count).run(requests)

    def run(self, groups: Sequence[RequestGroup], progress: OnDone | None = None) -> list[Result]:
        for _ in self.steps(groups, progress):
            pass
        return [self.result(group) for group in groups]

    def generate_each(
        self, inputs: Sequence[object], settings: DecodingSettings, progress: OnDone | None = None
    ) -> list[Result | InputError]:
        """A result for each usable input, and an error in the place of each other one."""
        groups = list(self.groups(inputs, settings, skip_blank=True))
        results = iter(self.run([group for group in groups if isinstance(group, RequestGroup)], progress))
        return [next(results) if isinstance(group, RequestGroup) else group for group in groups]

    def result(self, group: RequestGroup) -> Result:
        """The result of a finished group."""
        options = group.options
        outputs = [output for request in group.requests for output in request.outputs or ()]
        if options.do_sample and options.num_beams == 1 and group.join is None:
            outputs = _ranked_samples(outputs, options.output_scores)
        hypotheses = [Hypothesis(self.tokenizer.decode(output.token_ids), *output) for output in outputs]
        if group.join is not None:
            hypotheses = [_joined(hypotheses, group.join)]
        hypotheses = hypotheses or [Hypothesis("", [], None, "stop")] * options.num_return_sequences
        best = hypotheses[0]
        return Result(best.text, best.token_ids, best.score, best.finish_reason, hypotheses)


class TextStream:
    """A group's best output, piece by piece. A document split into sentences arrives whole."""

    def __init__(self, runner: Runner, group: RequestGroup) -> None:
        self._runner = runner
        self._group = group
        self._streamer = runner.tokenizer.streamer()
        self._seen = 0
        self._closed = False

    def read(self) -> str:
        """The text settled since the last call. Once the group has finished, all the rest."""
        group = self._group
        if self._closed:
            return ""
        self._closed = group.finished
        if group.join is not None or not group.requests:
            return self._runner.result(group).text if self._closed else ""
        tokens = group.requests[0].settled()[self._seen :]
        self._seen += len(tokens)
        text = "".join(map(self._streamer.push, tokens))
        return text + self._streamer.finish() if self._closed else text


def _group(
    sources: list[list[int]], settings: DecodingSettings, join: Callable[[list[str]], str] | None = None
) -> RequestGroup:
    requests = [Request(ids, settings, copy=copy) for ids in sources for copy in range(settings.copies)]
    return RequestGroup(requests, settings.options, join)


def _ranked_samples(samples: list[Output], with_scores: bool) -> list[Output]:
    best_first = sorted(samples, key=lambda sample: -(sample.score or 0))
    return best_first if with_scores else [sample._replace(score=None) for sample in best_first]


def _document_group(
    item: object, tokenizer: InputTokenizer, settings: DecodingSettings
) -> RequestGroup | InputError:
    from seq2onnx.tokenizer.sentences import split_document

    if not isinstance(item, str):
        return InputError("split_sentences needs text. Pass a string, or turn the option off.")
    document = split_document(item, settings.options.src_lang)
    sources = []
    for number, ids in enumerate(tokenizer.tokenize(document.sentences), 1):
        if isinstance(ids, InputError):
            return InputError(f"Sentence {number}: {ids}")
        sources.append(ids)
    return _group(sources, settings, document.join)


def _joined(parts: list[Hypothesis], join: Callable[[list[str]], str]) -> Hypothesis:
    scores = [part.score for part in parts if part.score is not None]
    return Hypothesis(
        join([part.text for part in parts]),
        [token for part in parts for token in part.token_ids],
        sum(scores) if scores else None,
        "length" if any(part.finish_reason == "length" for part in parts) else "stop",
    )
