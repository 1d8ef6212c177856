"""Sound exports pass, and each planted fault fails the checks that should see it."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
from msgspec import structs

from seq2onnx.errors import CheckpointError, FolderError, InputError
from seq2onnx.formats.layout import Layout
from seq2onnx.formats.manifest import FileRecord, Manifest
from seq2onnx.verify import references
from seq2onnx.verify.run import verify
from tests.support.checkpoints import make_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")

ENGINES = ("portable graphs", "step graphs", "native kernels")
FILES = {
    "fp32": "model.onnx",
    "fp16": "model_fp16.onnx",
    "int8": "model_int8.onnx",
    "int4": "model_int4.onnx",
}
SUFFIXES = {"fp32": "", "fp16": "_fp16", "int8": "_quantized", "int4": "_q4"}


def run(folder, against=None, **options):
    return verify(folder, against, threads=1, new_tokens=12, **options)


def failures(report):
    return {(finding.subject, finding.check) for finding in report.findings if not finding.passed}


def failing(report):
    return {subject for subject, _ in failures(report)}


def copy_of(folder, tmp_path, *precisions):
    """Its manifest lists only these precisions."""
    copy = shutil.copytree(folder, tmp_path / "copy")
    manifest = Manifest.read(copy)
    replace(manifest, precisions={name: manifest.precisions[name] for name in precisions}).write(copy)
    return copy


def update_hashes(folder):
    manifest = Manifest.read(folder)
    replace(manifest, files={name: FileRecord.of(folder / name) for name in manifest.files}).write(folder)


def change_a_weight(folder):
    """One number of the decoder's final norm."""
    graph = onnx.load(folder / "onnx/decoder_model_merged.onnx", load_external_data=False).graph
    (tensor,) = (tensor for tensor in graph.initializer if "final_norm" in tensor.name)
    place = {entry.key: entry.value for entry in tensor.external_data}
    weights = np.memmap(folder / "onnx" / place["location"], np.float32, "r+", int(place["offset"]), (1,))
    weights[0] *= 1.1
    weights.flush()


def edit_graph(folder, name, edit):
    model = onnx.load(folder / name, load_external_data=False)
    edit(model.graph)
    (folder / name).write_bytes(model.SerializeToString())
    update_hashes(folder)


def drop_output_scale(graph):
    """Logits as they would be without T5's division by the root of its width."""
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(22**0.5, np.float32), "root"))
    name = "logits"
    if loops := [node for node in graph.node if node.op_type == "Loop"]:
        graph = loops[0].attribute[0].g
        name = next(node.input[0] for node in graph.node if node.op_type == "LogSoftmax")
    index, producer = next((i, node) for i, node in enumerate(graph.node) if name in node.output)
    producer.output[0] = "scaled"
    graph.node.insert(index + 1, onnx.helper.make_node("Mul", ["scaled", "root"], [name]))


def ignore_mask(graph):
    (mask,) = (
        value.name for value in graph.input if value.name in ("attention_mask", "encoder_attention_mask")
    )
    for node in graph.node:
        node.input[:] = ["all_ones" if name == mask else name for name in node.input]
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(1, np.int64), "one"))
    graph.node.insert(0, onnx.helper.make_node("Max", [mask, "one"], ["all_ones"]))


def test_every_graph_of_a_sound_export_passes(sound, source):
    report = run(sound, source)
    assert failures(report) == set()
    assert report.reference == "transformers"
    graphs = {f"{p} {name}" for p, file in FILES.items() for name in (*ENGINES, file)}
    assert {finding.subject for finding in report.findings} == {"files", "source", *graphs}
    exact = [f.figures.get("exact_matches") for f in report.findings if f.subject.startswith("fp32")]
    assert [count for count in exact if count is not None] == [3, 3, 3, 3]


@pytest.mark.parametrize("family", ["bart", "marian", "nllb", "madlad", "longt5_tglobal"])
def test_other_families_pass(family, exported, tmp_path):
    checkpoint = make_checkpoint(tmp_path / family, family)
    options = {"tgt_lang": "deu_Latn"} if family == "nllb" else {"no_repeat_ngram_size": 2}
    report = run(exported(checkpoint, single_file=True, **options), checkpoint)
    assert (failures(report), report.reference) == (set(), "transformers")


@pytest.mark.external
def test_t5_small_passes(exported):
    assert failures(run(exported("google-t5/t5-small"), "google-t5/t5-small")) == set()


def test_without_transformers_the_numpy_pass_is_used_and_named(sound, source, tmp_path, monkeypatch):
    monkeypatch.setattr(references, "find_spec", lambda name: None)
    folder = copy_of(sound, tmp_path, "fp32")
    report = run(folder, source)
    assert (report.passed, report.reference) == (True, "numpy")
    assert "NumPy" in report.as_text()
    assert not run(folder, make_checkpoint(tmp_path / "other", seed=1)).passed


def test_a_changed_weight_fails_its_hash(sound, tmp_path):
    folder = copy_of(sound, tmp_path, "fp32")
    change_a_weight(folder)
    hashes = run(folder).findings[0]
    assert not hashes.passed
    assert "onnx/decoder_model_merged.onnx_data has changed" in hashes.summary


def test_a_changed_weight_with_an_updated_hash_differs_from_the_source(source, exported, tmp_path):
    folder = copy_of(exported(source), tmp_path, "fp32")
    change_a_weight(folder)
    update_hashes(folder)
    unproven = run(folder)
    assert unproven.passed
    assert "Not compared with the source" in unproven.as_text()
    assert failing(run(folder, source)) == {f"fp32 {name}" for name in ENGINES}


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "int4"])
def test_a_wrong_output_scale_fails(precision, sound, source, tmp_path):
    folder = copy_of(sound, tmp_path, precision)
    layout = folder / Manifest.read(folder).precisions[precision].layout
    right = Layout.read(layout)
    structs.replace(right, output_scale=right.output_scale * 22**0.5).write(layout)
    update_hashes(folder)
    report = run(folder, source)
    assert (f"{precision} native kernels", "texts against the source") in failures(report)
    assert f"{precision} portable graphs" not in failing(report)


@pytest.mark.parametrize("precision", ["fp32", "int8", "int4"])
@pytest.mark.parametrize("graph", ["encoder_model", "decoder_model_merged"])
def test_an_ignored_mask_fails_without_a_source(graph, precision, sound, tmp_path):
    folder = copy_of(sound, tmp_path, precision)
    edit_graph(folder, f"onnx/{graph}{SUFFIXES[precision]}.onnx", ignore_mask)
    report = run(folder)
    users = ENGINES[:2] if graph == "encoder_model" else ENGINES[:1]
    assert failing(report) == {f"{precision} {name}" for name in users}
    assert (f"{precision} portable graphs", "padded against alone") in failures(report)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("fault", [ignore_mask, drop_output_scale])
def test_a_fault_in_the_single_file_fails(fault, precision, sound, tmp_path):
    folder = copy_of(sound, tmp_path, precision)
    edit_graph(folder, FILES[precision], fault)
    assert failing(run(folder)) == {f"{precision} {FILES[precision]}"}


def test_the_wrong_source_fails_every_precision_with_a_clear_margin(sound, tmp_path):
    report = run(sound, make_checkpoint(tmp_path / "other", seed=1))
    assert failing(report) == {f"{p} {name}" for p in FILES for name in ENGINES}
    first = next(finding for finding in report.findings if finding.differences)
    assert first.figures["exact_matches"] == 0
    assert not any(difference.near_tie for difference in first.differences)


def test_a_source_with_another_vocabulary_fails(sound, tmp_path):
    report = run(copy_of(sound, tmp_path, "fp32"), make_checkpoint(tmp_path / "other", vocab_size=999))
    assert failures(report) == {("source", "vocabulary")}


def test_missing_and_cut_files_fail_and_the_rest_still_runs(sound, tmp_path):
    folder = copy_of(sound, tmp_path, "fp32", "int8")
    (folder / "onnx/encoder_model.onnx_data").unlink()
    (folder / "model_int8.onnx").write_bytes(b"cut")
    report = run(folder)
    assert failing(report) == {"files", *(f"fp32 {name}" for name in ENGINES), "int8 model_int8.onnx"}
    assert "int8 native kernels" in {finding.subject for finding in report.findings}


def test_nan_fails_and_stays_valid_json(source, exported, tmp_path):
    folder = copy_of(exported(source), tmp_path, "fp32")
    data = folder / "onnx/decoder_model_merged.onnx_data"
    data.write_bytes(b"\xff" * data.stat().st_size)
    update_hashes(folder)
    assert json.loads(run(folder).as_json(), parse_constant=pytest.fail)["passed"] is False


def test_an_edited_card_and_windows_line_endings_pass(source, exported, tmp_path):
    folder = copy_of(exported(source), tmp_path, "fp32")
    (folder / "README.md").write_text("My model.")
    (folder / "config.json").write_bytes((folder / "config.json").read_bytes().replace(b"\n", b"\r\n"))
    assert run(folder).passed


def test_bad_arguments_are_errors(source, exported):
    folder = exported(source)
    with pytest.raises(FolderError, match="holds no export"):
        run(source)
    with pytest.raises(CheckpointError, match="is an export"):
        run(folder, folder)
    with pytest.raises(InputError, match="Text 2"):
        run(folder, texts=["short", "a b " * 10_000])


def test_optimums_export_is_verified_without_hashes(source, tmp_path):
    from optimum.exporters.onnx import main_export

    folder = tmp_path / "optimum"
    main_export(str(source), folder, task="text2text-generation-with-past", do_validation=False)
    report = run(folder, source)
    assert failures(report) == set()
    decoders = {"fp32 decoder_model.onnx", "fp32 decoder_model_merged.onnx"}
    assert {finding.subject for finding in report.findings} == {"source", *decoders}
    assert failing(run(folder, make_checkpoint(tmp_path / "other", seed=1))) == decoders
