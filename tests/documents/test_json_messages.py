import json
import random
import re

import pytest

from seq2onnx.documents import icu
from seq2onnx.documents.files import read_file
from seq2onnx.errors import InputError
from tests.support.document_files import backwards, hostile, translated, words


def test_only_the_values_that_are_strings_change():
    source = '{\n\t"t" : "%s",\n\t"n": [1.50, 1e400, null, true, "%s", "\\u0031\\/2"],\n\t"t": {"a": "%s"}}'
    output = translated("a.json", source % ("caf\\u00e9", 'say \\"hi\\"', "it's {{name}}\\nand so"))
    assert output == source % ("CAFÉ", 'SAY \\"HI\\"', "IT'S {{name}}\\nAND SO")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("type { here", "HERE { TYPE"),
        ("delete '{name}' now", "NOW '{name}' DELETE"),
        ("we <3 '{{name}}'", "'{{name}}' <3 WE"),
        ("see l'{{name}} and %{n}", "%{n} AND L’{{name}} SEE"),
        ("{} of {}.", "{} OF {}."),
    ],
)
def test_a_message_without_cases_suits_icu_and_other_libraries(message, expected):
    assert json.loads(translated("a.json", json.dumps([message]), backwards)) == [expected]


def test_each_case_is_translated_and_a_plural_gains_the_languages_categories():
    source = json.dumps(["{n, plural, one {# file} other {# files}}", "{g, select, f {her} other {their}}"])
    assert json.loads(translated("a.json", source, language="pl")) == [
        "{n, plural, one {# FILE} few {# FILES} many {# FILES} other {# FILES}}",
        "{g, select, f {HER} other {THEIR}}",
    ]


def test_a_broken_message_fails_alone():
    source = '{"a": "fine",\n "b": "{n, plural, one {# file}"}'
    assert translated("a.json", source) == source.replace("fine", "FINE")
    assert str(read_file("a.json", source.encode()).segments[1].error).startswith("Line 2: the ICU message")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('{"a": "b",\n"c": }', "Line 2: the JSON is not valid"),
        ("\n" + "[" * 100_000, "Line 2: .* nested over"),
    ],
    ids=["syntax", "depth"],
)
def test_a_fault_is_reported_with_its_line(source, message):
    with pytest.raises(InputError, match=f"a.json: {message}"):
        translated("a.json", source)


def test_any_output_leaves_keys_types_and_arguments_intact():
    def value(rng, depth):
        shapes = ["%s {name} %s", "%s <b>%s</b>", "{n, plural, one {%s} other {# %s}}", '%s\n"%s"']
        if depth and rng.random() < 0.7:
            items = [value(rng, depth - 1) for _ in range(3)]
            return rng.choice([items, {words(rng): item for item in items}])
        return rng.choice([1.5, None, "", *(shape % (words(rng), words(rng)) for shape in shapes)])

    def outline(item):
        if isinstance(item, str):
            pieces = (piece for segment in icu.read(item).segments for piece in segment.pieces)
            return sorted(piece.source for piece in pieces if re.search(r"\S", getattr(piece, "source", "")))
        if isinstance(item, dict):
            return [(key, outline(each)) for key, each in item.items()]
        return list(map(outline, item)) if isinstance(item, list) else item

    for seed in range(40):
        source = json.dumps(value(random.Random(seed), 2), indent=seed % 3 or None, ensure_ascii=seed % 2)
        assert translated("a.json", source, str) == source
        assert outline(json.loads(translated("a.json", source, hostile(seed)))) == outline(
            json.loads(source)
        ), seed
