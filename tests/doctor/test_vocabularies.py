"""A model with two vocabularies gives wrong text wherever the source's is used to decode."""

import pytest
from transformers import AutoTokenizer

import seq2onnx
from tests.support.ctranslate2_models import CAPITALS, LETTERS, SPECIAL, opennmt_spec, save
from tests.support.tokenizer_folders import patch_json
from tests.support.vocabularies import train_pieces

pytestmark = pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")


@pytest.mark.parametrize(
    ("target", "is_marian", "wrong"),
    [
        (LETTERS, False, set()),
        (CAPITALS, False, {"Optimum", "transformers.js"}),
        ([*SPECIAL, *CAPITALS[4:]], True, {"transformers.js"}),
    ],
    ids=["shared", "separate", "marian"],
)
def test_a_separate_target_vocabulary_is_reported(target, is_marian, wrong, doctor, tmp_path):
    folder = save(opennmt_spec(LETTERS, target), tmp_path / "ct2")
    if is_marian:
        (folder / "source.spm").write_bytes(train_pieces())
        patch_json(folder / "config.json", add_source_eos=True)
    export = seq2onnx.export(folder, tmp_path / "export", check=False)
    report = doctor(export)
    assert set(report.problems) == ({"two-vocabularies"} if wrong else set())
    assert {name for name, verdict in report.verdicts.items() if verdict != "works"} == wrong
    assert (AutoTokenizer.from_pretrained(export).decode([5]) != target[5]) == ("Optimum" in wrong)
