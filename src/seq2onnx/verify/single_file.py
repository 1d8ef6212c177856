"""Checks model.onnx and text_model.onnx, which return no logits, by rescoring their outputs elsewhere."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seq2onnx.convert import samples
from seq2onnx.convert.graph.text.extraction import without_loop
from seq2onnx.convert.graph.text.model import CHARACTERS_PER_TOKEN
from seq2onnx.errors import FolderError, InputError
from seq2onnx.formats.single_file import SingleFile
from seq2onnx.options import GenerationOptions
from seq2onnx.runtime import single_file
from seq2onnx.runtime.decoding.settings import DecodingSettings
from seq2onnx.runtime.inputs import InputTokenizer, is_blank
from seq2onnx.runtime.ort.sessions import SessionSettings
from seq2onnx.runtime.protocol import Engine, Limits
from seq2onnx.runtime.single_file import Answer, SingleFileLocation, SingleFileRunner, built_in_search
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.verify.cases import Cases
from seq2onnx.verify.limits import NEAR_TIES, SINGLE_FILE_TOLERANCES
from seq2onnx.verify.measures import Matches, Reference, judge_error
from seq2onnx.verify.report import Finding
from seq2onnx.verify.searches import Generated, judge_outputs, process_logits, replay_error
from seq2onnx.verify.steps import batches
from seq2onnx.verify.subjects import StepGraphs

_BEAMS, _BEAM_STEPS, _SHORT = 3, 12, 6
_BATCH_SIZE = 8

_MIXTURES, _OUTPUT_TOKENS, _MOST_GENERATED = 200, 8, 8
_SPACES = (" ", " ", " ", "  ", "\t", "\n", "\r\n", "\xa0", "\u200d", "\ufeff", "\x01", "▁")
_LETTERS = ("\u0301", "e\u0301", "ﬁ", "①", "ｶﾞ", "\u1112\u1161\u11ab", "ß", "Я", "語", "ش", "कि")
_AWKWARD = (*_SPACES, *_LETTERS, "😀", "☃☃", "'s", "'", "...", " ,", "12")


class TokenModel:
    """Runs a model.onnx and checks it against the encoder and decoder of the same folder and precision."""

    def __init__(
        self, graphs: StepGraphs, engine: Engine, tokenizer: Tokenizer, defaults: GenerationOptions
    ) -> None:
        assert graphs.single_file
        self._session, self._precision = graphs.session.open(graphs.single_file), graphs.precision
        self._engine, self._tokenizer = engine, tokenizer
        self._options = tokenizer.apply_target_language(defaults)

    def generate(self, sources: Sequence[list[int]], beams: int, new_tokens: int) -> list[Generated]:
        """Run model.onnx on these sources' token ids, as one padded batch."""
        options = replace(self._options, num_beams=beams, max_new_tokens=new_tokens)
        outputs = single_file.run(self._session, single_file.ids_feed(sources), new_tokens, beams)
        answers = single_file.read_answers(outputs, options.eos_token_id, sources)
        settings = built_in_search(options, self._engine.limits)
        return [Generated(each.source, each.tokens, each.score, settings) for each in answers]

    def check(self, cases: Cases, reference: Reference) -> list[Finding]:
        """Check model.onnx's greedy search, its handling of lengths, and its beam search."""
        alone = [self.generate([source], 1, cases.max_length)[0] for source in cases.texts]
        matches = Matches(self._tokenizer, self._precision)
        for output in alone:
            logits = reference.logits(output.source, output.tokens[:-1])
            matches.add(output.tokens[1:], process_logits(output, logits))
        sources = [source for source, _ in cases.lengths]
        longest = max(len(decoder_ids) for _, decoder_ids in cases.lengths)
        padded = [*self.generate(sources, 1, _SHORT), *self.generate(sources[-1:], 1, longest)]
        beams = [each for texts in batches(cases.texts) for each in self.generate(texts, _BEAMS, _BEAM_STEPS)]
        greedy, *others = (
            judge_outputs(f"{name} against step graphs", outputs, self._engine, self._precision)
            for name, outputs in {"greedy": alone, "lengths": padded, "beams": beams}.items()
        )
        return [matches.added_to(greedy), *others]


def check_file_alone(
    file: SingleFileLocation,
    session: SessionSettings,
    tokenizer: Tokenizer | None,
    reference: Reference | None,
    texts: list[str],
    new_tokens: int,
) -> Iterator[Finding]:
    """Check a lone model.onnx or text_model.onnx: its tokenizer, padding and match with the checkpoint."""
    if file.record.with_tokenizer and tokenizer:
        yield from _TextModel(file.fetch(), session, tokenizer).check_tokenizer(texts)
    runner = SingleFileRunner(file, session, tokenizer)
    settings = _settings(runner, new_tokens)
    alone = [answer for text in texts for answer in runner.answers([text], settings)]
    yield _check_padding(alone, runner.answers(texts[:_BATCH_SIZE], settings), file.record.precision)
    if reference:
        outputs = [Generated(each.source, each.tokens, each.score, settings) for each in alone]
        errors = [replay_error(each, reference.logits(each.source, each.tokens[:-1])) for each in outputs]
        yield judge_error(f"outputs against {reference.name}", errors, NEAR_TIES[file.record.precision])


def _settings(runner: SingleFileRunner, new_tokens: int) -> DecodingSettings:
    """Return a whole-loop ONNX file's built-in settings, with a short output and a language if settable."""
    options = runner.defaults
    if "max_new_tokens" in runner.settable:
        options = replace(options, max_new_tokens=new_tokens)
    if "tgt_lang" in runner.settable and options.tgt_lang is None and runner.file.record.languages:
        options = replace(options, tgt_lang=runner.file.record.languages[0])
    if runner.tokenizer:
        options = runner.tokenizer.apply_target_language(options)
    return built_in_search(options, runner.limits)


def _check_padding(alone: list[Answer], together: list[Answer], precision: str) -> Finding:
    """Check that texts get the same scores in a batch as they do alone.

    Rounding may take the other of two tied tokens, so only one output has to keep its tokens.
    """
    errors = [
        abs(single.score - padded.score) / max(len(single.tokens), -single.score)
        for single, padded in zip(alone, together, strict=False)
        if single.tokens == padded.tokens
    ]
    finding = judge_error("padding", errors or [np.inf], SINGLE_FILE_TOLERANCES[precision])
    same = f"{len(errors)} of {len(together)} outputs the same in a batch"
    return replace(finding, summary=f"{same}, {finding.summary}")


def check_text_model(
    graphs: StepGraphs, engine: Engine, tokenizer: Tokenizer, texts: Sequence[str]
) -> Iterator[Finding]:
    """Check a folder's text_model.onnx against our tokenizer, and against an engine of the same precision."""
    assert graphs.text_model
    model = _TextModel(graphs.text_model, graphs.session, tokenizer)
    yield from model.check_tokenizer(texts)
    whole, outputs = model.generate(texts)
    yield whole
    yield judge_outputs("search against step graphs", outputs, engine, graphs.precision)


class _TextModel:
    """A text_model.onnx, open so that its built-in tokenizer can be compared with seq2onnx's."""

    def __init__(self, path: Path, session: SessionSettings, tokenizer: Tokenizer) -> None:
        record = SingleFile.read(path)
        if record is None:
            raise FolderError(f"{path} is not a text model that seq2onnx wrote. Export the model again.")
        self._path, self._session, self._tokenizer = path, session, tokenizer
        self._limits, options = Limits.of(record.shapes), GenerationOptions(**record.generation)
        self._parts = session.open(without_loop(path))
        # With --required-inputs, a file that was given no language asks for one.
        takes_language = "tgt_lang" in single_file.input_names(self._parts)
        if takes_language and tokenizer.languages.lacks_target(options, options.prefix):
            options = replace(options, tgt_lang=tokenizer.languages.targets()[0])
        self._options = tokenizer.apply_target_language(options)
        self._sources = InputTokenizer(tokenizer, self._limits, self._options)

    def check_tokenizer(self, texts: Sequence[str]) -> list[Finding]:
        """Check the tokenizer and detokenizer in text_model.onnx, without running the model between."""
        return [self._check_ids(texts), self._check_text()]

    def _check_ids(self, given: Sequence[str]) -> Finding:
        """Check the built-in tokenizer on given texts, on samples, and on random mixtures of odd pieces."""
        generator = random.Random(0)
        sentences = [text for pair in samples.CALIBRATION for text in pair]
        pools = [_AWKWARD, _AWKWARD, " ".join(sentences).split(), self._tokenizer.codec.added() or [""]]
        mixtures = []
        for _ in range(_MIXTURES):
            pieces = [generator.choice(generator.choice(pools)) for _ in range(generator.randint(0, 9))]
            mixtures.append("".join(pieces))
        expected = self._usable([*given, *sentences, *mixtures])
        found = self._run_parts(list(expected), np.zeros((len(expected), 1), np.int64))["input_ids"].tolist()
        pad, width = self._tokenizer.pad_id or 0, max(map(len, expected.values()))
        wrong = [
            f"{text!r} gets {row[: len(ids) + 1]} instead of {ids}"
            for (text, ids), row in zip(expected.items(), found, strict=True)
            if row != ids + [pad] * (width - len(ids))
        ]
        return _result("tokenizer", len(expected), "texts", wrong)

    def _check_text(self) -> Finding:
        """Check the built-in detokenizer on every id of the vocabulary, shuffled, and on plain sentences."""
        ends = self._options.eos_token_id
        ids = np.random.default_rng(0).permutation(self._limits.target_vocabulary)
        rows = np.resize(ids, (math.ceil(len(ids) / _OUTPUT_TOKENS), _OUTPUT_TOKENS)).tolist()
        rows += [self._tokenizer.encode_prefix(answer) for _, answer in samples.CALIBRATION]
        wrong = []
        for size in sorted({len(row) for row in rows}):
            sequences = [[0, *row] for row in rows if len(row) == size]
            outputs = self._run_parts(["a"] * len(sequences), np.array(sequences, np.int64))
            for row, found in zip(sequences, single_file.from_bytes(outputs["output"]), strict=True):
                if found != (text := self._decoded(single_file.without_padding(row, ends))):
                    wrong.append(f"{row[1:]} gives {found!r} instead of {text!r}")
        return _result("detokenizer", len(rows), "rows of ids", wrong)

    def generate(self, texts: Sequence[str]) -> tuple[Finding, list[Generated]]:
        """Run text_model.onnx on one batch, and check that each output's text matches its token ids."""
        session, options = self._session.open(self._path), self._options
        if "max_new_tokens" in single_file.input_names(session):
            options = replace(options, max_new_tokens=_SHORT)
        expected = self._usable([*texts[:_MOST_GENERATED], ""])
        feed = single_file.text_feed(list(expected), options.tgt_lang)
        outputs = single_file.run(session, feed, options.max_new_tokens)
        answers = single_file.read_answers(outputs, options.eos_token_id, list(expected.values()))
        settings, wrong = built_in_search(options, self._limits), []
        for text, answer in zip(expected, answers, strict=True):
            decoded = "" if is_blank(text) else self._decoded(answer.tokens)
            if answer.text != decoded:
                wrong.append(f"{text!r} gives {answer.text!r}, but its ids say {decoded!r}")
        generated = [Generated(each.source, each.tokens, each.score, settings) for each in answers]
        return _result("output text", len(expected), "texts", wrong), generated

    def _usable(self, texts: Sequence[str]) -> dict[str, list[int]]:
        """Return our tokenizer's ids for each text that both it and the built-in tokenizer accept."""
        texts = [text for text in texts if len(text) <= self._sources.limit * CHARACTERS_PER_TOKEN]
        pairs = zip(texts, self._sources.tokenize(texts), strict=True)
        return {text: ids for text, ids in pairs if not isinstance(ids, InputError) and text[-1:] != "\0"}

    def _run_parts(self, texts: list[str], sequences: NDArray[Any]) -> dict[str, NDArray[Any]]:
        feed = single_file.text_feed(texts, self._options.tgt_lang)
        return single_file.run(self._parts, feed | {"sequences": sequences})

    def _decoded(self, sequence: list[int]) -> str:
        return self._tokenizer.decode(sequence[1:]).rstrip("\0")


def _result(check: str, total: int, noun: str, wrong: list[str]) -> Finding:
    summary = f"{total - len(wrong):,} of {total:,} {noun} as in seq2onnx's tokenizer"
    example = f"; {min(wrong, key=len)}" if wrong else ""
    figures: dict[str, float] = {"cases": total, "different": len(wrong)}
    return Finding(check, summary + example, passed=not wrong, figures=figures)
