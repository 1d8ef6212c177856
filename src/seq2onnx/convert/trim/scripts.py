"""Finds the Unicode scripts, such as Latin, of names and of texts. A script is its four-letter code."""

from __future__ import annotations

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from collections.abc import Set as AbstractSet

from seq2onnx.errors import OptionError

_SHARED = {"Zyyy", "Zinh"}  # digits, punctuation, symbols and combining marks
# Languages that are often named where their scripts are meant.
_WRITTEN_IN = {"Chinese": "Han", "Japanese": "Han, Hiragana, Katakana", "Korean": "Hangul"}
# A script with a smaller share of a text's letters only appears in it, as in a quoted name.
_LEAST_SHARE = 0.005


def parse_scripts(names: str | Sequence[str]) -> frozenset[str]:
    """Return the codes of scripts given as names (Latin) or codes (Latn), in a list or between commas."""
    from fontTools.unicodedata import Scripts

    listed = [names] if isinstance(names, str) else names
    if not isinstance(listed, Sequence) or not all(isinstance(name, str) for name in listed):
        raise OptionError.naming("`trim_to_scripts` takes names such as Latin, not {}.", repr(names))
    known = {_key(spelling): code for code, name in Scripts.NAMES.items() for spelling in (code, name)}
    given = [name.strip() for each in listed for name in each.split(",") if name.strip()]
    if not given:
        raise OptionError.naming("`trim_to_scripts` is empty. Name scripts such as Latin,Cyrillic.")
    for name in given:
        if _key(name) not in known:
            spelled = {_key(script): script for script in Scripts.NAMES.values()}
            spelled |= {_key(language): scripts for language, scripts in _WRITTEN_IN.items()}
            nearest = [spelled[key] for key in difflib.get_close_matches(_key(name), spelled, 3, 0.3)]
            advice = f"The nearest names are {', '.join(nearest)}" if nearest else "Names look like Latin"
            raise OptionError(f"Unicode has no script {name!r}. {advice}.")
    return frozenset(known[_key(name)] for name in given)


def scripts_of(texts: Iterable[str]) -> frozenset[str]:
    """Return the scripts that these texts are written in, ignoring those that they barely use."""
    from fontTools.unicodedata import script

    characters, counts = Counter[str](), Counter[str]()
    for text in texts:
        characters.update(text)
    for character, count in characters.items():
        counts[script(character)] += count
    letters = {code: count for code, count in counts.items() if code not in _SHARED}
    return frozenset(code for code, count in letters.items() if count >= _LEAST_SHARE * sum(letters.values()))


def characters_in(characters: Iterable[str], scripts: AbstractSet[str]) -> set[str]:
    """Return those of the characters that these scripts use, or that all scripts share."""
    from fontTools.unicodedata import script_extension

    return {character for character in characters if script_extension(character) & {*scripts, *_SHARED}}


def _key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()
