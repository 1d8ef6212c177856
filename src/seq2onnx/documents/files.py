"""Reads a file's bytes as a document of the kind that its extension names, and encodes its translation."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath

from seq2onnx import documents
from seq2onnx.documents.segments import Document, Slot, Text, Translations
from seq2onnx.errors import InputError, OptionError, message_of, notify
from seq2onnx.formats.encodings import canonical_encoding, guess_encoding, is_certain, is_plain_ascii
from seq2onnx.formats.textfiles import decode, tell_of_guess

EXTENSIONS = {
    ".md": "markdown",
    ".markdown": "markdown",
    ".html": "html",
    ".htm": "html",
    ".xml": "xml",
    ".srt": "subrip",
    ".vtt": "webvtt",
    ".po": "po",
    ".pot": "po",
    ".xlf": "xliff",
    ".xliff": "xliff",
    ".json": "json",
    ".docx": "docx",
    ".txt": "text",
}
MAX_BYTES = 100_000_000

# The kinds that can name their encoding, and spell any character in it.
_MARKUP = ("html", "xml", "xliff")
_DECLARATION = re.compile(
    rb"""(?i)(?:<\?xml|<meta|"Content-Type:)[^<>\n]{1,80}(?:encoding|charset) ?= ?["']?([\w-]+)"""
)
_DECLARED_WITHIN = 1 << 16


def kind_of(name: str | PurePath) -> str | None:
    """Return the kind of document that a file's extension names, if any."""
    return EXTENSIONS.get(PurePath(name).suffix.lower())


def check_size(name: object, size: int) -> None:
    """Refuse a file that is too large to be a document."""
    if size > MAX_BYTES:
        raise InputError(f"{name} has over {MAX_BYTES / 1e6:.0f} MB, the limit for a document. Split it.")


def read_file(
    name: str,
    data: bytes,
    language: str | None = None,
    *,
    kind: str | None = None,
    encoding: str | None = None,
) -> Document[bytes]:
    """Parse a file that is to be translated into `language`. By default its name gives its kind."""
    check_size(name, len(data))
    if not (kind := kind or kind_of(name)):
        raise InputError(f"{name} is no document that can be translated. Use one of {', '.join(EXTENSIONS)}.")
    if kind != "docx":
        return _TextFile(name, data, kind, language, encoding)
    if encoding:
        raise OptionError(f"--encoding applies to text, and {name} is not text. Leave it out.")
    from seq2onnx.documents.docx import WordFile

    with _naming(name):
        return WordFile(data)


def in_file(name: object, error: InputError) -> InputError:
    """Put a file's name before an error about its content."""
    return InputError.naming("{}: {}", name, message_of(error))


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise in_file(name, error) from error


class _TextFile:
    """A text document, which is written with the encoding, byte order mark and line endings that it had."""

    def __init__(self, name: str, data: bytes, kind: str, language: str | None, encoding: str | None) -> None:
        encoding = canonical_encoding(encoding) if encoding else _encoding(name, data, kind)
        if encoding in ("utf-16", "utf-32"):  # these would be written in this machine's byte order
            encoding += "-le" if data.startswith(codecs.BOM_LE) else "-be"
        self._name, self._kind, self._encoding = name, kind, encoding.removesuffix("-sig")
        text = decode(data, self._encoding, name)
        self._mark = "\ufeff" * text.startswith("\ufeff")
        with _naming(name):
            documents.check_length(text)
            endings = set(re.findall(r"\r\n?|\n", text))
            self._newline = endings.pop() if len(endings) == 1 else "\n"
            self._document = _read(text.removeprefix("\ufeff").replace(self._newline, "\n"), kind, language)
        self.segments = self._document.segments

    def write(self, translations: Translations) -> bytes:
        text = self._document.write(translations).replace("\n", self._newline)
        if self._kind == "po":  # gettext reads neither a byte order mark nor UTF-16
            return text.encode()
        try:
            errors = "xmlcharrefreplace" if self._kind in _MARKUP else "strict"
            return (self._mark + text).encode(self._encoding, errors)
        except UnicodeEncodeError:
            notify(f"The translation of {self._name} does not fit {self._encoding}, so it is in UTF-8.")
            return text.encode()


def _encoding(name: str, data: bytes, kind: str) -> str:
    """Choose a file's encoding. What it declares comes before a guess, unless that is certain."""
    guess = guess_encoding(io.BytesIO(data))
    found = _DECLARATION.search(data, 0, _DECLARED_WITHIN) if kind in (*_MARKUP, "po") else None
    if found and (is_plain_ascii(data) or not is_certain(guess)):
        with suppress(OptionError):  # a template's is CHARSET
            declared = canonical_encoding(found[1].decode())
            if not declared.startswith("utf"):
                return "cp1252" if kind == "html" and declared in ("ascii", "iso8859-1") else declared
    tell_of_guess(guess, name)
    return guess


def _read(text: str, kind: str, language: str | None) -> Document[str]:
    from seq2onnx.documents import json_messages, po, subtitles, xliff  # too slow for every file job

    if kind in ("subrip", "webvtt"):
        return subtitles.read(text, kind == "webvtt")
    if kind == "text":
        return Slot([Text(text, text)], str, 1)
    reader = {"po": po.read, "xliff": xliff.read, "json": json_messages.read}.get(kind)
    return reader(text, language) if reader else documents.read(text, kind, language)
