"""Finds the language pairs that a model translates, and maps between its own codes and ISO's."""

import re
from collections.abc import Collection, Iterable, Sequence

from babel import Locale
from babel.core import get_global

from seq2onnx.errors import OptionError
from seq2onnx.options.tasks import language_pair
from seq2onnx.runtime.runner import Runner
from seq2onnx.tokenizer import Tokenizer

_NAMES = Locale("en").languages
_CODE = re.compile(r"([a-z]{2,3})(?:-([a-z]{4}))?(?:-([a-z]{2}|[0-9]{3}))?")
# Spellings of Argos, M2M100, NLLB and browsers that CLDR's aliases do not turn into LibreTranslate's.
_VARIETIES = {"zt": "zh-hant", "zh-tw": "zh-hant", "zh-hk": "zh-hant", "pb": "pt-br", "kor-hang": "ko"}
_LANGUAGES = {"no": "nb", "nor": "nb", "ns": "nso", "pbt": "ps"}
_LANGUAGES |= {"fil": "tl", "tgl": "tl", "twi": "tw", "tw": "tw"}  # CLDR prefers Filipino and Akan


def iso_code(code: str) -> str | None:
    """Spell any model's or client's language code as the server lists it, or give None if it is no language.

    A script or region stays only where it tells varieties apart: deu_Latn is de, but zho_Hant is zh-Hant.
    """
    code = code.lower().replace("_", "-")
    if not (found := _CODE.fullmatch(_VARIETIES.get(code, code))):
        return None
    language, script, region = found[1], (found[2] or "").title(), (found[3] or "").upper()
    alias = get_global("language_aliases").get(language, "")
    language = _LANGUAGES.get(language, alias if len(alias) == 2 else language)
    usual = get_global("likely_subtags").get(language, "")  # such as de_Latn_DE
    if language in ("mul", "und", "zxx") or not (usual or alias or language in _NAMES):
        return None
    if language == "zh" or (usual and script not in usual):
        return f"{language}-{script or 'Hans'}"
    return f"{language}-{region}" if f"{language}_{region}" in _NAMES else language


def closest(code: str, known: Collection[str]) -> str | None:
    """Find a language among the `known` ISO codes. de-AT finds de, and pt finds pt-BR if there is no pt."""
    if (wanted := iso_code(code)) is None or wanted in known:
        return wanted
    language, _, variety = wanted.partition("-")
    if len(variety) == 4 and code.lower() != language:  # another script would be unreadable
        return None
    return min((each for each in known if each.partition("-")[0] == language), key=len, default=None)


def language_name(code: str) -> str:
    """Return the English name of a language, or else its ISO code."""
    language, _, variety = code.partition("-")
    name = _NAMES.get(language, language) + (f" ({variety})" if variety else "")
    return str(_NAMES.get(code.replace("-", "_"), name))


class ModelLanguages:
    """Lists one model's language pairs in ISO codes, and gives the generation options that choose each.

    The pairs are those `declared`, or else those of its presets, or else all that its tokenizer names.
    """

    def __init__(self, runner: Runner, declared: Sequence[tuple[str, str]] = ()) -> None:
        tokenizer = runner.tokenizer
        self._presets = _presets(tokenizer)
        self._codes = _by_iso_code(tokenizer.languages.targets())
        self._takes_source = tokenizer.has_language_codes
        sources, targets = list(self._codes), list(self._codes)
        if not self._takes_source:  # a Marian model or an Argos package states its own pair
            source, target = (tokenizer.config.values.get(key) for key in ("source_lang", "target_lang"))
            sources = list(_by_iso_code([source])) if source else sources
            targets = list(self._codes | _by_iso_code([target or ""]))
        self.targets_of: dict[str, list[str]] = {}
        for source, target in declared or self._presets:
            source = _require(source, sources if self._takes_source else ())
            self.targets_of.setdefault(source, []).append(_require(target, targets if self._codes else ()))
        if targets and not (self.targets_of or runner.is_classifier):
            self.targets_of = dict.fromkeys(sources, targets)

    def options(self, source: str, target: str) -> dict[str, str]:
        """Return the generation options that make the model translate one of its pairs."""
        options = dict(self._presets.get((source, target), {"task": f"translation_{source}_to_{target}"}))
        if self._takes_source:
            options["src_lang"] = self._codes[source]
        if target in self._codes:
            options["tgt_lang"] = self._codes[target]
        return options


def _require(code: str, own: Collection[str]) -> str:
    """Return the ISO spelling of a code, which must be among a model's own if it has any."""
    if found := closest(code, own) if own else iso_code(code):
        return found
    remedy = f"It has {', '.join(sorted(own))}" if own else "Give an ISO code, such as de or pt-BR"
    raise OptionError(f"It has no language {code!r}. {remedy}.")


def _presets(tokenizer: Tokenizer) -> dict[tuple[str, str], dict[str, str]]:
    """Map each pair that has a preset, as T5's translation_en_to_de, to its task and its prefix."""
    found = {}
    for task, preset in (tokenizer.model_config.get("task_specific_params") or {}).items():
        source, target = map(iso_code, language_pair(task).values() or ("", ""))
        if source and target and isinstance(preset, dict):
            prefix = {"prefix": preset["prefix"]} if "prefix" in preset else {}
            found[source, target] = {"task": task, **prefix}
    return found


def _by_iso_code(codes: Iterable[str]) -> dict[str, str]:
    """Map ISO codes to a model's own. Of two spellings of one language, the shorter is the usual one."""
    return {iso: code for code in sorted(codes, key=len, reverse=True) if (iso := iso_code(code))}
