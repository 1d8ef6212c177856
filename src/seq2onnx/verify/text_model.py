"""Checks text_model.onnx: its tokenizer against ours, and the whole file from text to text."""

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
from seq2onnx.convert.graph.text.tokenizer import CHARACTERS_PER_TOKEN
from seq2onnx.errors import FolderError, InputError
from seq2onnx.formats.single_file import SingleFile
from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.inputs import InputTokenizer, is_blank
from seq2onnx.runtime.ort import single_file
from seq2onnx.runtime.ort.sessions import SessionSettings
from seq2onnx.runtime.protocol import Engine, Limits
from seq2onnx.runtime.single_file import built_in_search
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.verify.replay import Generated, judge_outputs
from seq2onnx.verify.report import Finding
from seq2onnx.verify.subjects import StepGraphs

_MIXTURES, _OUTPUT_TOKENS, _SHORT, _MOST_GENERATED = 200, 8, 6, 8
_SPACES = (" ", " ", " ", "  ", "\t", "\n", "\r\n", "\xa0", "\u200d", "\ufeff", "\x01", "▁")
_LETTERS = ("\u0301", "e\u0301", "ﬁ", "①", "ｶﾞ", "\u1112\u1161\u11ab", "ß", "Я", "語", "ش", "कि")
_AWKWARD = (*_SPACES, *_LETTERS, "😀", "☃☃", "'s", "'", "...", " ,", "12")


def check_text_model(
    graphs: StepGraphs, engine: Engine, tokenizer: Tokenizer, texts: Sequence[str]
) -> Iterator[Finding]:
    """Check a folder's text_model.onnx against our tokenizer, and against an engine of the same precision."""
    assert graphs.text_model
    model = TextModel(graphs.text_model, graphs.session, tokenizer)
    yield from model.check_tokenizer(texts)
    whole, outputs = model.generate(texts)
    yield whole
    yield judge_outputs("search against step graphs", outputs, engine, graphs.precision)


class TextModel:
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
