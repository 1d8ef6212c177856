"""Exports with a shortlist: which requests use it, what it leaves alone, and how its misses are reported."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import seq2onnx
from seq2onnx.convert import samples
from seq2onnx.convert.shortlist import ShortlistTexts
from seq2onnx.errors import FolderError, InputError, OptionError, Seq2OnnxWarning
from seq2onnx.formats.manifest import Manifest
from seq2onnx.verify.limits import verdict
from tests.support import tiny
from tests.support.warned import warned

pytestmark = pytest.mark.filterwarnings("ignore::seq2onnx.errors.Seq2OnnxWarning")

VOCABULARY = 9001
SOURCES = tiny.random_ids(0, 9, 3, 17, 12)


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """A BART with random weights and a shortlist fitted on one word, and the export's warnings."""
    folder, source = tmp_path_factory.mktemp("shortlist"), tiny.checkpoint("bart", vocab_size=VOCABULARY)
    with pytest.MonkeyPatch.context() as patch:  # a calibration file would change the quantization too
        patch.setattr("seq2onnx.exporting.api.ShortlistTexts", lambda: ShortlistTexts([("a", "a")]))
        return folder, warned(seq2onnx.export, source, folder, ["int8", "fp32"], shortlist=True)


@pytest.fixture(scope="module")
def model(export):
    return seq2onnx.load(export[0])


@pytest.fixture(scope="module")
def whole():
    return seq2onnx.load(tiny.export("bart", vocab_size=VOCABULARY), "int8")


def generate(model, sources=SOURCES, **options):
    return model.generate(sources, **{"max_new_tokens": 8, "min_new_tokens": 8, "num_beams": 1, **options})


def test_the_self_check_reports_the_miss_rate_and_warns(export):
    folder, warnings = export
    checks = Manifest.read(folder).checks
    rate = f"misses {checks['int8']['shortlist_miss_rate']:.1%} of the best tokens"
    assert rate in verdict("int8", checks["int8"]) and "shortlist_miss_rate" not in checks["fp32"]
    assert "fitted on the built-in texts" in warnings[0]
    assert any(warning.startswith(f"The int8 shortlist {rate}") for warning in warnings)


def test_only_the_layout_and_the_shortlists_own_file_differ(export):
    plain, files = (
        Manifest.read(each).files for each in (tiny.export("bart", vocab_size=VOCABULARY), export[0])
    )
    changed = {name for name in files if name.startswith("onnx/") and files[name] != plain.get(name)}
    assert changed == {"onnx/layout_quantized.json", "onnx/shortlist_quantized.data"}


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"num_beams": 2, "repetition_penalty": 1.3}])
def test_a_search_uses_it_and_is_the_same_alone_as_in_a_batch(model, whole, options):
    together = generate(model, **options)
    assert together == [generate(model, [source], **options)[0] for source in SOURCES]
    assert together != generate(whole, **options)


@pytest.mark.parametrize(
    "options", [{"logprobs": 2}, {"logprobs": 0, "num_beams": 2}, {"do_sample": True, "seed": 0}]
)
def test_logprobs_and_sampling_use_the_whole_head(model, whole, options):
    assert generate(model, **options) == generate(whole, **options)


def test_score_uses_the_whole_head(model, whole):
    assert model.score(SOURCES, SOURCES) == whole.score(SOURCES, SOURCES)


def test_any_number_of_named_tokens_is_exact(model, whole):
    favoured = [[[token], 100.0] for token in range(3000, 4000)]
    found, expected = (generate(each, sequence_bias=favoured) for each in (model, whole))
    assert found == expected
    assert all(3000 <= result.token_ids[3] < 4000 for result in found)


def test_onnx_runtime_says_that_it_does_not_use_it(export):
    with pytest.warns(Seq2OnnxWarning, match="shortlist .* is not used"):
        seq2onnx.load(export[0], engine="onnxruntime")


def test_a_missing_shortlist_is_damage(export, tmp_path):
    folder = shutil.copytree(export[0], tmp_path / "copy")
    (folder / "onnx/shortlist_quantized.data").unlink()
    with pytest.raises(FolderError, match=r"shortlist_quantized\.data is missing"):
        seq2onnx.load(folder)
    manifest = Manifest.read(folder)
    replace(manifest, precisions={"int8": replace(manifest.precisions["int8"], shortlist=None)}).write(folder)
    with pytest.raises(FolderError, match="lists no shortlist file"):
        seq2onnx.load(folder)


def test_a_low_rank_head_is_never_missed(tmp_path):
    source = shutil.copytree(tiny.checkpoint("t5v1_1", vocab_size=VOCABULARY), tmp_path / "checkpoint")
    weights = load_file(source / "model.safetensors")
    head = weights["lm_head.weight"]
    # Four directions, and what all tokens have in common, which takes none of the rank of five.
    weights["lm_head.weight"] = np.ascontiguousarray(head[:, :4] @ head[:4] + head[5])
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    lines = tmp_path / "lines.txt"
    lines.write_text("no output\n" + "".join(f"{a}\t{b}\n" for a, b in samples.CALIBRATION), "utf-8")
    warnings = warned(seq2onnx.export, source, tmp_path / "out", "int4", shortlist=True, calibration=lines)
    assert [each for each in warnings if "shortlist" in each] == [
        "Only 16 of 17 calibration lines give the output that a shortlist needs."
    ]
    assert Manifest.read(tmp_path / "out").checks["int4"]["shortlist_miss_rate"] == 0


def test_misses_are_counted_on_pairs_that_are_not_fitted():
    pairs = [(f"source {index}", "output") for index in range(10)]
    fitted, held_out = ShortlistTexts.split(pairs + pairs[::-1])
    assert (len(fitted), len(held_out)) == (8, 2) and {*fitted, *held_out} == set(pairs)
    assert ShortlistTexts.split(pairs[:4]) == (pairs[:4], samples.CHECK)


def test_an_export_that_cannot_have_one_says_why(tmp_path):
    source, folder, lines = tiny.checkpoint("t5"), tmp_path / "out", tmp_path / "lines.txt"
    with pytest.raises(OptionError, match="int8 and int4 only"):
        seq2onnx.export(source, folder, ["fp32", "fp16"], shortlist=True)
    lines.write_text("an input\nanother\t\n")
    with pytest.raises(InputError, match="a tab and its output"):
        seq2onnx.export(source, folder, "int8", shortlist=True, calibration=lines)
    with pytest.warns(Seq2OnnxWarning, match="has no shortlist: one saves time from 8,192 tokens"):
        seq2onnx.export(source, folder, "int8", shortlist=True, check=False)
    assert Manifest.read(folder).precisions["int8"].shortlist is None


@pytest.mark.external
def test_t5_small_keeps_its_translations(exported):
    folder = exported("google-t5/t5-small", precision="int8", shortlist=True)
    plain = exported("google-t5/t5-small", precision="int8")
    texts = [source for source, _ in samples.CHECK if source.startswith("translate")]
    for beams in (1, 4):
        found, expected = (seq2onnx.load(each).generate(texts, num_beams=beams) for each in (folder, plain))
        assert [each.text for each in found] == [each.text for each in expected]
        if beams > 1:
            assert [each.score for each in found] == pytest.approx(
                [each.score for each in expected], abs=0.03
            )
