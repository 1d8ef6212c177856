import json
import shutil
from pathlib import Path

import pytest

import seq2onnx
from seq2onnx.errors import FolderError
from seq2onnx.formats.layout import Layout
from tests.support import tiny
from tests.support.specs import edit_json, read_tensors, write_tensors

STORED = Path(__file__).parents[1] / "compatibility/format_2/onnx/layout.json"


@pytest.mark.parametrize("family", ["longt5_tglobal", "t5gemma2"])
def test_a_layout_is_written_as_it_was_read(tmp_path, family):
    path = tiny.export(family) / "onnx/layout_quantized.json"
    Layout.read(path).write(tmp_path / "copy.json")
    assert (tmp_path / "copy.json").read_bytes() == path.read_bytes()


def test_fields_newer_than_the_file_get_their_defaults():
    assert "kv_heads" not in STORED.read_text()
    attention = Layout.read(STORED).decoder.layers[0].attention
    assert (attention.kv_heads, attention.head_size, attention.window) == (3, 10, None)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("heads", value) for value in (-1, 2**48, 1.0, True, "3", None)),
        *(("scale", value) for value in (float("nan"), float("inf"), -(2.0**48))),
        ("kv_heads", 0),
        ("projections", []),
        ("rotary", []),
        ("a_later_field", 1),
    ],
)
def test_an_impossible_value_is_refused_by_name(tmp_path, key, value):
    fields = json.loads(STORED.read_text())
    fields["encoder"]["layers"][0]["attention"][key] = value
    (tmp_path / "layout.json").write_text(json.dumps(fields))
    with pytest.raises(FolderError, match=f"layout.json is damaged: .*{key}"):
        Layout.read(tmp_path / "layout.json")


def test_a_head_that_is_tied_only_to_the_encoder_is_stored_once(tmp_path):
    source = shutil.copytree(tiny.checkpoint("t5"), tmp_path / "source")
    tensors = read_tensors(source)
    write_tensors(source, tensors | {"decoder.embed_tokens.weight": tensors["shared.weight"].flip(0)})
    edit_json(source / "config.json", transformers_version="5.0.0")
    layout = Layout.read(seq2onnx.export(source, tmp_path / "out", "int8") / "onnx/layout_quantized.json")
    assert layout.head.weight == layout.encoder.embedding.table != layout.decoder.embedding.table
