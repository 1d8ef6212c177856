import datetime
import io
import re
import zipfile

import openpyxl
import pyarrow.parquet as pq
import pytest
from openpyxl.chart import BarChart, Reference
from openpyxl.styles import Font
from openpyxl.utils.escape import unescape

from seq2onnx.errors import InputError, OptionError
from seq2onnx.jobs import run
from seq2onnx.jobs.workbooks import reading, writing

pytestmark = pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")

SHEET = "xl/worksheets/sheet1.xml"
TABLE = [["id", "text"], [1, "a"], [2, "b"]]
DAY = datetime.datetime(2024, 2, 1, 9, 30)


def workbook(edit=lambda sheet: None, **sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    edit(book.worksheets[0])
    book.save(file)
    return file.getvalue()


def parts(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def with_xml(data, change, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, content in parts(data).items():
            archive.writestr(name, change(content.decode()) if name == SHEET else content)
    return file.getvalue()


def cells(path, index=0, **how):
    book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), **how)
    return [list(row) for row in book.worksheets[index].values]


def copy(jobs, content, **more):
    return jobs.run("in.xlsx", content, **{"output": "out.xlsx", "column": "text"} | more)


def test_everything_but_the_new_cells_stays_byte_for_byte(jobs):
    def decorate(sheet):
        sheet["A2"].number_format, sheet["B2"].font = "0.00", Font(bold=True)
        chart = BarChart()
        chart.add_data(Reference(sheet, 1, 2, 1, 3))
        sheet.add_chart(chart)

    data = workbook(decorate, Data=[["id", "text", "x"], [1, "a", DAY], [2, "b", "=A3*2"]], Notes=[["keep"]])
    data = with_xml(data, lambda xml: re.sub("</f><v ?/>|</f><v></v>", "</f><v>4</v>", xml))
    path = copy(jobs, data)
    assert cells(path, data_only=True, read_only=True) == [
        ["id", "text", "x", "output"],
        [1, "a", DAY, "A"],
        [2, "b", 4, "B"],
    ]
    assert openpyxl.load_workbook(path).active["D2"].font.bold
    before, after = parts(data), parts(path.read_bytes())
    for found in before, after:
        found[SHEET] = re.sub(rb'<c r="D.*?</c>|<dimension.*?>', b"", found[SHEET])
    assert after == before


def test_a_title_and_blank_rows_read_as_in_csv(jobs):
    rows = [["Text"], [], ["id", "TEXT "], [1, "a"], [], [3], [4, 12]]
    data = workbook(lambda sheet: sheet.merge_cells("A1:F1"), Notes=rows)
    assert [row[2] for row in cells(copy(jobs, data))] == [None, None, "output", "A", None, None, "12"]
    assert copy(jobs, data, output="out.csv") == "\ufeffid,TEXT ,output\n1,a,A\n,,\n3,,\n4,12,12\n"


def test_empty_cells_with_a_format_do_not_push_the_column_away(jobs):
    def decorate(sheet):
        for name in ("C2", "E2", "E3", "B900"):
            sheet[name].font = Font(italic=True)

    path = copy(jobs, workbook(decorate, Data=TABLE))
    assert [row[2] for row in cells(path)[:3]] == ["output", "A", "B"]
    assert re.findall(rb'r="(\w)2"', parts(path.read_bytes())[SHEET]) == [b"A", b"B", b"C", b"E"]
    assert jobs.summary.done.rows == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda xml: re.sub(r' r="\w+"', "", xml),
        lambda xml: re.sub(r"<(/?)(?=\w)", r"<\1x:", xml).replace("xmlns=", "xmlns:x="),
        lambda xml: re.sub(r'<dimension ref="[^"]*" ?/>', '<dimension ref="A1"></dimension>', xml),
        lambda xml: re.sub(r"<dimension.*?>", "", xml).replace("<row", "\n  <row"),
    ],
    ids=["no references", "a prefix", "a wrong dimension", "indented"],
)
def test_sheets_as_other_programs_write_them(jobs, change):
    path = copy(jobs, with_xml(workbook(Data=TABLE), change))
    assert cells(path, read_only=True) == [["id", "text", "output"], [1, "a", "A"], [2, "b", "B"]]


@pytest.mark.parametrize("text", ["=1+1", "#N/A", " <b>&\r\n😀 ", "a\0\x0b_x0041_"])
@pytest.mark.parametrize(
    "name, content", [("in.xlsx", workbook(Data=TABLE)), ("in.csv", "id,text\n1,a")], ids=["xlsx", "csv"]
)
def test_a_result_is_always_text(jobs, name, content, text):
    path = jobs.run(name, content, "out.xlsx", column="text", model=lambda _: text)
    cell = openpyxl.load_workbook(path).active["C2"]
    assert cell.data_type == "s"
    assert unescape(cell.value) == text


def test_cells_without_usable_text_fail_their_rows(jobs):
    rows = [["text"], ["#N/A"], ["=A1"], ["long"], ["a_x000D_b_x0041_"]]
    path = copy(jobs, workbook(Data=rows), model=lambda text: "x" * 40_000 if text == "long" else repr(text))
    assert [row[1] for row in cells(path)] == ["output", None, None, None, r"'a\rb_x005F_x0041_'"]
    assert jobs.failed_lines == [2, 3, 4]


def test_the_sheet_is_the_one_with_the_column_or_the_one_named(jobs):
    data = workbook(Cover=[["Read me"]], Empty=[], Data=TABLE)
    assert cells(copy(jobs, data), 2)[1] == [1, "a", "A"]
    path = copy(jobs, workbook(May=TABLE, June=TABLE), sheet="june", overwrite=True)
    assert (cells(path, 0), cells(path, 1)[1]) == (TABLE, [1, "a", "A"])


def test_types_cross_formats_where_nothing_is_lost(jobs):
    data = workbook(Data=[["n", "text", "when", "mixed"], [1, "a", DAY, 1], [2.5, "b", None, "x"]])
    assert pq.read_table(copy(jobs, data, output="t.parquet")).to_pylist() == [
        {"n": 1.0, "text": "a", "when": DAY, "mixed": "1", "output": "A"},
        {"n": 2.5, "text": "b", "when": None, "mixed": "x", "output": "B"},
    ]
    back = jobs.run("t.parquet", None, "back.xlsx", column="text", output_column="again")
    assert cells(back)[1] == [1, "a", DAY, "1", "A", "A"]
    content = '{"id": 1234567890123456789, "code": "007", "on": true, "text": "=a"}'
    path = jobs.run("in.jsonl", content, "json.xlsx", column="text")
    assert cells(path, data_only=True)[1] == ["1234567890123456789", "007", True, "=a", "=A"]


def test_a_stopped_job_resumes(jobs, monkeypatch):
    monkeypatch.setattr(run, "CHUNK_ROWS", 1)
    with pytest.raises(KeyError):
        copy(jobs, workbook(Data=TABLE), model={"a": "first run"}.__getitem__)
    assert [row[2] for row in cells(copy(jobs, None, resume=True))] == ["output", "first run", "B"]


@pytest.mark.parametrize(
    "content, more, error, message",
    [
        (workbook(May=TABLE, June=TABLE), {}, OptionError, "'May', 'June'. Pick one with --sheet"),
        (workbook(May=TABLE), {"sheet": "June"}, OptionError, "no sheet 'June'.*'May'"),
        (workbook(May=TABLE), {"column": "txet"}, OptionError, "Did you mean 'text'"),
        (workbook(May=TABLE), {"column": "id"}, InputError, "no text"),
        (workbook(May=[]), {}, InputError, "is empty"),
        (workbook(May=TABLE)[:-40], {}, InputError, "is damaged"),
        (with_xml(workbook(May=TABLE), lambda xml: xml[:-30]), {}, InputError, "is damaged"),
        (with_xml(workbook(May=TABLE), str).replace(b"Office", b"Offish"), {}, InputError, "checksum"),
        (b"id,text\n", {}, InputError, "not an .xlsx workbook"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600), {}, InputError, "encrypted.*password"),
        (with_xml(workbook(May=TABLE), lambda xml: xml + " " * 10**6), {}, InputError, "unpacks to 1 MB"),
        (with_xml(workbook(May=TABLE), str, zipfile.ZIP_BZIP2), {}, InputError, "method than deflate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_and_nothing_is_overwritten(jobs, monkeypatch, content, more, error, message):
    monkeypatch.setattr(reading, "MAX_UNPACKED_BYTES", 10**6)
    (jobs.folder / "out.xlsx").write_text("old")
    with pytest.raises(error, match=message):
        copy(jobs, content, overwrite=True, **more)
    assert [path.read_text() for path in jobs.folder.glob("out*")] == ["old"]


@pytest.mark.parametrize(
    "content, message", [("a\nb\nc", "more rows"), ("a" * 40_000, "Line 1 .* 32,767")], ids=len
)
def test_what_a_sheet_cannot_hold_is_refused_before_any_work(jobs, monkeypatch, content, message):
    monkeypatch.setattr(writing, "MAX_ROWS", 3)
    with pytest.raises(InputError, match=message):
        jobs.run("in.txt", content, "out.xlsx")
    assert not jobs.seen
