import json
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from seq2onnx.errors import ExportError
from seq2onnx.exporting import swap
from seq2onnx.exporting.publish import publish, staging

OLD = {"onnx/a.onnx": "old", "onnx/gone.onnx": "old"}
NEW = {"onnx/a.onnx": "new", "config.json": "new"}
ADDED = {".git/HEAD": "ref", "onnx/notes.txt": "mine"}

# Dies just before its nth file operation, with no chance to clean up.
KILLED_EXPORT = """
import json, os, sys
from pathlib import Path
from seq2onnx.exporting import publish, swap
output, files, left = Path(sys.argv[1]), json.loads(sys.argv[2]), int(sys.argv[3])
if sys.argv[4] == "renames":
    swap._exchange = lambda *_: False
def count_down(event, _):
    global left
    if event in ("os.rename", "os.link", "os.rmdir", "ctypes.dlopen"):
        left -= 1
        if left < 0:
            os._exit(9)
sys.addaudithook(count_down)
with publish.staging(output) as new:
    (new / "onnx").mkdir()
    for name, text in files.items():
        (new / name).write_text(text)
    publish.publish(new, output)
"""


def listed(files):
    return files | {"seq2onnx.json": json.dumps({"files": list(files)})}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def read(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()
    }


def replace(output, files):
    with staging(output) as new:
        write(new, listed(files))
        publish(new, output)


@pytest.fixture
def output(tmp_path):
    write(tmp_path / "out", listed(OLD) | ADDED)
    return tmp_path / "out"


@pytest.mark.parametrize("exchange", [True, False])
def test_replacing_keeps_added_files_and_drops_the_earlier_export(output, exchange, monkeypatch):
    if not exchange:
        monkeypatch.setattr(swap, "_exchange", lambda *_: False)
    (output / ".git/refs").mkdir()
    (output / "link").symlink_to("nowhere")
    replace(output, NEW)
    assert read(output) == listed(NEW) | ADDED
    assert (output / ".git/refs").is_dir()
    assert (output / "link").readlink() == Path("nowhere")
    assert [path.name for path in output.parent.iterdir()] == ["out"]


@pytest.mark.parametrize("method", ["exchange", "renames"])
def test_a_kill_at_any_moment_leaves_a_whole_export_and_the_next_one_cleans_up(tmp_path, method):
    seen = []
    for moment in count():
        output = tmp_path / str(moment) / "out"
        write(output, listed(OLD) | ADDED)
        arguments = [output, json.dumps(listed(NEW)), str(moment), method]
        status = subprocess.run([sys.executable, "-c", KILLED_EXPORT, *arguments]).returncode
        if status == 0:
            break
        assert status == 9
        after_kill = read(output)
        with staging(output):
            pass
        seen.append(read(output))
        assert seen[-1] in (listed(OLD) | ADDED, listed(NEW) | ADDED)
        # Between two plain renames the folder is away, until the next export puts it back.
        assert after_kill == seen[-1] or (method == "renames" and not after_kill)
        assert [path.name for path in output.parent.iterdir()] == ["out"]
    assert (seen[0], seen[-1]) == (listed(OLD) | ADDED, listed(NEW) | ADDED)


def test_an_empty_folder_is_filled(tmp_path):
    replace(tmp_path, NEW)
    assert read(tmp_path) == listed(NEW)


def test_the_working_folder_stays_valid(output, monkeypatch):
    monkeypatch.chdir(output)
    replace(output, NEW)
    assert read(Path()) == read(output) == listed(NEW) | ADDED


def test_an_added_file_is_never_overwritten(output):
    write(output, {"config.json": "mine"})
    before = read(output)
    with pytest.raises(ExportError, match=r"overwrite.*config\.json"):
        replace(output, NEW)
    assert read(output) == before


def test_an_export_with_a_damaged_manifest_can_be_replaced(output):
    write(output, {"seq2onnx.json": "{"})
    replace(output, NEW)
    assert read(output).items() >= (listed(NEW) | ADDED).items()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_explained_and_changes_nothing(output):
    with pytest.raises(ExportError, match="disk is full"), staging(output) as new:
        (new / "weights").symlink_to("/dev/full")
        (new / "weights").write_bytes(b"data")
    assert read(output) == listed(OLD) | ADDED
    assert [path.name for path in output.parent.iterdir()] == ["out"]
