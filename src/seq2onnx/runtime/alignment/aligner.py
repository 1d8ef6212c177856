"""Aligns the words of an input with those of its outputs, or of a given target."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from seq2onnx.options import GenerationOptions
from seq2onnx.results import Hypothesis, Link
from seq2onnx.runtime.alignment.heads import TASK_OPTIONS, Choice, choose_heads
from seq2onnx.runtime.alignment.words import Cursor, Speller, Word, WordAttention
from seq2onnx.runtime.decoding.attention import Recorder, given_attention
from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.inputs import InputTokenizer
from seq2onnx.runtime.protocol import Engine
from seq2onnx.tokenizer import Tokenizer

if TYPE_CHECKING:
    from seq2onnx.runtime.steering.protect import Masked


class ModelAligner:
    """Holds what all of a model's alignments share: its chosen heads, and the spellings of its tokens."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer) -> None:
        self.engine, self.tokenizer = engine, tokenizer
        self.source, self.target = Speller(tokenizer, target=False), Speller(tokenizer, target=True)
        self._choose = lru_cache(256)(partial(choose_heads, engine, tokenizer))

    def choice(self, options: GenerationOptions, instruction: str) -> Choice:
        """Return the heads for these options, and for the known prefix or tag that an input starts with."""
        prefix = options.prefix + (instruction and f"{instruction.strip()} ")
        choice = self._choose(prefix=prefix, **{name: getattr(options, name) for name in TASK_OPTIONS})
        # A summarizer copies the short built-in sentences, so its heads seem to follow every word.
        return choice._replace(aligns=False) if "summar" in f"{options.task} {prefix}".lower() else choice

    def for_input(self, inputs: InputTokenizer, text: str, start: int, masked: Masked | None) -> InputAligner:
        """Make the aligner of one input."""
        return InputAligner(self, inputs, text, start, masked)

    def given_links(
        self,
        source: str,
        source_ids: list[int],
        target: str,
        target_ids: list[int],
        options: GenerationOptions,
    ) -> tuple[list[Link], bool]:
        """Link the words of a source with those of its given target, and tell whether any head aligns."""
        inputs, labels = (
            InputTokenizer(self.tokenizer, self.engine.limits, options, target=side) for side in (False, True)
        )
        instruction, content = self.tokenizer.split_instruction(source)
        (heads, aligns), start = self.choice(options, instruction), options.decoder_start_token_id
        assert start is not None
        words = Cursor(source, len(source) - len(content)).words(content)
        read = self.source.match_input(words, inputs, source, source_ids)
        written = self.target.match_input(Cursor(target).words(target), labels, target, target_ids)
        attention = given_attention(self.engine, heads, source_ids, start, target_ids).sum(1)
        return WordAttention.between(read, written, attention).links(), aligns


class InputAligner:
    """Follows one input's sentences through decoding, and links their words with those of the outputs.

    `text` is the caller's own, and what the model reads of it begins at `start`.
    """

    def __init__(
        self, model: ModelAligner, inputs: InputTokenizer, text: str, start: int, masked: Masked | None
    ) -> None:
        self._model, self._inputs, self._text, self._start, self._masked = model, inputs, text, start, masked
        self._sentences: list[tuple[str, str, str]] = []
        self._requests: list[Request] = []
        self.aligns = True  # false if no head does
        self.word_attention: list[list[WordAttention]] = []  # by hypothesis and sentence, after `with_links`

    def add_sentence(self, skipped: str, instruction: str, content: str) -> None:
        """Note the text's next sentence. It follows `skipped` there, but `instruction` for the model."""
        self._sentences.append((skipped, instruction, content))

    def follow(self, request: Request) -> None:
        """Make the next sentence's request record the attention of its alignment heads."""
        _, instruction, _ = self._sentences[len(self._requests)]
        heads, aligns = self._model.choice(request.settings.options, instruction)
        request.recorder = Recorder(heads, len(request.source))
        self._requests.append(request)
        self.aligns &= aligns

    def with_links(self, hypotheses: list[Hypothesis], parts: list[Hypothesis]) -> list[Hypothesis]:
        """Add their links to the finished hypotheses. `parts` has each one's sentences, as decoded."""
        cursor, sources = Cursor(self._text, self._start, self._masked), []
        for (skipped, instruction, content), request in zip(self._sentences, self._requests, strict=True):
            cursor.words(skipped)
            words, text = cursor.words(content), instruction + content
            sources.append(self._model.source.match_input(words, self._inputs, text, request.source))
        self.word_attention, linked, outputs = [], [], iter(parts)
        for hypothesis in hypotheses:
            cursor = Cursor(hypothesis.text, 0, self._masked)
            blocks = list(map(partial(self._word_attention, cursor), self._requests, sources, outputs))
            self.word_attention.append(blocks)
            links = [link for block in blocks for link in block.links()]
            linked.append(replace(hypothesis, alignments=links))
        return linked

    def _word_attention(
        self, cursor: Cursor, request: Request, source: list[Word], output: Hypothesis
    ) -> WordAttention:
        engine, settings, tokens = self._model.engine, request.settings, output.token_ids
        assert request.recorder
        heads, attention = request.recorder.heads, request.recorder.outputs[tuple(tokens)]
        if tokens[-1] not in settings.end_tokens:  # so no step has read its last word
            attention = given_attention(engine, heads, request.source, settings.prompt[0], tokens).sum(1)
        written = self._model.target.match(cursor.words(output.text), tokens)
        return WordAttention.between(source, written, attention)
