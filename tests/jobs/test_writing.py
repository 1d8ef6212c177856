import csv
import io
import json

import pytest

from seq2onnx.errors import OptionError

NUMBERS = '{"id": 12345678901234567890123, "p":1.10, "e": 1E+400, "n": [1.0, {"z": -0}], "t": "a", "u": null}'


def test_json_fields_pass_through_as_typed(jobs):
    assert jobs.run("in.jsonl", NUMBERS, "out.jsonl", column="t") == NUMBERS[:-1] + ', "output": "A"}\n'


def test_json_becomes_a_table_with_every_field_as_typed(jobs):
    assert jobs.run(
        "in.jsonl", NUMBERS + '\n{"t": "b", "late": true}', "out.tsv", column="t"
    ).splitlines() == [
        "id\tp\te\tn\tt\tu\tlate\toutput",
        '12345678901234567890123\t1.10\t1E+400\t[1.0, {"z": -0}]\ta\t\t\tA',
        "\t\t\t\tb\t\ttrue\tB",
    ]


def test_a_table_becomes_json_strings_and_loses_no_repeated_column(jobs):
    written = jobs.run("in.csv", "id,id,text\n007,1.50,a\n", "out.jsonl", column="text")
    assert json.loads(written) == {"id": "007", "id_2": "1.50", "text": "a", "output": "A"}


def test_text_becomes_a_table(jobs):
    assert jobs.run("in.txt", "a, b\n\n") == 'input,output\n"a, b","A, B"\n,\n'


def test_a_file_from_excel_goes_back_in_a_form_that_excel_opens(jobs):
    written = jobs.run("in.csv", "id;text\r\n1;é\r\n".encode("utf-8-sig"), column="text")
    assert written == "\ufeffid;text;output\r\n1;é;É\r\n"


@pytest.mark.parametrize(
    "name, content", [("in.csv", "t,Output\na,x\n"), ("in.jsonl", '{"t": "a", "output": "x"}')]
)
def test_an_existing_output_column_is_never_replaced(jobs, name, content):
    with pytest.raises(OptionError, match="--output-column"):
        jobs.run(name, content, column="t")
    assert jobs.run(name, content, column="t", output_column="de").lower() == "t,output,de\na,x,a\n"


@pytest.mark.parametrize("output, delimiter", [("out.csv", ","), ("out.tsv", "\t")])
@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\r=1", "＝1"])
def test_generated_text_is_never_a_formula(jobs, output, delimiter, text):
    written = jobs.run("in.txt", "=mine", output, model=lambda _: text)
    _, (typed, generated) = csv.reader(io.StringIO(written, newline=""), delimiter=delimiter)
    assert typed == "=mine"
    assert generated[0] == "'" and generated[1:].strip() == text.strip()


def test_a_number_is_no_formula_and_a_semicolon_starts_no_cell(jobs):
    assert jobs.run("in.txt", "-1.5\na;=1") == 'input,output\n-1.5,-1.5\n"a;=1","A;=1"\n'


@pytest.mark.parametrize("output, lines", [("out.txt", 2), ("out.jsonl", 2), ("out.tsv", 3)])
def test_generated_breaks_never_add_a_line(jobs, output, lines):
    written = jobs.run("in.txt", "a\nb", output, model=lambda _: "1\n2\r\n3\u20284\x855\x0c6\t7")
    assert len(written.splitlines()) == lines


def test_csv_keeps_generated_paragraphs_in_one_cell(jobs):
    assert jobs.run("in.csv", 't\n"a\n\nb"\n', column="t") == 't,output\n"a\n\nb","A\n\nB"\n'


def test_a_lone_surrogate_in_another_field_does_not_stop_the_job(jobs):
    assert jobs.run("in.jsonl", '{"x": "\\ud83d", "t": "a"}', column="t") == "x,t,output\n\\ud83d,a,A\n"
