"""Reads ICU MessageFormat, in which a plural or a select has a message for each case.

A sentence around one plural is translated whole for each case, as its other words may agree with the number.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import NamedTuple, NoReturn

import regex
from babel import Locale, UnknownLocaleError

from seq2onnx.documents.inline import Item, Tag, settled, split_tags
from seq2onnx.documents.placeholders import ICU_CHOICE, TAG
from seq2onnx.documents.segments import (
    Document,
    Kind,
    Mark,
    Quoted,
    Slot,
    Template,
    Text,
    Translations,
    check_depth,
)
from seq2onnx.errors import InputError, OptionError

_CATEGORIES = ("zero", "one", "two", "few", "many", "other")
_MOST_VARIANTS = 36  # of one message, over all the combinations of its cases

_CHOICE = regex.compile(rf"{ICU_CHOICE}(?:\s*+offset:\s*+\d++)?")
_CASE = regex.compile(r"\s*+(=?[^\s{}]++)\s*+\{")
_END = regex.compile(r"\s*+\}")
_ARGUMENT = regex.compile(
    r"\{\{[^{}]*+\}\}|\{\s*+([^\s{},]*+)\s*+(?:,(?:[^{}']++|'[^']*+'|\{[^{}]*+\})*+)?\}"
)
_TAG = regex.compile(TAG)
# By whether the text is inside a plural, where # is syntax too.
_SYNTAX = {False: "{}", True: "{}#"}
_LINE_BREAK = regex.compile(r"\r\n?|\n")
_TEXT = {
    key: regex.compile(rf"''|'(?P<quoted>[{syntax}<](?:[^']++|'')*+)'?|[^{syntax}<'\r\n]++|[<']")
    for key, syntax in _SYNTAX.items()
}
_NEEDS_QUOTING = {
    key: regex.compile(rf"(?P<syntax>(?:[{syntax}]|<(?![\s=]))[{syntax}<']*+)|'(?=[{syntax}<>|']|\Z)")
    for key, syntax in _SYNTAX.items()
}
# Text that means the same inside a case and outside it, up to a word's edge.
_MOVABLE_START = regex.compile(r"(?:(?:[^{}'#<\s]++|\{\w++\})*+\s)*+")
_MOVABLE_END = regex.compile(r"(?r)(?=[\s.,:!?])(?:[^{}'#<>]|\{\w+\})*")


@dataclass
class _Case:
    """One case of a plural or a select, such as `one {# file}`."""

    key: str
    opening: str
    message: list[_Node]


@dataclass
class _Choice:
    """A plural or a select."""

    opening: str
    cases: list[_Case]
    closing: str
    is_plural: bool


_Node = Item | Tag | _Choice
_Escape = Callable[[str, bool], str]  # takes a text, and whether it is inside a plural


class Host(NamedTuple):
    """Another format, which spells the text and tags between a message's braces in its own way."""

    run: regex.Pattern[str]  # matches them, up to the next piece of ICU syntax
    read: Callable[[str], Iterable[Item | Tag]]
    escape: _Escape


def read(text: str, language: str | None = None, line: int = 1, host: Host | None = None) -> Document[str]:
    """Read a message. Given the target `language`, each plural gains the cases that it needs."""
    parser = _Parser(text, language, line, host)
    message = parser.message()
    if parser.at < len(text):
        parser.fail("a } closes nothing")
    document = _document(message, False, line, host.escape if host else escape)
    return document if parser.has_added_cases else Quoted(document, text, str)


def has_cases(text: str) -> bool:
    """Tell whether a text holds a plural or a select, which no other syntax has."""
    return bool(_CHOICE.search(text))


def locale_of(language: str) -> Locale:
    """Find the locale of a language code in any model's spelling: "de", "de_DE", "deu_Latn" or ">>deu<<"."""
    code = language.strip("<>_").replace("-", "_")
    for name in (code, code.partition("_")[0]):
        try:
            return Locale.parse(name)
        except (UnknownLocaleError, ValueError):
            continue
    raise OptionError.naming(
        "No plural rules are known for {!r}. Give `tgt_lang` as a code such as de.", language
    )


def language_tag(language: str) -> str:
    """Spell a model's language code as files do: "deu_Latn" is de, and "pt_BR" is pt-BR."""
    given = regex.findall("[a-z]++", language.lower())
    try:
        locale = locale_of(language)
    except OptionError:  # a rare language, whose code is kept
        return "-".join(given)
    subtags = (each for each in (locale.script, locale.territory) if each and each.lower() in given[1:])
    return "-".join([locale.language, *subtags])


@cache
def plural_samples(language: str, ordinal: bool = False) -> dict[str, int]:
    """Give a sample number for each of a language's plural categories, or 2 if it holds only fractions."""
    locale = locale_of(language)
    rule = locale.ordinal_form if ordinal else locale.plural_form
    samples = {rule(number): number for number in (1_000_000, 0, *range(200, 1, -1))}
    samples |= {"one": 1} if rule(1) == "one" else {}
    return {name: samples.get(name, 2) for name in _CATEGORIES if name in {*rule.tags, "other"}}


def escape(text: str, in_plural: bool = False) -> str:
    """Quote what ICU would take for syntax. An apostrophe is doubled only where it would open a quotation."""

    def quoted(found: regex.Match[str]) -> str:
        return "'{}'".format(found[0].replace("'", "''")) if found["syntax"] else "''"

    return str(_NEEDS_QUOTING[in_plural].sub(quoted, text))


class _Parser:
    """Parses a message by recursive descent."""

    def __init__(self, text: str, language: str | None, line: int, host: Host | None) -> None:
        self._text, self._language, self._line, self._host = text, language, line, host
        self.at = 0
        self.has_added_cases = False

    def fail(self, problem: str) -> NoReturn:
        line = self._line + self._text.count("\n", 0, self.at)
        raise InputError(
            f"Line {line}: the ICU message is invalid at {self._text[self.at : self.at + 20]!r}: {problem}. "
            "Correct it, or quote a literal brace as '{'."
        )

    def message(self, depth: int = 0, count: str | None = None) -> list[_Node]:
        """Parse up to a closing brace or the end. `count` is the argument of the plural around it, if any."""
        check_depth(depth, self._line)
        nodes: list[_Node] = []
        while self.at < len(self._text) and self._text[self.at] != "}":
            if found := self._take(_CHOICE):
                nodes.append(self._choice(found, depth, count))
            elif found := self._take(_ARGUMENT):
                nodes.append(Mark(Kind.WORD, found[0], is_ordered=found[1] == ""))
            elif self._host and (found := self._take(self._host.run)):
                nodes += self._host.read(found[0])
            elif found := self._take(_TAG):
                nodes += split_tags(found[0], lambda _: ())
            elif found := self._take(_TEXT[count is not None]):
                nodes.append(Text((found["quoted"] or found[0]).replace("''", "'"), found[0]))
            elif found := self._take(_LINE_BREAK):
                nodes.append(Mark(Kind.POINT, found[0], "\n"))
            elif self._text[self.at] == "#":
                nodes.append(Mark(Kind.WORD, "#"))
                self.at += 1
            else:
                self.fail("this is no argument")
        return nodes

    def _take(self, pattern: regex.Pattern[str]) -> regex.Match[str] | None:
        if found := pattern.match(self._text, self.at):
            self.at = found.end()
        return found

    def _choice(self, opening: regex.Match[str], depth: int, count: str | None) -> _Choice:
        name, kind = opening[1], opening[2]
        cases = []
        while found := self._take(_CASE):
            cases.append(
                _Case(found[1], found[0], self.message(depth + 1, count if kind == "select" else name))
            )
            if not self._take(_END):
                self.fail("a case is not closed")
        closing = self._take(_END) or self.fail(f"the {kind} is not closed")
        keys = [case.key for case in cases]
        if "other" not in keys and not (self._host and kind == "select"):  # Angular needs none
            self.fail(f"the {kind} has no case `other`")
        if kind != "select":
            samples = plural_samples(self._language or "en", kind == "selectordinal")
            at = keys.index("other")
            added = [key for key in samples if self._language and key not in keys]
            cases[at:at] = [_Case(key, f" {key} {{", cases[at].message) for key in added]
            self.has_added_cases |= bool(added)
            for case in cases:
                sample = (
                    case.key[1:] if case.key[0] == "=" else samples.get(case.key, int(case.key == "one") or 2)
                )
                case.message = [_counting(node, name, str(sample)) for node in case.message]
        return _Choice(opening[0], cases, closing[0], kind != "select")


def _counting(node: _Node, name: str, sample: str) -> _Node:
    """Have the model read a sample number in place of a plural's count, so that the words agree with it."""
    is_count = isinstance(node, Mark) and node.source.replace(" ", "") in (
        "#",
        f"{{{name}}}",
        f"{{{name},number}}",
    )
    return Mark(Kind.WORD, node.source, sample) if isinstance(node, Mark) and is_count else node


def _document(message: Sequence[_Node], in_plural: bool, line: int, escape: _Escape) -> Document[str]:
    """Make a document of a message. Where it can be done, each case becomes the whole message."""
    choices = [(node.is_plural, at, node) for at, node in enumerate(message) if isinstance(node, _Choice)]
    has_count = any("#" in str(node.source) for node in message if not isinstance(node, _Choice))
    # A # that was moved into another choice would change its meaning.
    if choices and not has_count and _variants(message) <= _MOST_VARIANTS:
        is_plural, at, choice = min(choices)
        if not is_plural or len(choices) == 1:
            return _Cases(choice, message[:at], message[at + 1 :], in_plural, line, escape)
    run = [
        Mark(Kind.WORD, _Cases(node, [], [], in_plural, line, escape)) if isinstance(node, _Choice) else node
        for node in message
    ]
    return Slot(settled(run, line), lambda text: escape(text, in_plural), line)


def _common_prefix(texts: Sequence[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 (these are no paths)


def _variants(message: Sequence[_Node]) -> int:
    choices = (node for node in message if isinstance(node, _Choice))
    return prod(
        min(_MOST_VARIANTS + 1, sum(_variants(case.message) for case in each.cases)) for each in choices
    )


class _Cases:
    """A plural or a select, with the text `before` and `after` it moved into each of its cases."""

    def __init__(
        self,
        choice: _Choice,
        before: Sequence[_Node],
        after: Sequence[_Node],
        in_plural: bool,
        line: int,
        escape: _Escape,
    ) -> None:
        self._choice, self._has_before, self._has_after = choice, bool(before), bool(after)
        in_plural |= choice.is_plural
        self._messages = [
            _document([*before, *case.message, *after], in_plural, line, escape) for case in choice.cases
        ]
        self.segments = Template(self._messages).segments

    def write(self, translations: Translations) -> str:
        """Write the cases, and move the words that they all share back outside."""
        texts = [message.write(translations) for message in self._messages]
        start = _MOVABLE_START.match(_common_prefix(texts))[0] if self._has_before else ""
        texts = [text.removeprefix(start) for text in texts]
        shared = _common_prefix([text[::-1] for text in texts])[::-1]
        end = found[0] if self._has_after and (found := _MOVABLE_END.match(shared)) else ""
        if any(text.removesuffix(end).endswith("'") for text in texts):  # it would quote the closing brace
            end = ""
        cases = (
            f"{case.opening}{text.removesuffix(end)}}}"
            for case, text in zip(self._choice.cases, texts, strict=True)
        )
        return "".join([start, self._choice.opening, *cases, self._choice.closing, end])
