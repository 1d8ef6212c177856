"""Messages name an option by its Python keyword. The command line and the server each have their own name."""

from __future__ import annotations

import re
from collections.abc import Mapping

# A quoted value is the user's own text. A plain word such as "prefix" is an option only where it is the
# subject, or in a list of options.
_MENTION = re.compile(
    r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(?!\w)
    | (?:
        (?<![^\s(]) (?P<keyword> [a-z]+ (?:_[a-z]+)+ ) (?! [\w/\\=-] | \.\w )
        | (?: \A | (?<=[:,]\ ) ) (?P<word> [a-z]+ ) (?= \ must\ be | \ has\ no\ effect | , | \.\Z )
        | (?: (?<=[sS]et\ ) | (?<=[pP]ass\ ) | (?<=turn\ on\ ) ) (?P<setting> [a-z]+ ) (?= \ to\ | [ ,.] )
    ) (?P<flag> \ \(--[a-z-]+\) )?""",
    re.VERBOSE,
)


def rename_options(message: str, names: Mapping[str, str]) -> str:
    """`names` is by keyword. A flag in brackets after a keyword is dropped."""
    return _MENTION.sub(lambda found: names.get(_keyword(found), found[0]), message)


def mentioned_options(message: str) -> list[str]:
    """The words in a message that may be keywords, in order."""
    return list(filter(None, map(_keyword, _MENTION.finditer(message))))


def _keyword(found: re.Match[str]) -> str:
    return found["keyword"] or found["word"] or found["setting"] or ""
