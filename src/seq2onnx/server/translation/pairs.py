"""Chooses the model for a language pair, and detects which of the served languages a text is in."""

import reprlib
import threading
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import regex

from seq2onnx.server.config import ApiError
from seq2onnx.server.languages import closest
from seq2onnx.server.models import ServedModel

LETTER = regex.compile(r"\p{Letter}")
_PIVOT = "en"
_CHARACTERS_TO_DETECT = 4000


class Leg(NamedTuple):
    """One model's part in a translation, with the options that choose its languages."""

    model: ServedModel
    options: Mapping[str, Any]


class Pairs:
    """Holds the language pairs that a list of models translates, directly or through English."""

    def __init__(self, models: Iterable[ServedModel]) -> None:
        self._models = list(models)
        self._direct: dict[str, set[str]] = {}
        for model in self._models:
            for source, targets in model.languages.targets_of.items():
                self._direct.setdefault(source, set()).update(targets)
        reached = set[str]().union(*self._direct.values())
        self.languages = sorted(reached.union(self._direct))
        self.usual_target = _PIVOT if _PIVOT in reached else min(reached, default=_PIVOT)

    def targets(self, source: str) -> list[str]:
        """List the languages that a source can be translated into. As in LibreTranslate, it is one itself."""
        direct = self._direct.get(source, set())
        return sorted({source, *direct, *(self._direct.get(_PIVOT, ()) if _PIVOT in direct else ())})

    def find(self, code: str) -> str:
        """Return the served language that a client's code names, or refuse the code."""
        if language := closest(code, self.languages):
            return language
        known = ", ".join(self.languages) or "none. Start the server with --languages"
        raise ApiError(f"{reprlib.repr(code)} is not supported. The languages are {known}.")

    def likeliest(self, ranked: list[dict[str, Any]], target: str) -> dict[str, Any]:
        """Choose among detected languages. Of those nearly as likely, one that can go into `target` wins."""
        close = (each for each in ranked if 2 * each["confidence"] >= ranked[0]["confidence"])
        return next((each for each in close if target in self.targets(each["language"])), ranked[0])

    def legs(self, source: str, target: str) -> list[Leg]:
        """Plan a translation: the first model that has the pair, or else two that meet in English."""
        if source == target:
            return []
        for model in self._models:
            if target in model.languages.targets_of.get(source, ()):
                return [Leg(model, model.languages.options(source, target))]
        if target not in self.targets(source):
            known = ", ".join(each for each in self.targets(source) if each != source) or "no other language"
            raise ApiError(f"No model translates {source} into {target}. {source} can go into {known}.")
        return self.legs(source, _PIVOT) + self.legs(_PIVOT, target)


class Detector:
    """Ranks languages by how likely a text is in each. It loads its model on first use. Thread-safe."""

    def __init__(self) -> None:
        self._identifier: Any = None
        self._loading = threading.Lock()

    def rank(self, texts: Iterable[str], languages: list[str]) -> list[dict[str, Any]]:
        """Give the three likeliest of these languages for the texts, each with a confidence in percent."""
        sample = "\n".join(filter(LETTER.search, texts))[:_CHARACTERS_TO_DETECT]
        if not sample:
            return [{"confidence": 0.0, "language": _PIVOT}]  # as in LibreTranslate
        weights: dict[str, float] = {}
        likeliest_other = 0.0  # it lowers the confidence for a text in a language that is not served
        for label, probability in self._load().rank(sample):
            if language := closest(label, languages):
                weights[language] = weights.get(language, 0) + probability
            else:
                likeliest_other = max(likeliest_other, probability)
        if not weights:
            raise ApiError("None of the served languages can be detected. Name the source language.")
        total = sum(weights.values()) + likeliest_other
        # A word such as "OK" tells the library nothing, and English wins that tie.
        ranked = sorted(weights, key=lambda each: (-weights[each], each != _PIVOT))[:3]
        return [{"confidence": round(100 * weights[each] / total, 1), "language": each} for each in ranked]

    def _load(self) -> Any:
        from py3langid.langid import MODEL_FILE, LanguageIdentifier

        with self._loading:
            if self._identifier is None:
                self._identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
        return self._identifier
