"""Makes document files, and translators for them that need no model."""

import io
import random
import re
import shutil
import subprocess
import zipfile

import pytest

from seq2onnx.documents.files import read_file
from tests.support.documents import translate_with

WORDS = ["red", "house", "we", "see", "the", "Größe", "naïve", "cat", "今日", "went", "home", "l'eau"]
_SYNTAX = [
    *"<>&\"'%{}#\\$\n\t\0\x04\x1b\ufffe♪-7",
    *("<b>", "</i>", "</w:t>", "<x id='9'/>", "]]>", "&amp;", "&x;", "-->", "\n\n", "\r\n", "{\\an8}", "\\n"),
    *("%s", "%d", "%1", "%(n)s", "{n}", "{0}", "${a}", "''", "\n\n9\n00:00:01,000 --> 00:00:02,000\n"),
]
_WORD_NAMESPACES = (
    'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" '
    'xmlns:r="http://schemas.openxmlformats.org/officeDocument/2006/relationships"'
)


def translated(name, content, function=str.upper, language=None):
    """Translate a file's bytes, or its text, one sentence at a time."""
    is_text = isinstance(content, str)
    output = translate_with(read_file(name, content.encode() if is_text else content, language), function)
    return output.decode() if is_text else output


def sentences_of(name, content, language=None):
    """List the sentences that a model would be given for a file."""
    seen = []
    translated(name, content, lambda text: seen.append(text) or text, language)
    return seen


def words(rng, most=5):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))


def hostile(seed):
    """Make a translator that shuffles, drops and repeats words, and writes every format's syntax."""
    rng = random.Random(seed)

    def translate(text):
        own = text.split()
        parts = rng.choices(own, k=rng.randint(0, len(own) + 2)) + rng.choices(_SYNTAX, k=rng.randint(0, 6))
        rng.shuffle(parts)
        return "".join(part + rng.choice(["", " ", " "]) for part in parts)

    return translate


def backwards(text):
    """Reverse the words of a sentence, in capitals, and keep its full stop last."""
    return " ".join(reversed(text.removesuffix(".").upper().split())) + "." * text.endswith(".")


def run_program(name, *arguments):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    return subprocess.run([name, *map(str, arguments)], capture_output=True, text=True, timeout=120)


def word_file(body, **parts):
    """Make a .docx archive of a body's XML, and of other parts in word/."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in {"document": f"<w:body>{body}</w:body>", **parts}.items():
            root = re.sub(r"\d", "", name)
            archive.writestr(f"word/{name}.xml", f"<w:{root} {_WORD_NAMESPACES}>{content}</w:{root}>")
        archive.writestr("word/media/image1.png", bytes(range(256)))
    return file.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}
