import csv
import json

import pytest

import seq2onnx
from tests.support import classifiers, tiny
from tests.support.classifiers import MOODS

TEXTS = ["The cat sat.", "It rains, again", "Go!"]
LABELS = ["sport", "the weather"]
FLAGS = ["--label", "sport", "--label", "the weather"]


def expected(**options):
    return seq2onnx.load(classifiers.export()).classify(TEXTS, LABELS, **options)


def test_arguments_give_a_line_of_labels_and_probabilities_each(cli):
    status, out, _ = cli("classify", classifiers.export(), *TEXTS, *FLAGS)
    assert status == 0
    for line, result in zip(out.splitlines(), expected(), strict=True):
        fields = line.split("\t")
        assert fields[::2] == list(result)
        assert list(map(float, fields[1::2])) == pytest.approx(list(result.values()), abs=1e-4)


def test_standard_input_keeps_its_lines_in_step_when_one_fails(cli):
    lines = "\r\n".join([TEXTS[0], "", "a " * 400, TEXTS[1]]).encode()
    flags = ["--json", "--multi-label", "--hypothesis-template", "On {}"]
    status, out, err = cli("classify", classifiers.export(), *FLAGS, *flags, stdin=lines)
    first, second, _ = (
        pytest.approx(each, abs=1e-5) for each in expected(multi_label=True, hypothesis_template="On {}")
    )
    assert list(map(json.loads, out.splitlines())) == [first, {}, {}, second]
    assert status == 1 and "line 3: The input has" in err and "--truncation" in err and "--split" not in err


@pytest.mark.parametrize("flags", [[], ["--json"], ["--multi-label"]])
def test_a_file_job_adds_a_column(cli, tmp_path, flags):
    source, output = tmp_path / "in.csv", tmp_path / "out.csv"
    source.write_text(
        "id;text\r\n" + "".join(f"{n};{text}\r\n" for n, text in enumerate([*TEXTS, ""])), "utf-8-sig"
    )
    job = [
        "classify",
        classifiers.export(),
        "--input",
        source,
        "--output",
        output,
        "--column",
        "text",
        *flags,
    ]
    assert cli(*job, *FLAGS).status == 0
    *cells, blank = (
        row["output"] for row in csv.DictReader(output.read_text("utf-8-sig").splitlines(), delimiter=";")
    )
    assert blank == ""
    for cell, result in zip(cells, expected(multi_label="--multi-label" in flags), strict=True):
        assert json.loads(cell) == pytest.approx(result, abs=1e-5) if flags else cell == next(iter(result))
    assert "already finished" in cli(*job, *FLAGS, "--resume").err
    assert 'it was ["sport", "the weather"]' in cli(*job, *FLAGS[:2], "--resume").err


def test_other_kinds_of_model(cli):
    assert set(json.loads(cli("classify", classifiers.export(labels=MOODS), "a", "--json").out)) == set(MOODS)
    found = json.loads(cli("classify", tiny.export("t5"), "a", *FLAGS, "--prefix", "so: ", "--json").out)
    assert found == seq2onnx.load(tiny.export("t5")).classify("so: a", LABELS)


def test_wrong_usage_names_the_flag(cli):
    folder = classifiers.export()
    for arguments, message in [
        (["classify", folder, "a"], "with --label."),
        (["classify", folder, "a", *FLAGS, "--hypothesis-template", "x"], "--hypothesis-template is 'x'"),
        (["generate", folder, "a"], "Use classify"),
        (["doctor", folder], "seq2onnx verify"),
    ]:
        status, _, err = cli(*arguments)
        assert status == 2 and message in err


def test_verify_compares_each_engine_with_the_checkpoint(cli):
    folder = classifiers.export()
    status, out, _ = cli("verify", folder, "--against", classifiers.checkpoint())
    assert status == 0 and out.count("ok   labels against the source") == 2
    assert "ok   labels against fp32 portable graphs" in cli("verify", folder).out
    status, out, _ = cli("verify", folder, "--against", classifiers.checkpoint(activation_function="relu"))
    assert status == 1 and "FAIL labels against the source" in out
    assert "has no classification head" in cli("verify", folder, "--against", tiny.checkpoint("bart")).err


def test_a_file_that_generate_takes_for_a_document_is_read_line_by_line(cli, tmp_path):
    source, output = tmp_path / "in.md", tmp_path / "out.md"
    source.write_text("\n".join(TEXTS))
    assert cli("classify", classifiers.export(), *FLAGS, "--input", source, "--output", output).status == 0
    assert output.read_text().splitlines() == [next(iter(result)) for result in expected()]
