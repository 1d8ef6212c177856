"""A short generation, which catches what the graphs' outlines do not show."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass

from seq2onnx.doctor.case import Case
from seq2onnx.doctor.report import Sample
from seq2onnx.errors import FolderError, Seq2OnnxWarning
from seq2onnx.formats.json_files import Json
from seq2onnx.loading.exported import fetch_export, open_export
from seq2onnx.model import Model
from seq2onnx.runtime.foreign.opening import open_foreign

DEFAULT_TEXT = "translate English to German: The house is wonderful."
_NEW_TOKENS = 20


@dataclass(frozen=True)
class Trial:
    text: str = DEFAULT_TEXT
    tgt_lang: str | None = None

    def run(self, case: Case) -> Sample:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Seq2OnnxWarning)  # the findings say the same
            model = _load(case)
        language: Json = {"tgt_lang": self.tgt_lang} if self.tgt_lang else {}
        greedy: Json = {"num_beams": 1, "num_return_sequences": 1, "do_sample": False}
        result = model.generate(self.text, max_new_tokens=_NEW_TOKENS, min_new_tokens=1, **greedy, **language)
        if not math.isfinite(model.score(self.text, result.token_ids, **language)[0].score):
            raise FolderError(
                "The logits are not finite. T5 overflows like this when it is simply cast to fp16."
            )
        return Sample(self.text, result.text)


def _load(case: Case) -> Model:
    if case.manifest:
        return open_export(fetch_export(case.location.source, case.precision), case.precision, "cpu", None)
    supplier = case.supplier.name if case.supplier else None
    return Model(*open_foreign(case.location, case.precision, tokenizer=supplier))
