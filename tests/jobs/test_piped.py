import io

import pytest

from seq2onnx.errors import InputError, OptionError, Seq2OnnxWarning
from seq2onnx.jobs.piped import piped_lines

pytestmark = pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")

LINES = ["Plain text first.", "", "„Grüße“ für 2 €, schön", "last"]


class Pipe(io.RawIOBase):
    def __init__(self, *blocks):
        self.blocks = list(blocks)

    def read(self, _):
        return self.blocks.pop(0) if self.blocks else b""


def texts(stream, encoding=None):
    return [line.text for line in piped_lines(stream, encoding)]


@pytest.mark.parametrize("size", [4, 12, 1000])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_lines_do_not_depend_on_how_the_bytes_arrive(encoding, size):
    data = "\r\n".join(LINES).encode(encoding)
    assert texts(Pipe(*(data[start : start + size] for start in range(0, len(data), size)))) == LINES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_line_never_waits_for_the_next(encoding):
    pipe = Pipe("größer\n".encode(encoding), b"never read")
    assert (next(piped_lines(pipe, None)).text, pipe.blocks) == ("größer", [b"never read"])


def test_a_nul_after_ascii_fails_only_its_line():
    lines = list(piped_lines(Pipe(b"one\n", None, b"t\0o\n", "drü\n".encode()), None))
    assert [(line.text, bool(line.problem)) for line in lines[::2]] == [("one", False), ("drü", False)]
    assert "NUL" in lines[1].problem


def test_a_redirected_file_is_judged_whole_from_where_it_stands(tmp_path):
    lines = ["0" * 65_530, "№ 1", "Магазин у вокзала открывается в девять часов утра."]
    (tmp_path / "in").write_bytes("\n".join(["read already", *lines]).encode("cp1251"))
    with (tmp_path / "in").open("rb", buffering=0) as file, pytest.warns(Seq2OnnxWarning, match="cp1251"):
        file.readline()
        assert texts(file) == lines


def test_a_named_encoding_wins():
    assert texts(Pipe("東京".encode("shift_jis")), "shift_jis") == ["東京"]
    with pytest.raises(OptionError, match="klingon"):
        texts(Pipe(), "klingon")
    with pytest.raises(InputError, match="not utf-16 text"):
        texts(Pipe(b"a\0b\0"), "utf-16")
