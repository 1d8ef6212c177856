"""Checks model.onnx and text_model.onnx, which return no logits, by rescoring their outputs elsewhere."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.decoding.settings import DecodingSettings
from seq2onnx.runtime.ort.sessions import SessionSettings
from seq2onnx.runtime.ort.single_file import Answer, ids_feed, read_answers, run
from seq2onnx.runtime.protocol import Engine
from seq2onnx.runtime.single_file import SingleFileLocation, SingleFileRunner, built_in_search
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.verify.cases import Cases
from seq2onnx.verify.limits import NEAR_TIES, SINGLE_FILE_TOLERANCES
from seq2onnx.verify.measures import Matches, Reference, judge_error
from seq2onnx.verify.replay import Generated, judge_outputs, process_logits, replay_error
from seq2onnx.verify.report import Finding
from seq2onnx.verify.steps import batches
from seq2onnx.verify.subjects import StepGraphs
from seq2onnx.verify.text_model import TextModel

_BEAMS, _BEAM_STEPS, _SHORT = 3, 12, 6
_BATCH_SIZE = 8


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
        outputs = run(self._session, ids_feed(sources), new_tokens, beams)
        answers = read_answers(outputs, options.eos_token_id, sources)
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
        yield from TextModel(file.fetch(), session, tokenizer).check_tokenizer(texts)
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
