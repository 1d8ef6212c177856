"""Reads a gettext catalog, and fills its empty translations. All else in the file keeps its spelling."""

import gettext
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import regex
from babel.messages.plurals import get_plural

from seq2onnx.documents.icu import has_cases, language_tag, locale_of
from seq2onnx.documents.inline import Item, Tag, settled, split_tags
from seq2onnx.documents.json_messages import read_message
from seq2onnx.documents.segments import Document, Kind, Mark, Quoted, Slot, Template, Text, Translations
from seq2onnx.errors import InputError, OptionMessage, notify

_STRING = regex.compile(r'"((?:[^"\\\n]++|\\.)*+)"?')
_STRINGS = r'(?:\s*+"(?:[^"\\\n]++|\\.)*+")++'
_ENTRY = regex.compile(
    rf"""(?P<comments>(?:\s*+\#.*+)*+\s*+) (?P<context>msgctxt{_STRINGS}\s*+)?
    (?: msgid(?P<singular>{_STRINGS}) \s*+ (?:msgid_plural(?P<plural>{_STRINGS}) \s*+)?
        (?P<forms>(?:\s*+msgstr(?:\[\d++\])?(?P<form>{_STRINGS}))++)? )?""",
    regex.VERBOSE,
)
_FLAGS = regex.compile(r"(?m)^#([,~])(.*)")  # an obsolete entry's own flags stand before its #~
_FORMAT = regex.compile(r"(?<![^\s,])(?!no-)([\w+-]{1,20})-format")
_PREVIOUS = regex.compile(r"(?m)^(?=#\|)|\Z")
_ESCAPE = regex.compile(r"\\([0-7]{1,3}|.)")
_ESCAPED = dict(zip('abfnrtv"\\', '\a\b\f\n\r\t\v"\\', strict=True))
_ESCAPES = dict.fromkeys(range(32)) | {ord(character): f"\\{name}" for name, character in _ESCAPED.items()}
_RULE = regex.compile(r"\s*+nplurals\s*+=\s*+([1-9])\s*+;\s*+plural\s*+=([^;]++)")
_ENGLISH_RULE = "nplurals=2; plural=(n != 1);"
_UTF8 = "text/plain; charset=UTF-8"
_COUNT = regex.compile(r"%.*[diu]|%n|.*<PRI.*|.*\b(?:n|num|number|count)\b.*")
# As in "_Open", "Save &As" and "E&xit", but not in "R&D", "file_name" or "&amp;".
_SHORTCUT = regex.compile(r"(?! )([\p{L} ]{0,20})((?<!\S)[&_]|&(?=\p{Ll}))(\p{L}[\p{L} ]{0,24}[.…:]{0,3})")
_NAMED = regex.compile(r"%(?:[({]|<(?!PRI)|\d++\$|L?\d++\Z|n\Z)|\{\w|\$")


class _Syntax(NamedTuple):
    """A kind of format string: what its directives look like, and how to escape what would start one."""

    directive: regex.Pattern[str]  # it also matches an escape, which is a doubled character
    special: str
    replacement: str = r"\g<0>\g<0>"

    def escape(self, text: str) -> str:
        return str(regex.sub(self.special, self.replacement, text))


_FIELD = r"\{(?:[^{}]++|\{[^{}]*+\})*+\}"
# C's %<PRIu64> and Ruby's %<name>s, which are no tags.
_ANGLED = r"%[-+#\d*.$]*+<PRI\w++>|%<\w++>[\d.]*+[a-z]"
_CONVERSION = r"%(?:\([^()]*+\)|\d++\$)?[-+ #0'_^]*+[\d*.$]*+[hlLqjzt]{0,2}[a-zA-Z@]"
_PRINTF = _Syntax(regex.compile(rf"(%%|%\{{\w++\}}|{_ANGLED}|{_CONVERSION})"), "%")
_BRACES = _Syntax(regex.compile(rf"(\{{\{{|\}}\}}|{_FIELD})"), "[{}]")
_NUMBERED = _Syntax(regex.compile(r"(%L?\d++|%n)"), r"%(?=L?[\dn])", "% ")
_PLAIN = _Syntax(regex.compile(r"(?!)"), "(?!)")
# By the flag of an entry, such as c-format. Any other is taken for printf's.
_SYNTAXES = {
    **dict.fromkeys(("python-brace", "csharp", "rust", "c++"), _BRACES),
    **dict.fromkeys(("qt", "qt-plural", "kde", "kde-kuit"), _NUMBERED),
    "java": _Syntax(regex.compile(f"(''|{_FIELD})"), r"'|([{}]+)", r"'\1'"),
    "perl-brace": _Syntax(regex.compile(r"(\{\w++\})"), r"\{(?=\w)", "{ "),
    "sh": _Syntax(regex.compile(r"(\$\{\w++\}|\$\w++)"), r"\$", "＄"),
}


def read(text: str, language: str | None) -> Document[str]:
    """Read a .po or .pot file. Its plural forms follow its header, or else the target `language`."""
    *entries, end = _entries(text)
    has_header = bool(entries) and not entries[0][0]["context"] and not _decoded(entries[0][0]["singular"])
    header, line = entries.pop(0) if has_header else (_ENTRY.match('msgid ""\nmsgstr ""'), 1)
    given = dict(field.partition(":")[::2] for field in _decoded(header["form"]).splitlines())
    fields = given | _changes(given, language, any(entry["plural"] for entry, _ in entries))
    value = _encoded("".join(f"{name}:{value}\n" for name, value in fields.items()))
    opening = header[0] if fields == given else header.string[: header.start("form")] + value
    counts = _counts(fields.get("Plural-Forms", "").strip() or _ENGLISH_RULE, line)
    messages = (_Entry(entry, line, counts, language) for entry, line in entries)
    return Template([opening, "" if has_header else "\n\n", *messages, end[0][0]])


def _entries(text: str) -> Iterator[tuple[regex.Match[str], int]]:
    """Yield each entry with the line of its msgid, and last the comments that end the file."""
    at, line = 0, 1
    while True:
        entry = _ENTRY.match(text, at)
        yield entry, line + entry["comments"].count("\n")
        at, line = entry.end(), line + entry[0].count("\n")
        if not entry["forms"]:
            if entry.end("comments") == len(text):
                return
            raise InputError(f"Line {line}: a msgid or msgstr is missing or badly quoted. Correct it.")


def _changes(header: Mapping[str, str], language: str | None, has_plurals: bool) -> dict[str, str]:
    """Return the fields that a header needs in order to describe the translated file."""
    own, rule = header.get("Language", "").strip(), header.get("Plural-Forms", "").strip()
    changes = {} if header.get("Content-Type", "").lower().endswith("=utf-8") else {"Content-Type": _UTF8}
    if language and not own:
        changes["Language"] = language_tag(language).replace("-", "_")
    if "INTEGER" in rule or (has_plurals and not rule):
        if not (language or own):
            notify(OptionMessage("The catalog gets English's plural rule. For another, set `tgt_lang`."))
        changes["Plural-Forms"] = str(get_plural(locale_of(language or own or "en")))
    return {name: f" {value}" for name, value in changes.items()}


def _counts(rule: str, line: int) -> list[list[int]]:
    """List some of the numbers that each plural form is used for."""
    try:
        found = _RULE.match(rule)
        counts, form_of = [list[int]() for _ in range(int(found[1]))], gettext.c2py(found[2].strip())
        for number in (*range(200), 1_000_000):
            counts[form_of(number)].append(number)
    except (TypeError, ValueError, LookupError, ZeroDivisionError) as error:
        raise InputError(f"Line {line}: the header's Plural-Forms is not valid. Correct it.") from error
    return counts


class _Entry:
    """One message. Its empty forms get translations, and it is then marked fuzzy for review."""

    def __init__(
        self, entry: regex.Match[str], line: int, counts: list[list[int]], language: str | None
    ) -> None:
        self._entry, self._forms = entry, entry.captures("form")
        self._flags = flags = [None, *_FLAGS.finditer(entry["comments"])][-1]
        formats = _FORMAT.findall(flags[2]) if flags and flags[1] == "," else []
        syntax = _SYNTAXES.get(formats[-1], _PRINTF) if formats else _PLAIN
        singular, messages = _decoded(entry["singular"]), list[tuple[str, int | None]]()
        if entry["plural"]:
            messages += [_plural_form(singular, _decoded(entry["plural"]), each, syntax) for each in counts]
            self._forms += [' ""'] * (len(counts) - len(self._forms))
        self._slots = {
            index: read_message(text, language, line) if has_cases(text) else _slot(text, syntax, count, line)
            for index, (text, count) in enumerate(messages or [(singular, None)])
            if not _decoded(self._forms[index])
        }
        self._forms = self._forms[: len(messages) or 1]
        self.segments = Template(self._slots.values()).segments

    def write(self, translations: Translations) -> str:
        entry, slots = self._entry, self._slots
        if not any(segment in translations for segment in self.segments):
            return str(entry[0])
        forms = (
            (f"msgstr[{index}]" if entry["plural"] else "msgstr")
            + (_encoded(slots[index].write(translations)) if index in slots else form)
            for index, form in enumerate(self._forms)
        )
        message: str = entry.string[entry.end("comments") : entry.start("forms")]
        return _marked(entry["comments"], self._flags) + message + "\n".join(forms)


def _marked(comments: str, flags: regex.Match[str] | None) -> str:
    """Add the flag fuzzy to an entry's comments, in which `flags` is the last line with #, or #~."""
    if flags and flags[1] == ",":
        at, added = flags.start(2), "" if "fuzzy" in flags[2] else " fuzzy,"
    else:
        at, added = _PREVIOUS.search(comments, flags.end() if flags else 0).start(), "#, fuzzy\n"
    return comments[:at] + added + comments[at:]


def _plural_form(singular: str, plural: str, counts: Sequence[int], syntax: _Syntax) -> tuple[str, int]:
    """Choose the message to translate for the plural form of these counts, and a count to show the model."""
    # A form that also serves 21 must show its number, which "One file" does not.
    shows_count = syntax.directive.findall(singular) == syntax.directive.findall(plural)
    if 1 in counts and (max(counts) == 1 or (shows_count and 2 not in counts)):
        return singular, 1
    return plural, next((count for count in counts if count > 1), 0)


def _slot(message: str, syntax: _Syntax, count: int | None, line: int) -> Document[str]:
    """Make a segment of a message. The model reads `count` in place of the directive that shows it."""
    directives = [each for each in syntax.directive.findall(message) if each != each[0] * 2]
    counting = [each for each in directives if len(directives) == 1 or _COUNT.fullmatch(each)]
    is_counted = count is not None and len(counting) == 1

    def items(text: str) -> Iterator[Item]:
        for index, part in enumerate(syntax.directive.split(text)):
            if index % 2 and part != part[0] * 2:
                reads = str(count) if is_counted and part == counting[0] else ""
                yield Mark(Kind.WORD, part, reads, is_ordered=not _NAMED.match(part))
            elif index % 2:
                yield Text(part[0], part)
            else:
                for each in filter(None, regex.split("(\n)", part)):
                    yield Mark(Kind.POINT, each, each) if each == "\n" else Text(each, each)

    run: list[Item | Tag] = []
    words = message
    # The letter of a menu's shortcut may not be in the translation, so its first letter takes the sign.
    if shortcut := _SHORTCUT.fullmatch(message):
        run, words = [Mark(Kind.POINT, shortcut[2])], shortcut[1] + shortcut[3]
    for index, part in enumerate(regex.split(f"(?<!%)({_ANGLED})", words)):
        run += items(part) if index % 2 else split_tags(part, items)
    # A tag that holds a directive may not move past an unnamed one.
    has_order = len(directives) > 1 and not all(map(_NAMED.match, directives))
    if has_order and any(isinstance(tag, Tag) and syntax.directive.search(tag.source) for tag in run):
        run = [Mark(Kind.WORD, tag.source, is_ordered=True) if isinstance(tag, Tag) else tag for tag in run]
    return Quoted(Slot(settled(run, line), syntax.escape, line), message, str)


def _decoded(strings: str) -> str:
    def character(found: regex.Match[str]) -> str:
        return chr(int(found[1], 8)) if found[1][0] in "01234567" else str(_ESCAPED.get(found[1], found[0]))

    return str(_ESCAPE.sub(character, "".join(_STRING.findall(strings))))


def _encoded(text: str) -> str:
    """Quote a text as gettext does, with a string for each of its lines."""
    lines = [f'"{line.translate(_ESCAPES)}"' for line in text.splitlines(keepends=True)]
    return " " + "\n".join(lines if len(lines) == 1 else ['""', *lines])
