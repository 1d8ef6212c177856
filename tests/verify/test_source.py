"""What verify reads from a source besides its weights, and what it does if Transformers misreads those."""

import json
import shutil

import pytest
import transformers

import seq2onnx
from seq2onnx.options.defaults import OVERRIDES_KEY
from seq2onnx.tokenizer.config import FILE_NAMES
from seq2onnx.verify import references
from seq2onnx.verify.run import verify
from tests.support import tiny, transformers5
from tests.support.checkpoints import FAMILIES
from tests.support.specs import edit_json, read_tensors, write_tensors
from tests.verify.test_run import update_hashes

pytestmark = pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")


def run(folder, source):
    return verify(folder, source, threads=1, new_tokens=2)


def failures(report):
    return {finding.check: finding.summary for finding in report.findings if not finding.passed}


@pytest.fixture
def no_graphs(monkeypatch):
    monkeypatch.setattr("seq2onnx.verify.run._Verification._check_graphs", lambda *_: None)


def export(source, folder, **options):
    return seq2onnx.export(source, folder / "export", check=False, **options)


@pytest.mark.parametrize(
    ("family", "special"), [("t5", False), ("t5", True), ("bart", False), ("nllb", True)]
)
def test_the_base_models_tokenizer_fails_for_a_fine_tune_with_added_tokens(
    family, special, tmp_path, no_graphs
):
    base = tiny.checkpoint(family)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["{{", "}}"], special_tokens=special)
    tuned = shutil.copytree(tiny.checkpoint(family, vocab_size=len(tokenizer)), tmp_path / "tuned")
    tokenizer.save_pretrained(tuned)
    found = failures(run(export(tuned, tmp_path, tokenizer=base), tuned))
    assert list(found) == ["tokenizer"]
    assert "{{" in found["tokenizer"]
    report = run(export(tuned, tmp_path), tuned)
    assert failures(report) == {}
    assert "through Transformers too" in report.as_text()


@pytest.mark.parametrize(
    ("family", "edit"), [("nllb", {"src_lang": "deu_Latn"}), ("bart", {"add_prefix_space": True})]
)
def test_a_tokenizer_with_the_same_vocabulary_and_other_ids_fails(family, edit, tmp_path, no_graphs):
    other = shutil.copytree(tiny.checkpoint(family), tmp_path / "other")
    transformers.AutoTokenizer.from_pretrained(other, **edit).save_pretrained(other)
    folder = export(tiny.checkpoint(family), tmp_path, tokenizer=other)
    assert "has the ids" in failures(run(folder, tiny.checkpoint(family)))["tokenizer"]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_familys_own_sidecars_pass(family, tmp_path, no_graphs):
    report = run(export(tiny.checkpoint(family), tmp_path), tiny.checkpoint(family))
    assert failures(report) == {}
    # Only Transformers 5 has T5Gemma 2.
    assert ("through Transformers too" in report.as_text()) == (family != "t5gemma2")


def test_tokens_added_to_a_slow_tokenizer_are_judged_by_the_slow_class(tmp_path, no_graphs):
    tokenizer = transformers.T5Tokenizer.from_pretrained(tiny.checkpoint("t5"))
    tokenizer.add_tokens(["$$$", "\n", "<sep>"])
    weights = tiny.checkpoint("t5", vocab_size=len(tokenizer))
    source = shutil.copytree(weights, tmp_path / "source", ignore=lambda *_: FILE_NAMES)
    tokenizer.save_pretrained(source)
    report = run(export(source, tmp_path), source)
    assert failures(report) == {}
    assert "through Transformers too" in report.as_text()


def test_a_fault_in_our_own_reader_fails_through_transformers(tmp_path, monkeypatch, no_graphs):
    folder = export(tiny.checkpoint("t5"), tmp_path)
    monkeypatch.setattr("seq2onnx.tokenizer.tokenizer._framed", lambda rows, frame: rows)
    assert "through Transformers" in failures(run(folder, tiny.checkpoint("t5")))["tokenizer"]


def test_a_source_without_a_tokenizer_is_said_not_to_be_compared(tmp_path, no_graphs):
    bare = shutil.copytree(tiny.checkpoint("t5"), tmp_path / "bare", ignore=lambda *_: FILE_NAMES)
    report = run(export(bare, tmp_path, tokenizer=tiny.checkpoint("t5")), bare)
    assert report.passed
    assert "has no tokenizer" in report.as_text()


@pytest.mark.parametrize(
    "edit",
    [{"num_beams": 4}, {"max_new_tokens": 9}, {"eos_token_id": [1, 7]}, {"forced_bos_token_id": 8}],
    ids=str,
)
def test_other_generation_settings_fail_unless_the_export_was_given_them(edit, tmp_path, no_graphs):
    source = tiny.checkpoint("t5")
    other = shutil.copytree(source, tmp_path / "other")
    edit_json(other / "generation_config.json", **edit)
    (name,) = edit
    for exported, against in ((source, other), (other, source)):
        found = failures(run(export(exported, tmp_path), against))
        assert list(found) == ["generation settings"]
        assert name.replace("new_tokens", "length") in found["generation settings"]
    report = run(export(source, tmp_path, **edit), source)
    assert report.passed
    assert f"given to the export: {name}" in report.as_text()


@pytest.mark.parametrize("family", ["nllb", "mbart", "mbart50", "m2m100"])
def test_languages_given_to_the_export_pass_with_or_without_a_record(family, tmp_path, no_graphs):
    source = tiny.checkpoint(family)
    src_lang, tgt_lang = seq2onnx.tokenizer.Tokenizer.load(source).languages.targets()[3:5]
    folder = export(source, tmp_path, src_lang=src_lang, tgt_lang=tgt_lang)
    assert failures(run(folder, source)) == {}
    config = json.loads((folder / "config.json").read_text())
    del config[OVERRIDES_KEY]
    (folder / "config.json").write_text(json.dumps(config))
    update_hashes(folder)
    report = run(folder, source)
    assert failures(report) == {}
    assert "does not record its flags" in report.as_text()


def outcome(folder, source):
    report = run(folder, source)
    return failures(report), report.reference, report.as_text()


def test_flan_t5_saved_by_transformers_5_passes_under_either_release(tmp_path):
    saved = transformers5.call(transformers5.resave, tiny.checkpoint("t5v1_1"), tmp_path / "saved")
    folder = export(saved, tmp_path)
    failed, reference, text = transformers5.call(outcome, folder, saved)
    assert (failed, reference) == ({}, "transformers")
    assert "through Transformers 5" in text
    with pytest.warns(seq2onnx.Seq2OnnxWarning, match=r"Transformers 4\.57\S* misreads"):
        failed, reference, text = outcome(folder, saved)
    assert (failed, reference) == ({}, "numpy")
    assert "Install Transformers 5" in text


def test_transformers_5_is_the_reference_for_what_4_saved_unless_it_misreads_it(tmp_path):
    source = tiny.checkpoint("marian")
    folder = export(source, tmp_path)
    assert transformers5.call(outcome, folder, source)[:2] == ({}, "transformers")
    stale = shutil.copytree(source, tmp_path / "stale")
    tensors = read_tensors(stale)
    write_tensors(stale, tensors | {"lm_head.weight": tensors["model.shared.weight"].flip(0)})
    failed, reference, text = transformers5.call(outcome, folder, stale)
    assert (failed, reference) == ({}, "numpy")
    assert "misreads" in text


def test_weights_that_transformers_leaves_random_are_named(tmp_path):
    source = shutil.copytree(tiny.checkpoint("bart", tie_word_embeddings=False), tmp_path / "source")
    write_tensors(
        source, {name: each for name, each in read_tensors(source).items() if "embed_tok" not in name}
    )
    failed, reference, text = outcome(export(source, tmp_path), source)
    assert (failed, reference) == ({}, "numpy")
    assert "embed_tokens.weight with random values" in text


def test_the_release_that_saved_the_source_is_believed_over_our_reader(tmp_path, monkeypatch):
    monkeypatch.setattr(references.reference, "logits", lambda *_: pytest.fail("Our reader was asked."))
    source = references.open_reference(seq2onnx.sources.hub.locate(tiny.checkpoint("t5")))
    assert source.kind == "transformers"
