"""No regular expression in the package takes more than linear time on a long run of anything."""

import ast
import importlib
import random
import re
import time
from pathlib import Path

import pytest
import regex

import seq2onnx
from seq2onnx.runtime.steering.glossary import Glossary
from seq2onnx.runtime.steering.protect import Masked
from seq2onnx.tokenizer.sentences import split_document

PACKAGE = Path(seq2onnx.__file__).parent
LENGTH = 40_000
# This guards against a hang, and measures no speed: linear matching takes a few milliseconds at this length,
# and quadratic matching takes seconds.
HANG_SECONDS = 0.5
COMMON = [*"0aAX .,\n\"'<({%_-/\\日ก가", "\u0323\u0301", "a.", "a ", '" ', "X1", "www.", "http://"]


def patterns():
    """Each compiled constant with the way that it is used, and each literal pattern in a call."""
    sources = {path: path.read_text() for path in sorted(PACKAGE.rglob("*.py"))}
    for path, source in sources.items():
        if not re.search(r"^import (re|regex)$", source, re.MULTILINE):
            continue
        module = importlib.import_module(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
        for name, value in vars(module).items():
            uses = set(re.findall(rf"\b{name}\.(\w+)", source))
            for pattern in value.values() if isinstance(value, dict) and name.isupper() else [value]:
                if isinstance(pattern, re.Pattern | regex.Pattern):
                    yield pytest.param(pattern, uses, id=f"{path.stem}.{name}")
        for call in ast.walk(ast.parse(source)):
            match call:
                case ast.Call(ast.Attribute(ast.Name("re" | "regex"), use), [ast.Constant(text), *_]):
                    if use != "compile":
                        yield pytest.param(regex.compile(text), {use}, id=f"{path.stem}:{text[:20]!a}")


def long_runs(pieces, count):
    """Texts of one or two pieces over and over, after an opening and before an ending."""
    rng = random.Random(0)
    units = [*pieces, *("".join(rng.sample(pieces, 2)) for _ in range(count))]
    for unit in units:
        yield rng.choice(pieces) + unit * (LENGTH // len(unit)) + rng.choice(["", "\n\0"])


def assert_no_hang(function, text):
    started = time.thread_time()
    function(text)
    assert time.thread_time() - started < HANG_SECONDS, f"{text[:24]!r}...{text[-8:]!r}"


@pytest.mark.parametrize(("pattern", "uses"), list(patterns()))
def test_a_pattern_is_linear(pattern, uses):
    is_bytes = isinstance(pattern.pattern, bytes)
    source = pattern.pattern.decode("latin-1") if is_bytes else pattern.pattern
    own = sorted(set(re.findall(r"(?<!\\)[a-z_]{2,}|[^\w\s\ud800-\udfff]", source)))
    is_anchored = uses and uses <= {"match", "fullmatch"}
    function = getattr(pattern, min(uses)) if is_anchored else pattern.findall
    for text in long_runs([*COMMON, *own[:20]], 20):
        assert_no_hang(function, text.encode() if is_bytes else text)


@pytest.mark.parametrize("opening", ["%", "%(", "%1.", "<a", "<a ", "</1", "{", "{{", "&", "www.", "www.("])
def test_protecting_a_span_that_never_ends(opening):
    for unit in ["0", "a", ".", " ", "/", "日", "(", "X", "X1", opening]:
        assert_no_hang(lambda text: Masked(text, [True]), opening + unit * (LENGTH // len(unit)))


def test_splitting_sentences_and_finding_terms():
    glossary = Glossary([("a a b", "c"), ("가", "d")])
    for text in long_runs(COMMON, 10):
        assert_no_hang(split_document, text[: LENGTH // 2])
        assert_no_hang(lambda text: list(glossary.targets(text)), text[: LENGTH // 2])
