"""Translates a document: its distinct sentences are decoded together, and then its marks are placed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial

import numpy as np
import regex

from seq2onnx import documents
from seq2onnx.caching import cached_property
from seq2onnx.documents.layout import Layout, Sentence
from seq2onnx.documents.placing import Output, place
from seq2onnx.documents.segments import Document, Piece, Segment, Translations
from seq2onnx.errors import InputError
from seq2onnx.results import Hypothesis
from seq2onnx.runtime.decoding.settings import DecodingSettings
from seq2onnx.runtime.groups import GroupBuilder, RequestGroup
from seq2onnx.runtime.notices import Notice
from seq2onnx.runtime.steering.constraints import Constraints
from seq2onnx.tokenizer import Tokenizer

_SYMBOL = regex.compile(r"(?![\p{Emoji_Presentation}\p{Extended_Pictographic}])[\p{P}\p{S}]")
_LEAST_WEIGHT = 0.02
_NO_ATTENTION = Notice(
    "This engine gives no word alignments, so tags are placed as protect places them, which is less exact. "
    'For alignments, run a folder that this release of seq2onnx exported with the engine "native".'
)


class DocumentBuilder:
    """Builds the decoding requests of documents. `builder_for` and `result_of` do the work on plain text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: DecodingSettings,
        can_align: bool,
        builder_for: Callable[[DecodingSettings], GroupBuilder],
        result_of: Callable[[RequestGroup], Hypothesis],
    ) -> None:
        self._tokenizer, self._settings, self._options = tokenizer, settings, settings.options
        self._can_align, self._builder_for, self._result_of = can_align, builder_for, result_of
        self._constraints = Constraints(tokenizer, settings)

    def groups(self, inputs: Sequence[object], first: int = 0) -> Iterator[RequestGroup | InputError]:
        """Yield the group of each text in the options' `format`, or its first error."""
        for index, item in enumerate(inputs, first):
            try:
                if not isinstance(item, str):
                    raise InputError.naming("`format` needs text. Pass a string, or leave the option out.")
                instruction, text = self._tokenizer.split_instruction(item)
                document = documents.read(text, self._options.format, self._options.tgt_lang)
                group = self.group(document, instruction, index)
                yield next(iter(group.failures.values()), group)
            except InputError as error:
                yield error.with_traceback(None)

    def group(self, document: Document[object], instruction: str = "", index: int = 0) -> DocumentGroup:
        """Build a request for each distinct sentence. A segment that cannot be used is noted as failed."""
        group = DocumentGroup(document, self._settings, len(instruction), self._result_of)
        language, patterns = self._tokenizer.source_language(self._options), self._patterns(document)
        for segment in document.segments:
            try:
                if segment.error:
                    group.failures[segment] = segment.error
                elif any(map(str.isalpha, segment.text)):
                    reserved = self._constraints.reserved(segment.text)
                    group.layouts.append(Layout(segment, language, patterns, reserved, not self._can_align))
            except InputError as error:
                group.fail(segment, error)

        aligns = self._can_align and any(each.has_tags or each.padding for each in group.layouts)
        settings = copy(self._settings)
        settings.options = replace(
            self._options, format="text", split_sentences=False, protect=False, alignments=aligns
        )
        if not self._tokenizer.languages.names_target:  # it was only for the plurals
            settings.options = replace(settings.options, tgt_lang=None)
        build = partial(self._add_sentences, group, self._builder_for(settings), instruction, index)
        refused = build(list({each: None for layout in group.layouts for each in layout.sentences.values()}))
        for layout in group.layouts:
            for sentence in filter(refused.__contains__, layout.sentences.values()):
                group.fail(layout.segment, refused[sentence])
        can_force = not self._options.do_sample and self._options.num_beam_groups == 1
        if can_force and any(sentence.stand_ins for sentence in group.parts):
            group.next_round = lambda _: self._retry(group, build)
        if not self._can_align and any(layout.has_tags and layout.sentences for layout in group.layouts):
            group.notices.append(_NO_ATTENTION)
        return group

    def _add_sentences(
        self,
        group: DocumentGroup,
        builder: GroupBuilder,
        instruction: str,
        index: int,
        sentences: list[Sentence],
    ) -> dict[Sentence, InputError]:
        """Add the requests of some sentences to a group, and return the error of each that is refused."""
        refused = {}
        for sentence, part in zip(
            sentences, builder.groups([instruction + each.text for each in sentences]), strict=True
        ):
            if isinstance(part, InputError):
                refused[sentence] = part
                continue
            group.notices += [] if sentence in group.parts else part.notices
            group.parts[sentence] = part
            group.requests += part.requests
            for request in part.requests:
                request.index = index
        return refused

    def _retry(self, group: DocumentGroup, build: Callable[[list[Sentence]], object]) -> bool:
        """Decode again each sentence that lost a stand-in, with the search of `protect`.

        A model nearly always copies them by itself, and writes better when it is left free.
        """
        lost = [
            sentence
            for sentence, part in group.parts.items()
            if sentence.stand_ins
            and not sentence.is_kept_in(self._tokenizer.decode(part.requests[0].settled()))
        ]
        if lost:
            group.requests = []
            build(lost)
        for sentence in lost:
            [request] = group.parts[sentence].requests
            with suppress(InputError):  # `place` then adds what is missing
                request.phrases = self._constraints.with_stand_ins(request.phrases, sentence.stand_ins)
        return bool(lost)

    def _patterns(self, document: Document[object]) -> list[bool | str]:
        """List the caller's `protect` patterns, and one for the symbols that the model could not copy."""
        symbols = sorted({symbol for each in document.segments for symbol in _SYMBOL.findall(each.text)})
        lacking = "".join(self._tokenizer.unknown_characters(" ".join(symbols), target=True))
        return [*self._constraints.patterns, *([f"[{regex.escape(lacking)}]+"] if lacking else [])]


class DocumentGroup(RequestGroup):
    """The decoding requests of one document, and what turns their outputs into its translation."""

    def __init__(
        self,
        document: Document[object],
        settings: DecodingSettings,
        offset: int,
        result_of: Callable[[RequestGroup], Hypothesis],
    ) -> None:
        super().__init__([], settings.options, is_document=True)
        self.document, self._offset, self._result_of = document, offset, result_of
        self.layouts: list[Layout] = []
        self.parts: dict[Sentence, RequestGroup] = {}
        self.failures: dict[Segment, InputError] = {}

    def fail(self, segment: Segment, error: InputError) -> None:
        """Leave a segment in the source language, and note why."""
        where = f"Line {segment.line}" if segment.line else f"At {segment.text.strip()[:40]!r}"
        self.failures.setdefault(segment, InputError.naming("{}: {}", where, error))

    @cached_property
    def hypotheses(self) -> dict[Sentence, Hypothesis]:
        """The output of each sentence, once all are decoded."""
        return {key: self._result_of(part) for key, part in self.parts.items()}

    @cached_property
    def translations(self) -> Translations:
        """The translation of each segment, once all are decoded. Any that fails now joins `failures`."""
        outputs = {key: Output(each.text, dict(self._links(key))) for key, each in self.hypotheses.items()}
        translations: dict[Segment, list[Piece]] = {}
        for layout in self.layouts:
            try:
                if layout.segment not in self.failures:
                    translations[layout.segment] = place(layout, outputs)
            except InputError as error:
                self.fail(layout.segment, error)
        return translations

    def errors(self) -> list[InputError]:
        """List why each segment has no translation, in reading order, once all are decoded."""
        missing = (segment for segment in self.document.segments if segment not in self.translations)
        return [self.failures[segment] for segment in missing if segment in self.failures]

    def failure_notices(self) -> list[Notice]:
        text = "had segments that stay in the source language: {}."
        return [Notice(text, "input", [str(error)]) for error in self.errors()]

    def text(self) -> str:
        return str(self.document.write(self.translations))

    def _links(self, sentence: Sentence) -> Iterator[tuple[tuple[int, int], list[tuple[int, int, float]]]]:
        part = self.parts[sentence]
        blocks = part.aligner.word_attention[0] if part.aligner else ()
        for source_words, output_words, weights in blocks:
            spans = [(start - self._offset, end - self._offset) for start, end in source_words]
            for word, row in zip(output_words, weights, strict=True):
                yield word, [(*spans[at], float(row[at])) for at in np.flatnonzero(row > _LEAST_WEIGHT)]
