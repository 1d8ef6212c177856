"""Reads XLIFF 1.2 and 2, and gives a target, marked for review, to each source that lacks one."""

from collections.abc import Mapping
from dataclasses import replace

import regex

from seq2onnx.documents import icu, xml
from seq2onnx.documents.inline import Item, Tag
from seq2onnx.documents.segments import Document, Kind, Template, Text, Translations, failed
from seq2onnx.documents.xml import Element
from seq2onnx.errors import InputError, OptionMessage, notify

# The elements that stand for the original file's markup.
_CODES = {
    **dict.fromkeys(("bpt", "bx", "sc", "sm"), Kind.OPEN),
    **dict.fromkeys(("ept", "ex", "ec", "em"), Kind.CLOSE),
    **dict.fromkeys(("ph", "x", "it", "cp"), Kind.WORD),
}
_ANGULAR_TAGS = {"START": Kind.OPEN, "CLOSE": Kind.CLOSE}
_MARKUP = regex.compile(r"""<(?:[^<>"']++|"[^"<]*+"|'[^'<]*+')*+>""")
_ICU_RUN = regex.compile(rf"(?:[^{{}}#<&]++|&#?|{_MARKUP.pattern})++")
_ICU_LOOKALIKES = str.maketrans("{}#'", "()＃’")  # Angular does not read ICU's quoting
_UNTRANSLATED = ("new", "needs-translation", "initial")
_REVIEW_1 = {"state": "needs-review-translation", "state-qualifier": "mt-suggestion"}
_REVIEW_2 = {"state": "translated", "subState": "seq2onnx:needs-review"}


def read(text: str, language: str | None) -> Document[str]:
    """Read an XLIFF file. If it names no target language, it gets `language`."""
    tree = xml.parse(text)
    root = next((element for element in tree.elements if _name(element) == "xliff"), None)
    if root is None:
        raise InputError("Line 1: its root element is not <xliff>. For other XML, name the file .xml.")
    is_version_2 = root.attributes.get("version", "").startswith("2")
    if is_version_2 and root.closing and not language and not root.attributes.get("trgLang"):
        notify(OptionMessage("XLIFF 2 needs a target language, so it is given as und. Set `tgt_lang`."))
        root.opening = _with(root.opening, {"trgLang": "und"})
    key = "trgLang" if is_version_2 else "target-language"
    units: dict[Element, str | None] = {}  # each with its target language
    for element in [root] if is_version_2 else root.elements:
        if language and element.closing and not element.attributes.get(key):
            element.opening = _with(element.opening, {key: icu.language_tag(language)})
        units |= dict.fromkeys(_untranslated(element, True), language or element.attributes.get(key))
    return Template(tree.parts(lambda element: _Unit(element, units[element]) if element in units else None))


def _untranslated(element: Element, inherited: bool) -> list[Element]:
    """List the units of XLIFF 1.2, or the segments of XLIFF 2, that want a translation."""
    is_wanted = element.attributes.get("translate", "yes" if inherited else "no") != "no"
    if _name(element) not in ("trans-unit", "segment"):
        return [unit for child in element.elements for unit in _untranslated(child, is_wanted)]
    source, target = _child(element, "source"), _child(element, "target")
    if source is None:
        raise InputError(f"Line {element.line}: this <{element.name}> has no <source>. Add one.")
    # Some tools start each target as a copy of its source.
    state = (element.attributes | (target.attributes if target else {})).get("state")
    is_open = (
        not target or _is_blank(target) or (state in _UNTRANSLATED and _inside(target) == _inside(source))
    )
    return [element] if is_wanted and is_open else []


class _Unit:
    """A unit or a segment, which gains a target once its source has a translation."""

    def __init__(self, element: Element, language: str | None) -> None:
        self._element = element
        self._source = source = _child(element, "seg-source") or _child(element, "source") or element
        self._content = _content(source, language)
        if _name(source) == "seg-source":
            self._content = Template(
                replace(source, opening="", closing="").parts(lambda each: _marked_segment(each, language))
            )
        self.segments = self._content.segments

    def write(self, translations: Translations) -> str:
        unit, source, old = self._element, self._source, _child(self._element, "target")
        if not any(segment in translations for segment in self.segments):
            return unit.source
        name, is_version_2 = source.name.removesuffix(_name(source)) + "target", _name(unit) == "segment"
        opening = _with(old.opening if old else f"<{name}>", {} if is_version_2 else _REVIEW_1)
        target = f"{opening}{self._content.write(translations)}</{name}>"
        children = [target if child is old else child for child in unit.children]
        if not old:
            indent = children[0].source if isinstance(children[0], Text) else ""
            children.insert(children.index(source) + 1, indent + target)
        opening = _with(unit.opening, _REVIEW_2) if is_version_2 else unit.opening
        return replace(unit, opening=opening, children=children).source


def _content(source: Element, language: str | None) -> Document[str]:
    """Make a document of a source's content, which may hold an ICU plural or select, as Angular's do."""
    if not icu.has_cases(_MARKUP.sub("", source.source)):
        return xml.inline(source, _code)

    def items(run: str) -> list[Item | Tag]:
        try:
            return list(xml.fragment_items(run, _code))
        except InputError:
            raise InputError(f"Line {source.line}: an element spans ICU syntax. Close it first.") from None

    host = icu.Host(_ICU_RUN, items, lambda text, _: xml.escape(text.translate(_ICU_LOOKALIKES)))
    try:
        return icu.read(_inside(source), language, source.line, host)
    except InputError as error:
        return failed("", error)


def _marked_segment(element: Element, language: str | None) -> Document[str] | None:
    if element.attributes.get("mtype") != "seg":
        return None
    return Template([element.opening, _content(element, language), element.closing])


def _code(element: Element) -> Kind | None:
    """Tell what part an inline element plays, unless it is one whose text is translated."""
    values, kind = element.attributes, _CODES.get(_name(element))
    if kind is Kind.WORD:
        return _ANGULAR_TAGS.get(values.get("id", "").partition("_")[0], kind)
    return Kind.WORD if values.get("mtype") == "protected" else kind


def _with(tag: str, values: Mapping[str, str]) -> str:
    """Return a start tag with these attributes set. That of an empty element is opened."""
    for key in values:
        tag = regex.sub(rf"""(?<!\s)\s++{key}\s*+=\s*+(?:"[^"]*+"|'[^']*+')""", "", tag)
    return tag.rstrip("/>") + "".join(f' {key}="{value}"' for key, value in values.items()) + ">"


def _name(element: Element) -> str:
    return element.name.rpartition(":")[2]


def _child(element: Element, name: str) -> Element | None:
    return next((child for child in element.elements if _name(child) == name), None)


def _inside(element: Element) -> str:
    return replace(element, opening="", closing="").source


def _is_blank(element: Element) -> bool:
    return not regex.sub(r"</?(?:\w++:)?mrk\b[^<>]*+>", "", _inside(element)).strip()
