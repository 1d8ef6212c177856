"""Tells a glossary's header from a term, and chooses its source and target columns."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from babel import Locale
from babel.core import get_global

from seq2onnx.errors import InputError, notify
from seq2onnx.jobs.rows import fold, listing

# A language and then any script or region, in lower case: ("de",), ("pt", "br") or ("zh", "hant").
Language = tuple[str, ...]

_ROLES = {
    **dict.fromkeys(("source", "src", "from", "term", "original"), "source"),
    **dict.fromkeys(("target", "tgt", "to", "translation", "translated"), "target"),
}
_ROLE = re.compile(f"({'|'.join(_ROLES)})(?:[ _-]?(?:term|text|language|word))?s?")
_CODE = re.compile(r"[a-z]{2,3}(?:[-_](?:[a-z]{4}|[a-z]{2}|[0-9]{3})){0,2}")
_NAMED_IN = ("en", "de", "es", "fr", "it", "ja", "ko", "nl", "pl", "pt", "ru", "tr", "zh")
# Most codes are words too, as in `to,zu` or `it,es`. One of these makes a row of codes a header,
_USUAL_CODES = ("en", "de", "fr", "nl", "pl", "pt", "ru", "ko", "zh")
# unless the other cell is one of these, as in `in,en` or `from,de`.
_ENGLISH_WORDS = ("am", "an", "as", "be", "from", "in", "is", "my", "or", "so", "to")
_ROW_NUMBERS = ("id", "no", "nr")  # in the first of several columns, these are not languages


@dataclass(frozen=True)
class Heading:
    """A glossary cell read as a column heading, with the role (source or target) and language it names."""

    text: str
    role: str | None = None
    language: Language | None = None
    is_doubtful: bool = False  # it may as well be a word


class Header:
    """Judges whether one row is a glossary's header, and which columns it names."""

    def __init__(self, cells: Sequence[str], src_lang: str | None, tgt_lang: str | None) -> None:
        self._codes = {"source": src_lang or "", "target": tgt_lang or ""}
        wanted = {language[0] for language in map(_parse_code, self._codes.values()) if language}
        self._headings = [_read_heading(cell, wanted) for cell in cells]
        if len(cells) > 2 and fold(cells[0]) in _ROW_NUMBERS and self._headings[0].is_doubtful:
            self._headings[0] = Heading(cells[0])
        self._languages = {index: each.language for index, each in enumerate(self._headings) if each.language}

    @property
    def is_possible(self) -> bool:
        """Whether a row could be a glossary's header: two of its cells name different languages or roles.

        `German,Deutsch` and `source,source` are terms.
        """
        return len({each.language or each.role for each in self._headings} - {None}) > 1

    @property
    def is_likely(self) -> bool:
        """Whether a glossary's row is more likely its header than a pair of terms."""
        if {"source", "target"} <= {each.role for each in self._headings}:
            return True
        named = [each for each in self._headings if each.language or each.role]
        if len(named) == 2 and any(each.is_doubtful and fold(each.text) in _ENGLISH_WORDS for each in named):
            return False
        return self.is_possible and not all(each.is_doubtful for each in named)

    def columns(self, path: Path) -> tuple[int, int]:
        """Return the indices of the source and the target column."""
        source, target = self._find("source", path), self._find("target", path)
        if source is not None and source == target:
            target = None
        if source is not None and target is not None:
            return source, target
        free = [index for index in self._languages if index not in (source, target)]
        source = free.pop(0) if source is None and free else source
        target = free.pop(0) if target is None and free else target
        if source is None or target is None:
            raise InputError(f"The header of {path} is unclear. Head two of its columns source and target.")
        if free:
            notify(
                f"{path} has several languages, and is read from {self._headings[source].text!r} to "
                f"{self._headings[target].text!r}. Choose others with --src-lang and --tgt-lang, or with a "
                "--task such as translation_en_to_de."
            )
        return source, target

    def _find(self, role: str, path: Path) -> int | None:
        """Return the index of a glossary's source or target column, found by its language or its heading."""
        code = self._codes[role]
        wanted = _parse_code(code)
        names = listing([each.text for each in self._headings if each.text])
        fitting = _closest(self._languages, wanted) if wanted else []
        with_role = [index for index, each in enumerate(self._headings) if each.role == role]
        # Beside "Source term", a column "Source language" holds only codes.
        with_role.sort(key=lambda index: "language" in fold(self._headings[index].text))
        if len(fitting) > 1:
            raise InputError(f"Several columns of {path} fit {code!r}: it has {names}. Head one {code!r}.")
        if wanted and not fitting and not with_role:
            if len(self._languages) > 2:
                raise InputError(f"{path} has no column for {code!r}: it has {names}. Head one {code!r}.")
            notify(f"{path} has no column for {code!r}: it has {names}. Check that it is the right glossary.")
        return next(iter(fitting or with_role), None)


def _closest(languages: dict[int, Language], wanted: Language) -> list[int]:
    """Return the columns of the wanted language that best fit its script and region."""
    script, *_ = likely = _completed(wanted)
    fits = {
        index: (each == wanted, _completed(each) == likely, _completed(each)[0] == script)
        for index, each in languages.items()
        if each[0] == wanted[0]
    }
    best = max(fits.values(), default=None)
    return [index for index, fit in fits.items() if fit == best]


def _completed(language: Language) -> tuple[str, str]:
    """Return a language's script and region, or the usual ones: zh-TW is written in Traditional Chinese."""
    code, *subtags = language
    script = next((each.title() for each in subtags if len(each) == 4), "")
    region = next((each.upper() for each in subtags if len(each) < 4), "")
    usual = get_global("likely_subtags")
    found = usual.get(f"{code}_{script or region}") or usual.get(code) or "__"
    _, usual_script, usual_region = found.split("_")
    return script or usual_script, region or usual_region


def _read_heading(cell: str, wanted: set[str]) -> Heading:
    """Read a cell such as "Source term", "Target (de)", "pt-BR", "Deutsch" or "Chinese (Simplified)"."""
    name, _, note = (part.strip(" )") for part in fold(cell).partition("("))
    role = _ROLES[found[1]] if (found := _ROLE.fullmatch(name)) else None
    if role:
        language = _names().get(note) or _parse_code(note)
        return Heading(cell, role, language, is_doubtful=name in ("from", "to"))
    if language := _names().get(name.removesuffix(" term")):
        return Heading(cell, language=language + _qualifiers().get(note, ()))
    if not (language := _parse_code(name)):
        return Heading(cell)
    is_wanted = language[0] in wanted
    is_known = len(language[0]) == 2 and language[0] in Locale("en").languages
    if not (is_wanted or is_known or (len(language) > 1 and language[0] in get_global("likely_subtags"))):
        return Heading(cell)
    is_word = len(language) == 1 and language[0] not in _USUAL_CODES
    return Heading(cell, language=language, is_doubtful=is_word and not is_wanted)


def _parse_code(code: str) -> Language | None:
    """Split a language code into subtags, and normalize the language: de, deu and ger are the same."""
    code = code.lower().strip("<>_")  # a model may spell it >>deu<< or __de__
    if not _CODE.fullmatch(code):
        return None
    language, *subtags = code.replace("-", "_").split("_")
    language = get_global("language_aliases").get(language, language).partition("_")[0]
    return ("nb" if language == "no" else language, *subtags)


@cache
def _names() -> dict[str, Language]:
    """Map the names of languages to their codes. English is listed last, so that its names win."""
    return {
        fold(name): language
        for locale in reversed(_NAMED_IN)
        for code, name in Locale(locale).languages.items()
        if (language := _parse_code(code)) and (locale == "en" or len(language[0]) == 2)
    }


@cache
def _qualifiers() -> dict[str, tuple[str]]:
    english = Locale("en")
    return {fold(name): (code.lower(),) for code, name in {**english.territories, **english.scripts}.items()}
