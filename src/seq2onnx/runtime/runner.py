"""Runs the stages from an input to its result: tokenize, decode and detokenize."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, cast

from seq2onnx.caching import cached_property
from seq2onnx.errors import InputError, OptionError, notify
from seq2onnx.options import GenerationOptions
from seq2onnx.options.generation import convert
from seq2onnx.options.tasks import language_pair, task_preset
from seq2onnx.results import Hypothesis, Result
from seq2onnx.runtime import calls, notices
from seq2onnx.runtime.batcher import Batcher
from seq2onnx.runtime.decoding.callbacks import Callbacks
from seq2onnx.runtime.decoding.pool import Pool
from seq2onnx.runtime.decoding.request import Output, Request
from seq2onnx.runtime.decoding.scheduler import Scheduler
from seq2onnx.runtime.decoding.settings import DecodingSettings
from seq2onnx.runtime.decoding.stopping import StopStrings
from seq2onnx.runtime.groups import GroupBuilder, RequestGroup, constraints_for
from seq2onnx.runtime.inputs import InputTokenizer, all_usable, is_missing
from seq2onnx.runtime.notices import Notice
from seq2onnx.runtime.protocol import ClassifierEngine, Engine
from seq2onnx.runtime.steering.choices import Choices
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.tokenizer.tokenizer import LONE_MESSAGE

if TYPE_CHECKING:
    from seq2onnx.documents.segments import Document, Translations
    from seq2onnx.runtime.alignment.aligner import ModelAligner
    from seq2onnx.runtime.documents import DocumentBuilder, DocumentGroup
    from seq2onnx.tokenizer.chat import Message

OnDone = Callable[[int, int], None]  # done, total


class Runner:
    """A model's stages, one by one, for programs in this package that schedule their own work.

    `Model.generate` calls them in order: `settings`, `groups`, `decode` and `result`. File jobs, the server
    and the stand-ins for Transformers' classes call them apart. Any thread may do so.
    """

    def __init__(self, engine: Engine, tokenizer: Tokenizer, defaults: GenerationOptions) -> None:
        self.engine = engine
        self.is_classifier = isinstance(engine, ClassifierEngine)
        self.tokenizer = tokenizer
        self.defaults = defaults
        self.batcher = Batcher(engine)
        self._text_of = lru_cache(1 << 14)(partial(_token_text, tokenizer))
        self._spelled_choices = lru_cache(4)(partial(Choices, tokenizer))

    @cached_property
    def aligner(self) -> ModelAligner:
        """What aligns this model's words. Asking for it is an error if the engine cannot give attention."""
        from seq2onnx.runtime.alignment.aligner import ModelAligner  # its patterns are slow to compile

        if not self.engine.limits.attention_heads:
            raise OptionError(
                "Word alignments need attention weights, which only the native engine gives. Run a folder "
                'that this release of seq2onnx exported, on "cpu", with the engine "native".'
            )
        return ModelAligner(self.engine, self.tokenizer)

    def settings(self, overrides: Mapping[str, Any], callbacks: Callbacks | None = None) -> DecodingSettings:
        """Merge a caller's options with the model's defaults, and prepare them for decoding."""
        return self.prepare(self.merge(overrides), overrides, callbacks)

    def merge(
        self, overrides: Mapping[str, Any], defaults: GenerationOptions | None = None
    ) -> GenerationOptions:
        """Put a caller's options over the preset of the task that they name, and that over the defaults."""
        defaults = defaults or self.defaults
        if (task := convert("task", overrides.get("task"))) is not None:
            languages = language_pair(task) if self.tokenizer.has_language_codes else {}
            defaults = defaults.merge(task_preset(task, self.tokenizer.model_config) | languages)
        return defaults.merge(overrides)

    def prepare(
        self,
        options: GenerationOptions,
        given: Collection[str],
        callbacks: Callbacks | None = None,
        prompt: Sequence[int] = (),
    ) -> DecodingSettings:
        """Prepare complete options for decoding. `given` names those that the caller chose.

        `prompt` is all the decoder's first tokens, in place of the start token and what would follow it.
        """
        if self.is_classifier:
            raise OptionError("This model has a classification head, and generates no text. Use classify.")
        if options.format != "icu" or self.tokenizer.languages.names_target:  # plurals need no model's code
            options = self.tokenizer.apply_target_language(options, given)
        prefix = self.tokenizer.encode_prefix(options.target_prefix) if options.target_prefix else []
        if prompt:
            prefix = list(prompt[1:])
            forced = None if prefix else options.forced_bos_token_id
            options = replace(options, decoder_start_token_id=prompt[0], forced_bos_token_id=forced)
        choices = self._choices(options).trie if options.choices else None
        stops = (
            StopStrings(options.stop_strings, self.tokenizer.decode_ending) if options.stop_strings else None
        )
        settings = DecodingSettings(
            options,
            self.engine.limits,
            prefix,
            choices=choices,
            stop_strings=stops,
            callbacks=callbacks,
            text_of=self._text_of,
        )
        constraints_for(self.tokenizer, settings)  # refuses those that no input could meet
        if options.alignments:
            _ = self.aligner  # refuses an engine that cannot align
        return settings

    def _choices(self, options: GenerationOptions) -> Choices:
        is_open = options.forced_bos_token_id is None
        opening = self.tokenizer.languages.target_frame(options.tgt_lang)[0] if is_open else []
        return self._spelled_choices(options.choices, tuple(opening), options.eos_token_id)

    def sources(self, options: GenerationOptions, chat: Sequence[Message] = LONE_MESSAGE) -> InputTokenizer:
        """Make the tokenizer of this model's inputs for one call."""
        return InputTokenizer(self.tokenizer, self.engine.limits, options, chat=chat)

    def group(self, item: object, settings: DecodingSettings) -> RequestGroup:
        """Build the requests for one input, or raise what is wrong with it."""
        return all_usable(self.groups([item], settings), single=True)[0]

    def groups(
        self, inputs: Sequence[object], settings: DecodingSettings, chat: Sequence[Message] = LONE_MESSAGE
    ) -> Iterator[RequestGroup | InputError]:
        """Yield each input's group of decoding requests, or the error that makes the input unusable."""
        return self._builder(settings, chat).groups(inputs)

    def _builder(
        self, settings: DecodingSettings, chat: Sequence[Message] = LONE_MESSAGE
    ) -> GroupBuilder | DocumentBuilder:
        return (self._text_builder if settings.options.format == "text" else self._document_builder)(
            settings, chat
        )

    def _text_builder(self, settings: DecodingSettings, chat: Sequence[Message]) -> GroupBuilder:
        aligner = self.aligner if settings.options.alignments else None
        return GroupBuilder(self.tokenizer, self.sources(settings.options, chat), settings, aligner)

    def _document_builder(self, settings: DecodingSettings, chat: Sequence[Message]) -> DocumentBuilder:
        from seq2onnx.runtime.documents import DocumentBuilder  # its patterns are slow to compile

        can_align, for_text = bool(self.engine.limits.attention_heads), partial(self._text_builder, chat=chat)
        return DocumentBuilder(self.tokenizer, settings, can_align, for_text, self.result)

    def document_group(self, document: Document[object], settings: DecodingSettings) -> DocumentGroup:
        """Build the requests for a parsed document, whatever the options' `format`."""
        replace(settings.options, format="xml")  # refuses the options that no document can have
        return self._document_builder(settings, LONE_MESSAGE).group(document)

    def translations(self, group: DocumentGroup) -> tuple[Translations, list[InputError]]:
        """Return a decoded document's translations, and the error of each segment that has none."""
        return group.translations, group.errors()

    def translate(
        self, document: Document[object], settings: DecodingSettings, progress: OnDone | None = None
    ) -> tuple[Translations, list[InputError]]:
        """Decode a parsed document, issue its warnings, and return what `translations` does."""
        group = self.document_group(document, settings)
        notices.warn([group.notices])
        self.decode([group], progress)
        notices.warn([self.output_notices(part) for part in group.parts.values()])
        if cut := sum(each.finish_reason == "length" for each in group.hypotheses.values()):
            notify(f"{notices.cut_outputs(cut, len(group.parts))} Raise max_new_tokens to get the rest.")
        return self.translations(group)

    def batches(
        self, inputs: Iterable[Sequence[object]], settings: DecodingSettings
    ) -> Iterator[list[RequestGroup]]:
        """Yield the groups of each list of inputs. An unusable input gives a group that holds its error."""
        builder, first = self._builder(settings), 0
        for items in inputs:
            groups = builder.groups(["" if is_missing(item) else item for item in items], first)
            first += len(items)
            yield [
                RequestGroup([], settings.options, error=each) if isinstance(each, InputError) else each
                for each in groups
            ]

    def decode(self, groups: Sequence[RequestGroup], progress: OnDone | None = None) -> None:
        """Decode tokenized inputs to their ends. With `progress`, they have a batch of their own."""
        for _ in self.steps(groups, progress) if progress else self.pieces(groups):
            pass

    def pieces(self, groups: Sequence[RequestGroup], read: calls.Read = str) -> Iterator[str]:
        """Decode inputs, and yield the text that `read` gives after a step. The last may be left to read.

        They join the model's other calls in the batcher. A lone call is quicker on its own thread.
        """
        with self.batcher.has_company() as has_company:
            first = next((request for group in groups for request in group.requests), None)
            if has_company and first and not first.settings.runs_callers_code:
                yield from calls.follow(self.batcher, groups, read)
            else:
                yield from filter(None, (read() for _ in self.steps(groups)))

    def steps(self, groups: Sequence[RequestGroup], progress: OnDone | None = None) -> Iterator[None]:
        """Decode inputs of one beam size in their own batches, and yield after each of this thread's steps.

        Any thread may call `progress`, which counts the requests of the first round.
        """
        while groups:
            yield from self._round([request for group in groups for request in group.requests], progress)
            groups, progress = [group for group in groups if group.start_next_round()], None

    def _round(self, requests: list[Request], progress: OnDone | None) -> Iterator[None]:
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
        """Decode tokenized inputs to their ends, issue their warnings, and return a result for each."""
        notices.warn([group.notices for group in groups])
        self.decode(groups, progress)
        return self.results(groups, len(groups) == 1)

    def results(self, groups: Sequence[RequestGroup], single: bool) -> list[Result]:
        """Return a result for each decoded input, and issue the warnings about the outputs."""
        all_usable((group.error for group in groups), single)
        notices.warn([self.output_notices(group) for group in groups])
        return [self.result(group) for group in groups]

    def output_notices(self, group: RequestGroup) -> list[Notice]:
        """List the warnings about the outputs that one input has produced so far."""
        found = list(group.earlier_notices)
        if (document := _as_document(group)) and group.finished:
            parts = (notice for part in document.parts.values() for notice in self.output_notices(part))
            return [*parts, *document.failure_notices()]
        for request in group.requests:
            outputs = [output.token_ids for output in request.outputs or ()]
            found += notices.about_outputs(self.tokenizer, request.source, outputs, request.settings)
        return found

    def result(self, group: RequestGroup, *, ranked: bool = True) -> Result:
        """Detokenize an input's finished outputs into a result. Samples keep their order unless `ranked`."""
        if group.error:
            raise group.error
        options = group.options
        if document := _as_document(group):
            whole = _joined(list(document.hypotheses.values()), lambda _: document.text(), options)
            return Result(**vars(whole), hypotheses=[whole])
        outputs = [output for request in group.requests for output in request.outputs or ()]
        if options.do_sample and options.num_beams == 1 and group.sentences is None:
            outputs = _samples(outputs, ranked, options.output_scores)
        hypotheses = parts = [self._hypothesis(output, options) for output in outputs]
        if group.sentences is not None:
            hypotheses = [_joined(hypotheses, group.sentences.join, options)]
        hypotheses = hypotheses or [_joined([], "".join, options)] * options.num_return_sequences
        if masked := group.masked:
            hypotheses = [
                replace(each, text=masked.restore(each.text if outputs else masked.text))
                for each in hypotheses
            ]
        if group.aligner:
            hypotheses = group.aligner.with_links(hypotheses, parts)
        return Result(**vars(hypotheses[0]), hypotheses=hypotheses)

    def _hypothesis(self, output: Output, options: GenerationOptions) -> Hypothesis:
        ids, text = output.token_ids, None
        if options.choices:
            text = self._choices(options).text(ids[options.forced_bos_token_id is not None : -1])
        return Hypothesis(text or self.tokenizer.decode(ids, options.skip_special_tokens), **output._asdict())


class TextStream:
    """Streams the text of one output as it is generated. An output joined from sentences arrives whole."""

    def __init__(self, runner: Runner, group: RequestGroup, index: int = 0) -> None:
        self._runner, self._group, self._index = runner, group, index
        self._streamer = runner.tokenizer.streamer(group.options.skip_special_tokens)
        self._seen = 0
        self._closed = False

    def read(self) -> str:
        """Return the output text that became final since the last read, or the rest once it has ended."""
        group = self._group
        if self._closed or group.next_round:
            return ""
        self._closed = group.finished
        is_rewritten = group.sentences or group.masked or group.options.choices or _as_document(group)
        if is_rewritten or group.error or not group.requests:
            return (
                self._runner.result(group, ranked=False).hypotheses[self._index].text if self._closed else ""
            )
        tokens = group.requests[0].settled(self._index)[self._seen :]
        self._seen += len(tokens)
        text = "".join(map(self._streamer.push, tokens))
        return text + self._streamer.finish() if self._closed else text


def _as_document(group: RequestGroup) -> DocumentGroup | None:
    return cast("DocumentGroup", group) if group.is_document and not group.error else None


def _token_text(tokenizer: Tokenizer, token: int) -> str:
    """Return what a token adds to a text, with its leading space. A special token adds nothing."""
    return tokenizer.decode([token]) and tokenizer.decode_ending([token])


def _samples(samples: list[Output], ranked: bool, with_scores: bool) -> list[Output]:
    ordered = sorted(samples, key=lambda sample: -(sample.score or 0)) if ranked else samples
    return ordered if with_scores else [sample._replace(score=None) for sample in ordered]


def _joined(
    parts: list[Hypothesis], join: Callable[[list[str]], str], options: GenerationOptions
) -> Hypothesis:
    has_logprobs = options.logprobs is not None
    scores = [part.score for part in parts if part.score is not None]
    return Hypothesis(
        join([part.text for part in parts]),
        [token for part in parts for token in part.token_ids],
        sum(scores) if scores else None,
        "length" if any(part.finish_reason == "length" for part in parts) else "stop",
        token_logprobs=[each for part in parts for each in part.token_logprobs or ()]
        if has_logprobs
        else None,
        top_logprobs=[each for part in parts for each in part.top_logprobs or ()] if has_logprobs else None,
    )
