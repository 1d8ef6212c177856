import pytest

from seq2onnx.errors import InputError, Seq2OnnxWarning
from seq2onnx.formats.textfiles import read_lines, split_lines

TEXT = "Grüße aus 東京\r\nzwei\r\n"


@pytest.fixture
def read(tmp_path):
    def save_and_read(data):
        (tmp_path / "text").write_bytes(data)
        return read_lines(tmp_path / "text")

    return save_and_read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.filterwarnings("ignore:.* read as utf-16-[lb]e")
def test_unicode_encodings_are_detected(tmp_path, encoding):
    (tmp_path / "text").write_bytes(TEXT.encode(encoding))
    assert read_lines(tmp_path / "text") == ["Grüße aus 東京", "zwei"]


def test_windows_1252_is_read_with_a_notice(read):
    with pytest.warns(Seq2OnnxWarning, match="cp1252"):
        assert read("“Grüße”".encode("cp1252")) == ["“Grüße”"]


def test_another_script_is_not_read_as_windows_1252(read):
    text = "Магазин у вокзала открывается в девять часов утра."
    with pytest.warns(Seq2OnnxWarning, match="cp1251"):
        assert read(text.encode("cp1251")) == [text]


@pytest.mark.parametrize("data", [b"\x89PNG\r\n\x1a\n\0\0\0\r", b"a\0\0\0b", b"\xff\xfe\x00"])
@pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")
def test_binary_data_is_refused(read, data):
    with pytest.raises(InputError, match="UTF-8"):
        read(data)


def test_only_line_ends_split_and_blank_lines_stay():
    assert split_lines("a\u2028b\fc\n\nd\re") == ["a\u2028b\fc", "", "d", "e"]
    assert split_lines("") == []
