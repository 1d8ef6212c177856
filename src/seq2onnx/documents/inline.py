"""Turns a run of text and inline tags into a segment's items, for the formats that are written in tags."""

import html
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import regex

from seq2onnx.documents.placeholders import ORDERED, TAG, VERBATIM
from seq2onnx.documents.segments import Document, Kind, Mark, Quoted, Slot, Template, Text, check_depth

Escape = Callable[[str], str]

# Elements of HTML, DocBook and DITA that hold code.
CODE = frozenset(
    "code kbd pre samp script style tt var math svg textarea "  # noqa: SIM905
    "codeblock codeph filename filepath literal programlisting screen".split()
)
ATTRIBUTE = r"""(?P<key>[^\s/>][^\s/>=]*+)(?:\s*+=\s*+(?P<value>"[^"]*+"?|'[^']*+'?|[^\s>]*+))?"""

_ATTRIBUTE = regex.compile(ATTRIBUTE)
# An escape ends a URL and starts no placeholder, unless it is the ampersand of a query.
_ESCAPE = regex.compile(r"&(?!amp;\w)#?\w++;|\\\W")
_TAG = regex.compile(f"({TAG})")
_EDGES = regex.compile(r"(\A[ \t\r\n\f]++|(?<![ \t\r\n\f])[ \t\r\n\f]++\Z)")
_SPACES = regex.compile(r"[ \t\r\n\f]++")


class Tag(NamedTuple):
    """An inline tag that may have no partner. Its kind is WORD if it is empty, as an image is."""

    kind: Kind
    name: str
    source: str | Document[str]


Item = Text | Mark


def text_items(source: str, unescape: Escape = html.unescape) -> list[Item]:
    """Read a run of text. Its line wraps become spaces, and its URLs and placeholders keep their spelling."""
    items, end = list[Item](), 0
    shown = _ESCAPE.sub(lambda found: "<" * len(found[0]), source)
    for start, stop in [*(found.span() for found in VERBATIM.finditer(shown)), (len(source), len(source))]:
        items += [
            Text(unescape(_SPACES.sub(" ", each)), each) for each in _EDGES.split(source[end:start]) if each
        ]
        if part := source[start:stop]:
            items.append(Mark(Kind.WORD, part, is_ordered=bool(ORDERED.search(part))))
        end = stop
    return items


def kept(text: Text) -> Mark:
    """Make a mark of text that is not to be translated."""
    return Mark(Kind.POINT, text.source, " ") if text.plain.isspace() else Mark(Kind.WORD, text.source)


def split_tags(text: str, read: Callable[[str], Iterable[Item]]) -> Iterator[Item | Tag]:
    """Yield the tags in a text that is not HTML, such as a subtitle, and what `read` makes of the rest."""
    for index, part in enumerate(_TAG.split(text)):
        if index % 2:
            kind = Kind.CLOSE if part[1] == "/" else Kind.WORD if part[-2] == "/" else Kind.OPEN
            yield Tag(kind, tag_name(part), part)
        elif part:
            yield from read(part)


def tag_name(tag: str) -> str:
    """Return a tag's name in lower case, without the classes that WebVTT puts after a dot."""
    return str(regex.search(r"[\w:-]++", tag)[0].lower())


def settled(run: Sequence[Item | Tag], line: int) -> list[Item]:
    """Turn a run's tags into marks, and fix the white space at its edges in place.

    A tag is a POINT if it has no partner, or if it overlaps another pair.
    """
    kinds, opened = {}, list[tuple[str, int]]()
    for index, tag in enumerate(run):
        if not isinstance(tag, Tag):
            continue
        if tag.kind is Kind.OPEN:
            opened.append((tag.name, index))
            check_depth(len(opened), line)
        elif tag.kind is Kind.WORD:
            kinds[index] = Kind.WORD if _stands_for_a_word(run, index) else Kind.POINT
        elif opened and opened[-1][0] == tag.name:
            kinds[opened.pop()[1]], kinds[index] = Kind.OPEN, Kind.CLOSE
        elif tag.name in dict(opened):
            while opened.pop()[0] != tag.name:
                pass
    items = [
        Mark(kinds.get(index, Kind.POINT), item.source, is_ordered=index not in kinds)
        if isinstance(item, Tag)
        else item
        for index, item in enumerate(run)
    ]
    for indices in (range(len(items)), reversed(range(len(items)))):
        for index in indices:
            if isinstance(item := items[index], Text) and item.plain.isspace():
                items[index] = Mark(Kind.POINT, item.source)
            elif isinstance(item, Text) or item.kind is Kind.WORD:
                break
    return items


def _stands_for_a_word(run: Sequence[Item | Tag], index: int) -> bool:
    """Tell whether an empty element is part of its sentence, as in "Dear <x/>," but not in "1.<x/>Scope"."""
    before, after = (
        "".join(each.plain for each in side if isinstance(each, Text))
        for side in (run[max(0, index - 2) : index], run[index + 1 : index + 3])
    )
    if not before.strip():
        return after[:1] == " " and after[1:2].islower()
    return before[-1] in ' ("“' and bool(after.strip()) and not after[0].isalnum()


def attributes(tag: str) -> dict[str, str]:
    """Read the attributes of a start tag."""
    found = reversed(list(_ATTRIBUTE.finditer(tag))[1:])  # of two with one name, the first counts
    return {each["key"]: html.unescape((each["value"] or "").strip("\"'")) for each in found}


def translates(name: str, values: dict[str, str], inherited: bool) -> bool:
    """Tell whether an element's text is to be translated, given whether its parent's is."""
    said = values.get("translate", values.get("its:translate", values.get("translatable", ""))).lower()
    if said in ("no", "false") or "notranslate" in values.get("class", "").split():
        return False
    return said == "yes" or (inherited and name not in CODE)


def with_attributes(
    tag: str, line: int, read: Callable[[str], list[Item]], escape: Escape
) -> str | Document[str]:
    """Make a document of a start tag, whose segments are its `alt` and `title`."""

    def escape_value(text: str) -> str:
        return escape(text).replace('"', "&quot;").replace("'", "&#39;")

    parts: list[str | Document[str]] = []
    end = 0
    for found in _ATTRIBUTE.finditer(tag):
        if found["key"].lower() in ("alt", "title") and (value := found["value"]):
            quote = value[0] if value[0] in "\"'" else ""
            slot = Slot(settled(read(value.strip(quote)), line), escape_value, line)
            quoted = Quoted(slot, value, ("'{}'" if quote == "'" else '"{}"').format)
            parts += [tag[end : found.start("value")], quoted]
            end = found.end()
    return Template([*parts, tag[end:]]) if parts else tag
