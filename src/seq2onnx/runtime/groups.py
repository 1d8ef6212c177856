"""Turns each input into its decoding requests: one for the whole text, or one for each sentence."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from seq2onnx.errors import InputError
from seq2onnx.options import GenerationOptions
from seq2onnx.runtime import notices
from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.decoding.settings import DecodingSettings
from seq2onnx.runtime.inputs import InputTokenizer, is_blank
from seq2onnx.runtime.notices import Notice
from seq2onnx.tokenizer import Tokenizer

if TYPE_CHECKING:
    from seq2onnx.runtime.alignment.aligner import InputAligner, ModelAligner
    from seq2onnx.runtime.steering.constraints import Constraints
    from seq2onnx.runtime.steering.protect import Masked
    from seq2onnx.tokenizer.sentences import Document

_TOKENIZED_AT_ONCE = 512


@dataclass(eq=False, slots=True)
class RequestGroup:
    """The decoding requests of one input, such as one per sentence, and what rejoins their outputs."""

    requests: list[Request]
    options: GenerationOptions
    sentences: Document | None = None  # puts the sentences' outputs back into paragraphs
    masked: Masked | None = None  # puts protected spans back
    notices: list[Notice] = field(default_factory=list)  # about the input
    # Once the requests have finished, this puts others in their place, and tells whether there are any.
    next_round: Callable[[RequestGroup], bool] | None = None
    earlier_notices: list[Notice] = field(default_factory=list)  # about the outputs of earlier rounds
    error: InputError | None = None  # why the input has no result
    aligner: InputAligner | None = None  # links the words, with `alignments`
    is_document: bool = False

    @property
    def finished(self) -> bool:
        return all(request.outputs is not None for request in self.requests)

    @property
    def input_tokens(self) -> int:
        return sum(len(request.source) for request in self.requests)

    def start_next_round(self) -> bool:
        """Replace the finished requests with those that follow from their outputs. Tell whether any do."""
        next_round, self.next_round = self.next_round, None
        try:
            return bool(next_round and next_round(self))
        except InputError as error:
            self.error = error.with_traceback(None)
            return False


def constraints_for(tokenizer: Tokenizer, settings: DecodingSettings) -> Constraints | None:
    """Build the required-phrase constraints that the options ask for, if any, and refuse impossible ones."""
    options = settings.options
    if not (options.glossary or options.protect or options.force_words_ids):
        return None
    from seq2onnx.runtime.steering.constraints import Constraints  # its patterns are slow to compile

    return Constraints(tokenizer, settings)


class GroupBuilder:
    """Tokenizes the inputs of one `generate` call, and builds each input's decoding requests."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        sources: InputTokenizer,
        settings: DecodingSettings,
        aligner: ModelAligner | None = None,
    ) -> None:
        self._tokenizer, self._sources, self._settings = tokenizer, sources, settings
        self._aligner = aligner
        self._options = options = settings.options
        self._constraints = constraints_for(tokenizer, settings)
        # With these options, a text is taken apart. An instruction at its start is no part of its content.
        takes_apart = options.split_sentences or options.glossary or options.protect or options.chunk_tokens
        self._takes_apart = takes_apart or options.alignments
        lacking = options.target_prefix and tokenizer.unknown_characters(options.target_prefix, target=True)
        self._shared_notices = [notices.unknown_characters(lacking)] if lacking else []

    def groups(self, inputs: Sequence[object], first: int = 0) -> Iterator[RequestGroup | InputError]:
        """Yield each input's group of decoding requests, or its error. The inputs count from `first`."""
        for start in range(0, len(inputs), _TOKENIZED_AT_ONCE):
            prepared = list(map(self._prepare, inputs[start : start + _TOKENIZED_AT_ONCE]))
            rows = iter(self._sources.tokenize([item for _, items in prepared for item in items]))
            for index, (group, items) in enumerate(prepared, first + start):
                own_rows = list(islice(rows, len(items)))
                try:
                    yield (
                        group if isinstance(group, InputError) else self._fill(group, index, items, own_rows)
                    )
                except InputError as error:
                    yield error.with_traceback(None)

    def _prepare(self, item: object) -> tuple[RequestGroup | InputError, Sequence[object]]:
        """Return an empty request group for an input, and the text or token ids of each of its requests."""
        group = RequestGroup([], self._options)
        try:
            if isinstance(item, str):
                return group, self._texts(item, group)
            for name in ("split_sentences", "chunk_tokens", "alignments"):
                if getattr(self._options, name):
                    raise InputError.naming(f"`{name}` needs text. Pass a string, or turn the option off.")
            return group, [item]
        except InputError as error:
            return error.with_traceback(None), []

    def _texts(self, text: str, group: RequestGroup) -> list[str]:
        """Mask an input's protected spans and split it into sentences, as the options ask.

        An input with no words gives no text, since a model would make something up for it.
        """
        options, whole = self._options, text
        instruction, text = self._without_instruction(whole)
        start = len(whole) - len(text)
        if options.chunk_tokens:
            return self._chunks(instruction, text, group)
        if self._constraints and not options.split_sentences:
            text = self._sources.within_reach(text)
        group.masked = masked = self._constraints.mask(text) if self._constraints else None
        if self._aligner:
            group.aligner = self._aligner.for_input(self._sources, whole, whole.index(text, start), masked)
        if masked:
            text = masked.text
            group.notices += masked.notices()
            if masked.is_all_protected:
                return []
        if not options.split_sentences:
            return [] if is_blank(instruction + text) else [_source_text(group, "", instruction, text)]

        from seq2onnx.tokenizer.sentences import Document, split_document

        language = self._tokenizer.source_language(options)
        group.sentences = Document([], [text]) if is_blank(text) else split_document(text, language)
        if options.choices and len(group.sentences.sentences) > 1:
            raise InputError.naming(
                "The input has several sentences, so `split_sentences` would give several choices. "
                "Turn it off."
            )
        texts = []
        for sentence in group.sentences.sentences:
            own, sentence = self._without_instruction(sentence)
            instruction = own or instruction
            texts.append(_source_text(group, own, instruction, sentence))
        return texts

    def _chunks(self, instruction: str, text: str, group: RequestGroup, before: int = 0) -> list[str]:
        """Cut a text to `chunk_tokens`. If there are several chunks, plan to summarize their summaries."""
        from seq2onnx.runtime.chunks import chunks_of

        if is_blank(text):
            return []
        language = self._tokenizer.source_language(self._options)
        chunks, tokens = chunks_of(instruction, text, self._sources, self._settings, language, before)
        if len(chunks) > 1:
            group.next_round = partial(self._summarize_summaries, instruction, tokens)
        return chunks

    def _summarize_summaries(self, instruction: str, before: int, group: RequestGroup) -> bool:
        outputs = [request.outputs[0] for request in group.requests if request.outputs]
        if any(output.finish_reason == "length" for output in outputs):
            group.earlier_notices.append(notices.CUT_CHUNK)
        text = "\n\n".join(self._tokenizer.decode(output.token_ids) for output in outputs)
        chunks = self._chunks(instruction, text, group, before)
        index, group.requests = group.requests[0].index, []
        return bool(self._fill(group, index, chunks, self._sources.tokenize(chunks)).requests)

    def _without_instruction(self, text: str) -> tuple[str, str]:
        return self._tokenizer.split_instruction(text) if self._takes_apart else ("", text)

    def _fill(
        self, group: RequestGroup, index: int, items: Sequence[object], rows: list[list[int] | InputError]
    ) -> RequestGroup:
        for number, (item, ids) in enumerate(zip(items, rows, strict=True), 1):
            if isinstance(ids, InputError):
                raise InputError.naming("Sentence {}: {}", number, ids) if group.sentences else ids
            request = Request(ids, self._settings, index=index)
            if self._constraints:
                # Only what the model reads is forced into its output.
                seen = self._sources.kept_text(item, ids) if isinstance(item, str) else None
                content = seen and self._without_instruction(seen)[1]
                request.phrases = self._constraints.phrases(content, group.masked)
            if group.aligner:
                group.aligner.follow(request)
            group.requests.append(request)
            group.notices += self._sources.notices(item, ids)
        group.notices += self._shared_notices if items else []
        if group.aligner and not group.aligner.aligns:
            group.notices.append(notices.NO_HEAD_ALIGNS)
        return group


def _source_text(group: RequestGroup, skipped: str, instruction: str, content: str) -> str:
    """Return what the model reads for an input's next sentence, which follows `skipped` in that input."""
    if group.aligner:
        group.aligner.add_sentence(skipped, instruction, content)
    return instruction + content
