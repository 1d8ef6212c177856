"""What a sheet shows, and what it only seems to hold."""

import datetime
import json

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from seq2onnx.errors import Seq2OnnxWarning


@pytest.fixture
def book(jobs):
    book = xlsxwriter.Workbook(jobs.folder / "in.xlsx")
    sheet = book.add_worksheet("Data")
    sheet.write_row(0, 0, ["text", "other"])
    sheet.write_row(1, 0, ["a", 1])
    return book


@pytest.fixture
def sheet(book):
    return book.worksheets()[0]


def run(jobs, book, output="out.xlsx"):
    book.close()
    jobs.run("in.xlsx", None, output, column="text")
    if output.endswith(".csv"):
        return pd.read_csv(jobs.folder / output, dtype=str, keep_default_na=False)
    return openpyxl.load_workbook(jobs.folder / output)["Data"]


def hidden_ranges(sheet):
    return [(each.min, each.max) for each in sheet.column_dimensions.values() if each.hidden]


@pytest.mark.parametrize(
    "columns, width, options, still_hidden",
    [
        ("C:XFD", None, {"hidden": True}, [(4, 16384)]),
        ("B:E", 9, {"hidden": True, "level": 1}, [(2, 2), (4, 5)]),
        ("B:C", None, {"hidden": True}, [(2, 2)]),
        ("C:C", 0, {}, []),
        ("C:C", 0.5, {}, []),
    ],
)
def test_results_can_be_seen_among_hidden_columns(jobs, book, sheet, columns, width, options, still_hidden):
    sheet.set_column(columns, width, None, options)
    written = run(jobs, book)
    column = written.column_dimensions["C"]
    assert (written["C2"].value, column.hidden, column.outline_level) == ("A", False, 0)
    assert column.width > 8
    assert hidden_ranges(written) == still_hidden


@pytest.mark.parametrize("sized", ["", "A", "AE"])
def test_results_can_be_seen_where_the_default_width_is_zero(jobs, sized):
    book = openpyxl.Workbook()
    book.active.append(["text"])
    book.active.append(["a"])
    book.active.sheet_format.defaultColWidth = 0
    for letter in sized:
        book.active.column_dimensions[letter].width = 20
    book.save(jobs.folder / "in.xlsx")
    written = openpyxl.load_workbook(jobs.run("in.xlsx", None, "out.xlsx", column="text")).active
    widths = [(letter, each.width) for letter, each in written.column_dimensions.items()]
    assert widths == sorted([("B", 40), *((letter, 20) for letter in sized)])


def test_hidden_rows_get_results_and_stay_hidden(jobs, book, sheet):
    sheet.set_row(1, options={"hidden": True})
    with pytest.warns(Seq2OnnxWarning, match=r"hidden rows \(1, from row 2\)"):
        written = run(jobs, book)
    assert (written["C2"].value, written.row_dimensions[2].hidden) == ("A", True)


def test_a_visible_sheet_comes_before_a_hidden_one(jobs, book):
    old = book.add_worksheet("Old")
    old.write_column(0, 0, ["text", "b"])
    old.hide()
    assert run(jobs, book)["C2"].value == "A"


def test_a_column_on_a_hidden_sheet_is_told(jobs, book, sheet):
    book.add_worksheet("Cover").activate()
    sheet.hide()
    with pytest.warns(Seq2OnnxWarning, match="hidden sheet 'Data'"):
        assert run(jobs, book)["C2"].value == "A"


@pytest.mark.parametrize("mode", ["auto", "manual"])
def test_a_formulas_placeholder_is_no_input(jobs, book, sheet, mode):
    book.set_calc_mode(mode)
    sheet.write_formula("A3", "=A2")
    sheet.write_formula("A4", "=A2", value="stored")
    sheet.write_array_formula("A5:A6", "{=A2:A3}")
    sheet.write("A7", 0)
    assert [cell.value for cell in run(jobs, book)["C"]] == ["output", "A", None, "STORED", None, None, "0"]
    assert jobs.failed_lines == [3, 5, 6]


def test_a_calculated_zero_is_a_value(jobs, book, sheet):
    book.calc_on_load = False  # as a spreadsheet saves it
    sheet.write_formula("B2", "=1-1")
    assert run(jobs, book, "out.csv")["other"][0] == "0"


@pytest.mark.parametrize("stored", [0, ""])
def test_other_formulas_without_a_value_are_told_and_left_empty(jobs, book, sheet, stored):
    sheet.write_formula("B2", "=1+1", value=stored)
    with pytest.warns(Seq2OnnxWarning, match=r"no stored value \(1, from cell B2\)"):
        assert run(jobs, book, "out.csv").to_numpy().tolist() == [["a", "", "A"]]


@pytest.mark.parametrize(
    "value, code, text",
    [
        (123, "00000", "00123"),
        (0, "000", "000"),
        (1234567, "00000", "1234567"),
        (12345678, r"000\-00\-0000", "012-34-5678"),
        (7, '"ID-"0000', "ID-0007"),
        (612345678, '0#" "##" "##" "##" "##', "06 12 34 56 78"),
        (2134, "[<=99999]00000;00000-0000", "02134"),
        (21341234, "[<=99999]00000;00000-0000", "02134-1234"),
        (42, "[Blue]#0000_);[Red](0000)", "0042"),
        (20240105, "yyyy-mm-dd", "20240105"),
        (-5, "yyyy-mm-dd", "-5"),
        (60, "yyyy-mm-dd", "60"),
        (1e300, "[h]:mm", "1e+300"),
        (45296, "dd.mm.yyyy", "2024-01-05"),
        (45296, 31, "2024-01-05"),  # built into Chinese and Japanese Excel
        (26 / 24, "[h]:mm", "26:00:00"),
        # No format rounds a value.
        (45296.5, "dd.mm.yyyy", "2024-01-05T12:00:00"),
        (1.5, "000", "1.5"),
        (0.12345, "0.0%", "0.12345"),
        (1234567, "#,##0,", "1234567"),
        (12, "00.0E+00", "12"),
    ],
)
def test_a_number_becomes_text_without_losing_its_meaning(jobs, book, sheet, value, code, text):
    sheet.write("B2", value, book.add_format({"num_format": code}))
    assert run(jobs, book, "out.csv")["other"][0] == text


def test_a_code_keeps_its_zeros_in_parquet_and_json(jobs, book, sheet):
    sheet.write("B2", 123, book.add_format({"num_format": "00000"}))
    book.close()
    assert pd.read_parquet(jobs.run("in.xlsx", None, "out.parquet", column="text"))["other"][0] == "00123"
    assert json.loads(jobs.run("in.xlsx", None, "out.jsonl", column="text"))["other"] == "00123"


def through_a_new_workbook(jobs, values):
    pq.write_table(pa.table({"text": ["a"] * len(values), "value": values}), jobs.folder / "in.parquet")
    path = jobs.run("in.parquet", None, "out.xlsx", column="text", overwrite=True)
    return [cell.value for cell in openpyxl.load_workbook(path).active["B"][1:]]


def test_a_float_is_exact_in_a_new_workbook(jobs):
    @settings(max_examples=10, derandomize=True, deadline=None)
    @given(st.lists(st.floats(-1e307, 1e307, allow_subnormal=False), min_size=20))
    def check(values):
        values = [0.30000000000000004, *values]
        assert through_a_new_workbook(jobs, values) == values

    check()


@pytest.mark.parametrize(
    "value, text",
    [
        (5e-324, "5e-324"),
        (1.7976931348623157e308, "1.7976931348623157e+308"),
        (datetime.datetime(2024, 1, 5, 1, 2, 3, 456789), "2024-01-05T01:02:03.456789"),
        (datetime.time(1, 2, 3, 4), "01:02:03.000004"),
        (pa.scalar(1, pa.timestamp("ns")), "1970-01-01T00:00:00.000000001"),
    ],
)
def test_what_a_cell_would_round_is_text(jobs, value, text):
    assert through_a_new_workbook(jobs, [value]) == [text]
