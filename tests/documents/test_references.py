"""Markdown against the examples of CommonMark's specification, and ICU messages against FormatJS's parser."""

import json
import random
import subprocess

import pytest

from seq2onnx import documents
from tests.consumers.javascript import JS, find_node
from tests.documents.test_properties import icu
from tests.support.documents import careless, markdown_structure, reversed_words, translate_with

pytestmark = [pytest.mark.external, pytest.mark.filterwarnings("error::seq2onnx.Seq2OnnxWarning")]
EXAMPLES = 'console.log(JSON.stringify(require("commonmark-spec").tests))'
PARSE = """
const { parse } = await import("@formatjs/icu-messageformat-parser");
const { readFileSync } = await import("node:fs");
console.log(JSON.stringify(JSON.parse(readFileSync(0, "utf8")).map((text) => parse(text))));
"""


def node(*arguments, data=None):
    command = [find_node(), *arguments]
    return json.loads(subprocess.check_output(command, cwd=JS, input=json.dumps(data), encoding="utf-8"))


def test_the_examples_of_commonmark():
    examples = node("-e", EXAMPLES)
    assert len(examples) > 600
    for example in examples:
        text = example["markdown"].replace("→", "\t")
        document = documents.read(text, "markdown")
        assert translate_with(document, str) == text
        for function in (reversed_words, careless(example["number"])):
            assert markdown_structure(translate_with(document, function)) == markdown_structure(text), text


def arguments_of(message):
    """The type and name of each argument and tag in FormatJS's tree, with the keys of its cases."""
    found = set()
    for element in (each for each in message if each["type"]):  # 0 is text
        cases = element.get("options", {})
        found.add((element["type"], element.get("value"), *cases))
        for inner in [element.get("children", []), *(case["value"] for case in cases.values())]:
            found |= arguments_of(inner)
    return found


def test_formatjs_finds_the_same_arguments_in_any_translation():
    sources = [icu(random.Random(seed)) for seed in range(150)]
    outputs = [
        translate_with(documents.read(text, "icu"), careless(seed)) for seed, text in enumerate(sources)
    ]
    trees = node("--input-type=module", "-e", PARSE, data=sources + outputs)
    assert list(map(arguments_of, trees[150:])) == list(map(arguments_of, trees[:150]))
