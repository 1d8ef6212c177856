"""Reads HTML as a browser would, and keeps the spelling of all that is not translated.

The standard library's parser is not used: on tag soup it takes quadratic time, and differs between releases.
"""

import html
from collections.abc import Collection, Sequence
from functools import partial
from itertools import pairwise

import regex

from seq2onnx.documents.inline import (
    ATTRIBUTE,
    Escape,
    Item,
    Tag,
    attributes,
    kept,
    settled,
    text_items,
    translates,
    with_attributes,
)
from seq2onnx.documents.segments import Document, Kind, Mark, Slot, Template, Text, check_depth


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_BLOCKS = _names("""
    address article aside base blockquote body caption center col colgroup datalist dd details dialog dir div
    dl dt fieldset figcaption figure footer form frame frameset h1 h2 h3 h4 h5 h6 head header hgroup hr html
    legend li link main menu meta nav noscript ol optgroup option p pre search section select summary table
    tbody td template tfoot th thead title tr ul
""")
_VOID = _names("area base br col embed frame hr img input link meta param source track wbr")
_RAW_TEXT = _names("iframe noembed noframes script style textarea title xmp")
_FOREIGN = _names("math svg")
_CONTROLS = _names("a button label")
# A start tag ends an open element of its own group.
_SIBLINGS = {
    name: group
    for group in map(_names, ("a", "li", "dd dt", "td th", "tr", "tbody tfoot thead", "option", "rp rt"))
    for name in group
} | {"body": _names("head")}
_LISTS = _names("dl menu ol table ul")

_TOKEN = regex.compile(
    rf"""(?P<text>(?:[^<]++|<(?![a-z!?/]))++)
    | <(?P<slash>/?)(?P<name>[a-z][^\s/>]*+)(?:[\s/]++|{ATTRIBUTE})*+>
    | <!--(?:-?>|.*?(?:--!?>|\Z)) | </?[a-z].*+ | <[^>]*+>?""",
    regex.VERBOSE | regex.DOTALL | regex.IGNORECASE | regex.ASCII,
)
_SPACE = regex.compile(r"[ \t\r\n]*+")

escape = partial(html.escape, quote=False)


def read(text: str, line: int = 1) -> Document[str]:
    """Read a page or a fragment of HTML. Every text is valid."""
    reader = Reader(escape)
    reader.feed(text, line)
    return reader.document()


class Reader:
    """Gathers HTML into runs: the text and inline tags between two block-level tags."""

    def __init__(self, escape: Escape, is_translated: bool = True) -> None:
        self._escape = escape
        self._open = [("", is_translated)]  # each open element, and whether its text is translated
        self._run: list[Item | Tag] = []
        self._runs: list[tuple[list[Item], int]] = []
        self._line = self._run_line = 1

    @property
    def is_translated(self) -> bool:
        return self._open[-1][1]

    def feed(self, text: str, line: int) -> None:
        """Read some HTML that starts on this line."""
        self._line, at = line, 0
        while found := _TOKEN.match(text, at):
            name, end = (found["name"] or "").lower(), found.end()
            if found["text"]:
                self.add(text_items(found[0]))
            elif not name:
                self.add([Mark(Kind.POINT, found[0])])
            elif name == "br":
                end = _SPACE.match(text, end).end()
                self.add([Mark(Kind.POINT, text[at:end], "\n")])
            elif found["slash"]:
                self._end(name, found[0])
            elif self._start(name, found[0]) and name in _RAW_TEXT:
                closing = regex.compile(rf"(?i)</{name}[\s/>]|\Z").search(text, end)
                content, end = text[end : closing.start()], closing.start()
                self.add(text_items(content) if name == "title" else [Mark(Kind.POINT, content)])
            self._line += text.count("\n", at, end)
            at = end

    def add(self, items: Sequence[Item | Tag]) -> None:
        """Add to the current run."""
        if not self._run:
            self._run_line = self._line
        self._run += [
            kept(item) if isinstance(item, Text) and not self.is_translated else item for item in items
        ]

    def runs(self) -> list[tuple[list[Item], int]]:
        """Return the runs that were read since the last call, each with its line."""
        self._end_run()
        runs, self._runs = self._runs, []
        return runs

    def document(self) -> Document[str]:
        return Template(Slot(items, self._escape, line) for items, line in self.runs())

    def _start(self, name: str, tag: str) -> bool:
        """Read a start tag, and tell whether it opened an element."""
        self._close(_SIBLINGS.get(name, ()), name)
        self._close(["p"] if name in _BLOCKS else (), name)
        values = {key.lower(): value for key, value in attributes(tag).items()}
        is_translated = translates(name, values, self.is_translated)
        is_empty = name in _VOID or (tag.endswith("/>") and (name in _FOREIGN or self._is_foreign()))
        has_text = translates("", values, self.is_translated)  # the title of <code> is no code
        source = with_attributes(tag, self._line, text_items, self._escape) if has_text else tag
        self._add_tag(Tag(Kind.WORD if is_empty else Kind.OPEN, name, source))
        if not is_empty:
            self._open.append((name, is_translated))
            check_depth(len(self._open) - 1, self._line)
        return not is_empty

    def _end(self, name: str, tag: str) -> None:
        self._add_tag(Tag(Kind.CLOSE, name, tag))
        self._close([name], name)

    def _close(self, names: Collection[str], cause: str) -> None:
        """End the innermost open element that has one of these names, if the tag `cause` can reach it."""
        walls = _LISTS if cause in ("li", "dd", "dt") else ("table",) if cause in _BLOCKS else _BLOCKS
        for index in reversed(range(len(self._open))):
            if (name := self._open[index][0]) in names:
                del self._open[index:]
            if name in names or name in walls:
                return

    def _is_foreign(self) -> bool:
        return any(name in _FOREIGN for name, _ in self._open)

    def _add_tag(self, tag: Tag) -> None:
        if tag.name not in _BLOCKS or self._is_foreign():
            self.add([tag])
            return
        self._end_run()
        self._runs.append(([Mark(Kind.POINT, tag.source)], self._line))
        # Inline elements that were never closed would pile up, and they change nothing.
        while (
            len(self._open) > 1
            and self._open[-1][0] not in _BLOCKS
            and self._open[-1][1]
            and self._open[-2][1]
        ):
            self._open.pop()

    def _end_run(self) -> None:
        run, self._run = self._run, []
        for start, end in pairwise([0, *_ends_of_links(run), len(run)]):
            if start < end:
                self._runs.append((settled(run[start:end], self._run_line), self._run_line))


def _ends_of_links(run: Sequence[Item | Tag]) -> list[int]:
    """List where each link ends, if the run has no word outside its links. Such a menu is no sentence."""
    ends, depth = [], 0
    for index, item in enumerate(run):
        if isinstance(item, Tag) and item.kind is not Kind.WORD:
            depth += 1 if item.kind is Kind.OPEN else -1
            if not depth and item.name not in _CONTROLS:
                return []
            ends += [] if depth else [index + 1]
        elif isinstance(item, Text) and not depth and any(map(str.isalpha, item.plain)):
            return []
    return ends
