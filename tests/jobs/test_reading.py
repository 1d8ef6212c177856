import pytest

from seq2onnx.errors import InputError, OptionError, Seq2OnnxWarning
from seq2onnx.jobs import lines

pytestmark = pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")

TABLE = 'id,text\n1,"café, €2"\n2,b\n'
GERMAN = "„Grüße“ für 2 €, schön"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_endings(jobs, encoding, ending):
    content = TABLE.replace("café, €2", GERMAN).replace("\n", ending).encode(encoding)
    assert jobs.run("in.csv", content, "out.txt", column="text") == f"{GERMAN.upper()}\nB\n"


def test_windows_1252_is_noticed_however_late_it_shows(jobs):
    with pytest.warns(Seq2OnnxWarning, match="cp1252.*--encoding"):
        assert jobs.run("in.txt", (b"a" * 999 + b"\n") * 1100 + b"caf\xe9", "out.txt").endswith("\nCAFÉ\n")


@pytest.mark.parametrize(
    "content, encoding", [("да нет\n".encode("cp1251"), "CP1251"), ("да нет\n".encode("utf-16-le"), None)]
)
def test_other_scripts(jobs, content, encoding):
    assert jobs.run("in.txt", content, "out.txt", encoding=encoding) == "ДА НЕТ\n"


@pytest.mark.parametrize(
    "encoding, text",
    [
        ("shift_jis", "駅前の店は朝九時に開きますが、日曜日は休みです。"),
        ("euc_jp", "駅前の店は朝九時に開きますが、日曜日は休みです。"),
        ("gbk", "车站前面的商店早上九点开门，星期天休息。"),
        ("big5", "車站前面的商店早上九點開門，星期天休息。"),
        ("euc_kr", "역 앞의 가게는 아침 아홉 시에 문을 엽니다."),
        ("cp1251", "Магазин у вокзала открывается в девять часов утра."),
        ("koi8-r", "Магазин у вокзала открывается в девять часов утра."),
        ("cp1250", "Sklep przy dworcu jest już otwarty, ale właściciel się spóźnił."),
        ("cp1253", "Το κατάστημα δίπλα στον σταθμό ανοίγει στις εννέα."),
        ("cp1254", "İstasyonun yanındaki mağaza sabah dokuzda açılıyor."),
        ("cp1256", "يفتح المتجر القريب من المحطة في التاسعة صباحا."),
    ],
)
def test_legacy_encodings_are_detected_and_named(jobs, encoding, text):
    with pytest.warns(Seq2OnnxWarning, match="is read as .*--encoding"):
        jobs.run("in.csv", f"id;text\r\n1;{text}\r\n".encode(encoding), column="text")
    assert jobs.seen == [text]


@pytest.mark.parametrize("damage, encoding", [(b"\xff", "utf-8"), (b"\0", None), (b"\0x", "utf-8")])
def test_damage_spoils_only_its_own_line(jobs, damage, encoding):
    content = "a good café\nbad".encode() + damage + "\nüber alles\n".encode()
    assert jobs.run("in.txt", content, "out.txt", encoding=encoding) == "A GOOD CAFÉ\n\nÜBER ALLES\n"
    assert jobs.failed_lines == [2]


def test_utf16_without_a_mark_is_a_guess_too(jobs):
    with pytest.warns(Seq2OnnxWarning, match="utf-16-le.*--encoding"):
        jobs.run("in.csv", TABLE.encode("utf-16-le"), column="text")


def test_damaged_utf8_is_told_how_to_fail_only_its_row(jobs):
    with pytest.warns(Seq2OnnxWarning, match="--encoding utf-8 fails only the rows"):
        jobs.run("in.txt", "a good café\nbad".encode() + b"\xff\n", "out.txt")


@pytest.mark.parametrize(
    "name, content",
    [
        ("IN.CSV", "id; TEXT \n1;a, b\n2;c"),
        ("in.csv", "sep=;\nid;text\n1;a, b\n2;c\n"),
        ("in.csv", 'Sales, by month\n\nid,text\n1,"a, b"\n2,c\n'),
        ("in.csv", 'Text,,\n,,\nid,text,note\n1,"a, b",\n2,c,\n'),
        ("in.csv", 'Exported:,Monday\nid,text\n1,"a, b"\n2,c\n'),
        ("in.csv", ',text\n0,"a, b"\n1,c\n'),
        ("in.csv", 'id, text\n1, "a, b"\n2,c,,\n'),
        ("in.csv", "text\na, b\nc\n"),
        ("in.csv", "id\ttext\n1\ta, b\n2\tc\n\x1a"),
        ("in.txt", "id\ttext\r\n1\ta, b\r\n2\tc\r\n".encode("utf-16")),
        ("in.jsonl", '\ufeff{"Text ": "a, b"}\r\n\r\n{"text": "c"}'),
    ],
)
def test_files_as_people_save_them(jobs, name, content):
    assert jobs.run(name, content, "out.txt", column="text") == "A, B\nC\n"
    assert not jobs.problems


def test_a_dropped_title_and_an_assumed_header_are_told(jobs):
    with pytest.warns(Seq2OnnxWarning, match="header .* is on line 3"):
        jobs.run("in.csv", "Report\n\n" + TABLE, column="text")
    with pytest.warns(Seq2OnnxWarning, match="'hello' on line 1 .* is taken for the header"):
        assert jobs.run("in.csv", "hello\na, b\nc\n", "out.txt") == "A, B\nC\n"


def test_blank_rows_and_empty_cells_keep_their_places(jobs):
    written = jobs.run("in.csv", "id,text\n1,\n\n,\n4,d\n", column="text")
    assert written == "id,text,output\n1,,\n,,\n,,\n4,d,D\n"
    assert not jobs.problems


def test_bad_table_rows_are_reported_by_line_and_the_rest_are_done(jobs):
    content = 'id,text\n1,"two\nlines"\n2,"open\n3,c\n4,too,many\n5\n6,"f"\n'
    written = jobs.run("in.csv", content, "out.txt", column="text")
    assert written.split("\n") == ["TWO LINES", "", "C", "", "", "F", ""]
    assert jobs.failed_lines == jobs.summary.done.first_failed_lines == [4, 6, 7]


def test_quotes_in_an_unquoted_tsv_are_text(jobs):
    content = 'id\ttext\n1\t"No," he said\n2\t"open\n3\tc\n'
    assert jobs.run("in.tsv", content, "out.txt", column="text") == '"NO," HE SAID\n"OPEN\nC\n'


def test_bad_json_rows_are_reported_by_line_and_the_rest_are_done(jobs):
    rows = [
        '{"text": "a"}',
        '{"text": ',
        "[1]",
        '{"id": 4}',
        '{"text": [5]}',
        "[" * 200_000,
        '{"text": null}',
    ]
    assert jobs.run("in.jsonl", "\n".join(rows), "out.jsonl", column="text").splitlines() == [
        '{"text": "a", "output": "A"}',
        '{"output": null}',
        '{"output": null}',
        '{"id": 4, "output": null}',
        '{"text": [5], "output": null}',
        '{"output": null}',
        '{"text": null, "output": ""}',
    ]
    assert jobs.failed_lines == [2, 3, 4, 5, 6]


def test_a_giant_line_is_skipped_without_being_held(jobs, monkeypatch):
    monkeypatch.setattr(lines, "MAX_ROW_CHARACTERS", 50)
    assert jobs.run("in.txt", "a\n" + "x" * 175 + "\nc\n", "out.txt") == "A\n\nC\n"
    assert jobs.failed_lines == [2]


@pytest.mark.parametrize(
    "name, content, column, error, message",
    [
        ("in.csv", TABLE, None, OptionError, "several columns: 'id', 'text'"),
        ("in.csv", "Title\nid;text\n1;a\n", "txet", OptionError, "'id', 'text'. Did you mean 'text'"),
        ("in.csv", "text,text\na,b\n", "text", OptionError, "2 columns named"),
        ("in.csv", "", "text", InputError, "is empty"),
        ("in.csv", b"PK\3\4sheet", "text", InputError, "Save it as CSV"),
        ("in.ods", "", "text", OptionError, ".ods file"),
        ("in.jsonl", '[\n"a"\n]', "text", InputError, "not JSON Lines"),
        ("absent.csv", None, "text", InputError, "does not exist"),
    ],
)
def test_unusable_files_are_refused_before_anything_is_written(jobs, name, content, column, error, message):
    with pytest.raises(error, match=message):
        jobs.run(name, content, column=column)
    assert not list(jobs.folder.glob("out*"))
