"""Runs a short trial generation, which catches faults that reading an export's graphs does not show."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass

from seq2onnx.doctor.diagnosis import Sample
from seq2onnx.errors import FolderError, Seq2OnnxWarning
from seq2onnx.formats.json_files import Json
from seq2onnx.loading.exported import fetch_export, open_export
from seq2onnx.model import Model
from seq2onnx.runtime.cores import usable_cores
from seq2onnx.runtime.foreign.opening import open_foreign
from seq2onnx.runtime.ort.sessions import SessionSettings
from seq2onnx.runtime.single_file import SingleFileLocation, SingleFileRunner
from seq2onnx.sources.hub import Source
from seq2onnx.verify.subjects import Subject

DEFAULT_TEXT = "translate English to German: The house is wonderful."
_NEW_TOKENS = 20


@dataclass(frozen=True)
class Trial:
    """The text, and perhaps the target language, that `doctor` tries a model on."""

    text: str = DEFAULT_TEXT
    tgt_lang: str | None = None

    @property
    def _language(self) -> Json:
        return {"tgt_lang": self.tgt_lang} if self.tgt_lang else {}

    def run(self, subject: Subject) -> Sample:
        """Generate greedily with an export's step graphs. Raise `FolderError` if a score is not finite."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Seq2OnnxWarning)  # the findings say the same
            if subject.manifest:
                model = open_export(
                    fetch_export(subject.location.source, subject.precision), subject.precision
                )
            else:
                model = Model(*open_foreign(subject.location, subject.precision, supplier=subject.supplier))
        greedy: Json = {"num_beams": 1, "num_return_sequences": 1, "do_sample": False, **self._language}
        result = model.generate(self.text, max_new_tokens=_NEW_TOKENS, min_new_tokens=1, **greedy)
        if not math.isfinite(model.score(self.text, result.token_ids, **self._language)[0].score):
            raise FolderError(
                "The logits are not finite. T5 overflows like this when it is simply cast to fp16."
            )
        return Sample(self.text, result.text)

    def run_single_file(self, file: SingleFileLocation, supplier: Source | None) -> Sample:
        """Generate with a model.onnx or text_model.onnx. Raise `FolderError` if the score is not finite."""
        tokenizer = None if file.record.with_tokenizer else file.tokenizer(supplier)
        runner, given = SingleFileRunner(file, SessionSettings(usable_cores()), tokenizer), self._language
        if "max_new_tokens" in runner.settable:
            given["max_new_tokens"] = max(_NEW_TOKENS, runner.defaults.length_limits()[0])
        text = self.text.removeprefix(runner.defaults.prefix)
        (answer,) = runner.answers([text], runner.settings(given))
        if not math.isfinite(answer.score):
            raise FolderError("The scores are not finite, so the file's weights are damaged.")
        return Sample(text, answer.text)
