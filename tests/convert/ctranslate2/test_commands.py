"""A CTranslate2 model on the Hub, in `verify`, and without the library."""

import sys

import pytest

import seq2onnx
from seq2onnx.convert.ctranslate2 import ImportedModel
from seq2onnx.sources.argos import Package, read_package
from seq2onnx.sources.hub import locate
from seq2onnx.verify.run import verify
from tests.loading.test_from_hub import contents, hub  # noqa: F401
from tests.support.ctranslate2_models import (
    CAPITALS,
    LETTERS,
    argos_package,
    opennmt_spec,
    opus_mt_folder,
    save,
)
from tests.support.tokenizer_folders import patch_json
from tests.support.warned import warned

pytestmark = pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")


def failures(report):
    return {finding.check for finding in report.findings if not finding.passed}


def test_a_folder_on_the_hub_loads_without_the_library(hub, tmp_path, monkeypatch):  # noqa: F811
    folder = save(opennmt_spec(LETTERS, CAPITALS), tmp_path / "ct2")
    expected = seq2onnx.load(folder).generate("a b c", max_new_tokens=8)
    hub.publish("team/ct2", contents(folder))
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    assert seq2onnx.load("team/ct2").generate("a b c", max_new_tokens=8) == expected
    report = verify(seq2onnx.export("team/ct2", tmp_path / "export", check=False), "team/ct2", new_tokens=2)
    assert (report.reference, failures(report)) == ("numpy", set())


def test_verify_compares_through_ctranslate2_and_finds_other_weights(tmp_path):
    folder = opus_mt_folder(tmp_path / "ct2")
    export = seq2onnx.export(folder, tmp_path / "export")
    report = verify(export, folder, new_tokens=4)
    assert (report.reference, failures(report)) == ("ctranslate2", set())
    patch_json(folder / "config.json", layer_norm_epsilon=0.1)
    assert failures(verify(export, folder, new_tokens=4)) == {
        "texts against the source",
        "lengths against the source",
    }


def test_an_import_says_what_it_assumed(tmp_path):
    package = argos_package(tmp_path / "en_de")
    (notice,) = warned(seq2onnx.export, package, tmp_path / "export", check=False)
    assert "decodes as in Argos, except that it splits sentences only with --split-sentences" in notice
    patch_json(package / "model/config.json", decoder_start_token=None)
    spaces, start = warned(seq2onnx.export, package / "model", tmp_path / "export", check=False)
    assert "tokens separated by spaces" in spaces
    assert "Set decoder_start_token_id" in start


@pytest.mark.parametrize("text", ["\ufeff<unk>\r\n</s>\r\na\r\r\nb\n\r\n", "<unk>\n</s>\na\r\nb"])
def test_a_text_vocabulary_keeps_a_carriage_return_only_inside_a_token(text, tmp_path):
    tokens = ["<unk>", "</s>", "a\r", "b"]
    folder = save(opennmt_spec(tokens, tokens), tmp_path / "ct2")
    (folder / "shared_vocabulary.json").unlink()
    (folder / "shared_vocabulary.txt").write_bytes(text.encode())
    assert list(ImportedModel(locate(folder)).vocabulary.source) == tokens


def test_a_packages_pair_is_read_without_its_weights(tmp_path):
    source = locate(argos_package(tmp_path / "a.argosmodel", "en", "zt"))
    assert read_package(source) == Package("en", "zt")
    assert list(source.archive._unpacked) == ["metadata.json"]
    assert read_package(locate(tmp_path)) is None
