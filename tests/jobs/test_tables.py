import csv
import io
import warnings

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from seq2onnx.errors import OptionError, Seq2OnnxWarning

pytestmark = pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")

NAMES = ["id", "text", "note"]
CORPUS = ['"We did not expect it.', 'It was a fine day."', '"No," he said.', '"All is well."']
SENTENCES = [
    "In May, the council met twice.",
    "When it cleared, we left.",
    "Nobody came.",
    "At noon, the ferry left.",
    "Later on, it rained.",
    "By then, all was quiet.",
]
seeded = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])


def tables(alphabet):
    return st.lists(st.lists(st.text(alphabet, max_size=6), min_size=3, max_size=3), max_size=6)


def tab_join(rows, ending="\n"):
    return "".join("\t".join(row) + ending for row in rows)


def read_back(jobs, name, content, quoting):
    """The cells that a job finds. It may take --quoting only after it has asked for that."""

    def cells(**more):
        written = jobs.run(name, content, column="text", overwrite=True, **more)
        delimiter = written[len("id")]
        return [row[:3] for row in csv.reader(io.StringIO(written, newline=""), delimiter=delimiter)]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = cells()
    is_asked = any(f"pass --quoting {quoting}" in str(each.message) for each in caught)
    return cells(quoting=quoting) if is_asked else found


@seeded
@given(
    tables(',;\t"\r\n\v\x1c\u2028 a0é'),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_wrote_is_read_cell_for_cell(jobs, rows, delimiter, quoting):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([NAMES, *rows])
    name = "in.tsv" if delimiter == "\t" else "in.csv"
    assert read_back(jobs, name, file.getvalue(), "csv") == [NAMES, *rows]
    assert not jobs.problems


@seeded
@given(tables(',;""\v\x1c\u2028 a0é'), st.sampled_from(["\n", "\r\n"]))
def test_what_a_tab_join_wrote_is_read_cell_for_cell(jobs, rows, ending):
    assert read_back(jobs, "in.tsv", tab_join([NAMES, *rows], ending), "none") == [NAMES, *rows]
    assert not jobs.problems


@pytest.mark.filterwarnings("error")
def test_a_corpus_with_quotes_passes_through_byte_for_byte(jobs):
    rows = [[str(number), text] for number, text in enumerate(CORPUS)]
    written = jobs.run("in.tsv", tab_join([NAMES[:2], *rows]), "out.tsv", column="text")
    assert written == tab_join([["id", "text", "output"], *([*row, row[1].upper()] for row in rows)])


@pytest.mark.filterwarnings("error")
def test_a_tsv_that_excel_saved_loses_its_quoting_and_gets_it_back(jobs):
    lines = ['1\t"""No,"" he said."', '2\t"two\nlines"', '3\t"a, b"', "4\tplain"]
    written = jobs.run("in.tsv", "\r\n".join(["id\ttext", *lines, ""]), "out.tsv", column="text")
    assert jobs.seen == ['"No," he said.', "two\nlines", "a, b", "plain"]
    assert [line.rpartition("\t")[0] for line in written.split("\r\n")[1:-1]] == lines


def test_quotes_that_read_both_ways_are_told_and_can_be_settled(jobs):
    content = 'id\ttext\n1\t"a, b"\n'
    with pytest.warns(Seq2OnnxWarning, match="line 2.*--quoting csv"):
        assert jobs.run("in.tsv", content, "out.txt", column="text") == '"A, B"\n'
    assert jobs.run("in.tsv", content, "csv.txt", column="text", quoting="csv") == "A, B\n"
    with pytest.raises(OptionError, match="csv or none"):
        jobs.run("in.tsv", content, column="text", quoting="all")


@pytest.mark.parametrize("control", "\v\f\x1c\x85\u2028")
def test_a_control_character_never_cuts_a_row(jobs, control):
    written = jobs.run("in.csv", f"id,text\n1,a{control}b\n2,first{control}second, and more\n", column="text")
    assert (jobs.seen, jobs.failed_lines) == ([f"a{control}b", ""], [3])
    assert f"first{control}second, and more" in written


@pytest.mark.parametrize("row", ["1,Hello, world,", "1,Hello,world,", "1,Hello, world, again,,"])
def test_a_comma_that_shifts_cells_fails_its_row(jobs, row):
    jobs.run("in.csv", f"id,text,note\n{row}\n2,Fine,\n3,Good,\n", column="text")
    assert (jobs.seen, jobs.failed_lines) == (["", "Fine", "Good"], [2])
    assert "the header has 3" in jobs.problems[0][1]


@pytest.mark.parametrize("name, delimiter", [("in.tsv", "\t"), ("in.csv", ",")])
def test_a_short_row_that_holds_the_columns_name_is_no_header(jobs, name, delimiter):
    content = "id|type|text|attachment\n1|text|Hello there\n2|text|How are you\n3|text|Bye now\n"
    jobs.run(name, content.replace("|", delimiter), column="text")
    assert jobs.seen == ["Hello there", "How are you", "Bye now"]


@pytest.mark.parametrize("mark", ",;")
@pytest.mark.parametrize("header", ["text", "sep=,\ntext"])
def test_one_column_of_sentences_stays_whole(jobs, mark, header):
    sentences = [sentence.replace(",", mark) for sentence in SENTENCES]
    jobs.run("in.csv", "\n".join([header, *sentences]))
    assert jobs.seen == sentences
