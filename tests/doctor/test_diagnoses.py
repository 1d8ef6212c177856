"""Each diagnosis is checked against the runtime that it speaks of, and each mending command is run."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from optimum.onnxruntime import ORTModelForSeq2SeqLM

from seq2onnx.formats.manifest import Manifest
from tests.support import other_exports as made
from tests.support import tiny
from tests.support.checkpoints import load_reference
from tests.support.specs import edit_json

SOURCE = torch.tensor([[9, 30, 41, 17, 1]])
ALL = ("seq2onnx", "Optimum", "transformers.js", "ONNX Runtime")


def mend(finding):
    command = finding["mend"]
    if "from transformers" in command:  # a new process would spend ten seconds on the import
        exec(shlex.split(command)[2], {})
    else:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        subprocess.run(command, shell=True, check=True, env=os.environ | {"PATH": path})


def notes(report):
    return {finding["code"]: finding for finding in report["findings"] if not finding["is_problem"]}


def optimum_output(folder, **options):
    model = ORTModelForSeq2SeqLM.from_pretrained(folder, **options)
    return model.generate(SOURCE, min_new_tokens=6, max_new_tokens=6).tolist()


def right_output(model):
    return (
        load_reference(made.checkpoint(model)).generate(SOURCE, min_new_tokens=6, max_new_tokens=6).tolist()
    )


@pytest.fixture
def sound(tmp_path):
    """A transformers.js folder with no problem, to plant one in."""
    folder = made.copy_of(made.with_external_data("t5"), tmp_path / "user's $model")
    settings = {"dtype": "fp32", "use_external_data_format": True}
    edit_json(folder / "config.json", hidden_size=30, **{"transformers.js_config": settings})
    return folder


@pytest.mark.external
def test_the_head_size_of_optimums_flan_t5_is_quoted_as_in_the_error(doctor):
    report = doctor(made.optimum(made.FLAN, "cached"), "--no-generate")
    assert list(report.problems) == ["head-size"]
    assert "Got: 85 Expected: 64" in report.problems["head-size"]["cause"]
    assert [report.verdicts[name] for name in ALL] == ["works", "fails", "fails", "works"]


def test_a_quantized_mt5_has_the_head_size_mismatch(doctor, tmp_path):
    folder = made.copy_of(made.quantized("mt5", "avx2"), tmp_path / "m")
    with pytest.raises(Exception, match="Got: 7 Expected: 10"):
        optimum_output(folder)
    (finding,) = doctor(folder).problems.values()
    assert "Got: 7 Expected: 10" in finding["cause"]
    mend(finding)
    assert doctor(folder)["ok"]
    assert len(optimum_output(folder)[0]) == 7


def test_an_optimized_model_with_madlads_heads_has_the_head_size_mismatch(doctor, tmp_path):
    folder = made.copy_of(made.optimum("madlad", "optimized"), tmp_path / "m")
    with pytest.raises(Exception, match="Got: 64 Expected: 128"):
        optimum_output(folder)
    (finding,) = doctor(folder).problems.values()
    assert "Got: 64 Expected: 128" in finding["cause"]
    mend(finding)
    assert doctor(folder)["ok"]
    assert optimum_output(folder) == right_output("madlad")


def test_split_decoders_meet_the_mismatch_only_with_io_binding(doctor):
    folder = made.split("t5")
    assert doctor(folder).verdicts["Optimum"] == "unreliable"
    assert optimum_output(folder) == right_output("t5")
    with pytest.raises(Exception, match=r"(?i)shape|dimension"):
        optimum_output(folder, use_io_binding=True)


def test_a_one_file_mt5_lacks_its_head_and_its_loop(doctor, command_line, tmp_path, monkeypatch):
    report = doctor(made.optimum("mt5", "headless") / "model.onnx", "--checkpoint", made.checkpoint("mt5"))
    assert list(report.problems) == ["no-output-head"]
    assert "not tied" in report.problems["no-output-head"]["cause"]
    assert "decoder_input_ids" in notes(report)["one-step"]["cause"]
    assert (report["sample"], report.verdicts["seq2onnx"]) == (None, "fails")
    monkeypatch.chdir(tmp_path)
    assert command_line(*shlex.split(report.problems["no-output-head"]["mend"])[1:])[0] == 0
    (mended,) = tmp_path.glob("*-mended/model.onnx")
    assert (doctor(mended).problems, doctor(mended).verdicts["seq2onnx"]) == ({}, "works")


def test_a_tied_head_is_a_problem_that_seq2onnx_gets_round(doctor):
    report = doctor(made.optimum("t5", "headless"))
    assert list(report.problems) == ["no-output-head"]
    assert report["sample"] == doctor(made.optimum("t5", "cached"))["sample"] is not None


def test_a_frozen_length_is_named(doctor):
    path = made.frozen("t5") / "model.onnx"
    session = onnxruntime.InferenceSession(path)
    with pytest.raises(Exception, match="Got: 5 Expected: 1"):
        session.run(None, {value.name: np.ones((1, 5), np.int64) for value in session.get_inputs()})
    report = doctor(path)
    assert list(report.problems) == ["frozen-length"]
    assert "length of `decoder_input_ids` at 1" in report.problems["frozen-length"]["cause"]
    assert (report.verdicts["seq2onnx"], report.verdicts["ONNX Runtime"]) == ("works, with a caveat", "fails")
    assert doctor(made.frozen("t5", "constant shape")).verdicts["seq2onnx"] == "fails"


def test_a_decoder_renamed_to_merged_is_named(doctor):
    folder = made.renamed_to_merged("t5")
    report = doctor(folder)
    assert list(report.problems) == ["merged-without-cache"]
    assert (report.verdicts["transformers.js"], report.verdicts["Optimum"]) == ("gives wrong text", "fails")
    with pytest.raises(ValueError, match="use_cache=True"):
        optimum_output(folder)


@pytest.mark.parametrize("model", ["t5", "bart", "marian"])
def test_nothing_is_found_in_our_own_exports(doctor, exported, model):
    folder = exported(made.checkpoint(model), ["fp32", "int8", "fp16", "int4"])
    for flags in ([], ["--precision", "int8"], ["--precision", "fp16"], ["--precision", "int4"]):
        report = doctor(folder, *flags)
        assert (report["findings"], report["skipped"]) == ([], [])
        assert set(report.verdicts.values()) == {"works"}
        assert report["sample"]


def test_a_damaged_export_of_ours_is_named(doctor, exported, tmp_path):
    ours = exported(made.checkpoint("t5"), ["fp32", "int8", "fp16", "int4"])
    report = doctor(made.copy_of(ours, tmp_path / "m", without=["encoder_model_q4.onnx_data"]))
    assert set(report.problems) == {"external-data", "damaged-export"}


@pytest.mark.parametrize(
    "name", ["onnx/decoder_model_merged_quantized.onnx_data", "onnx/encoder_model.onnx_data", "spiece.model"]
)
def test_a_file_of_ours_that_changed_but_kept_its_size_is_named(name, doctor, exported, tmp_path):
    ours = exported(made.checkpoint("t5"), ["fp32", "int8", "fp16", "int4"])
    folder = shutil.copytree(ours, tmp_path / "m")
    data = (folder / name).read_bytes()
    (folder / name).write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    report = doctor(folder)
    assert f"{name} has changed" in report.problems["damaged-export"]["cause"]
    assert report["sample"] is None
    assert doctor(folder, "--precision", "fp16")["ok"] is name.startswith("onnx/")


def test_edited_settings_of_ours_are_a_caveat(doctor, exported, tmp_path):
    folder = shutil.copytree(
        exported(made.checkpoint("t5"), ["fp32", "int8", "fp16", "int4"]), tmp_path / "m"
    )
    (folder / "README.md").write_text("My model.")
    assert doctor(folder)["ok"]
    assert "edited-settings" not in str(doctor(folder)["findings"])
    edit_json(folder / "generation_config.json", max_length=30)
    report = doctor(folder)
    assert (report["ok"], bool(report["sample"])) == (True, True)
    assert "edited-settings" in [finding["code"] for finding in report["findings"]]


def test_each_of_our_graphs_is_given_its_own_precision(doctor, exported):
    # With this many tokens, int8's single file screens with a 4-bit copy of its head.
    source = tiny.checkpoint("t5", vocab_size=8200)
    folder = exported(source, ["int8", "int4", "fp16", "fp32"], single_file=True, check=False)
    expected = {
        name: precision
        for precision, graphs in Manifest.read(folder).precisions.items()
        for name in (graphs.encoder, graphs.decoder, graphs.single_file)
    }
    assert {file["name"]: file["precision"] for file in doctor(folder)["files"]} == expected


def test_sound_exports_of_other_tools_pass(doctor, sound):
    assert doctor(sound)["findings"] == []
    assert doctor(made.optimum("bart", "cached")).verdicts["Optimum"] == "works"
    assert optimum_output(made.optimum("bart", "cached")) == right_output("bart")
    assert doctor(made.optimum("t5", "cacheless"))["ok"]
    assert optimum_output(made.optimum("t5", "cacheless"), use_cache=False) == right_output("t5")
    for folder in (made.optimum("t5", "monolith"), made.fast_t5("t5")):
        report = doctor(folder, "--tokenizer", made.checkpoint("t5"))
        assert (report["ok"], report.verdicts["Optimum"]) == (True, "fails")
        assert report["sample"]


def test_a_mismatch_in_a_runtime_that_the_files_are_not_for_is_only_a_note(doctor):
    report = doctor(made.for_transformers_js("t5"))
    assert report["ok"]
    assert list(notes(report)) == ["head-size"]


def raise_ir_version(folder):
    path = folder / "onnx/encoder_model.onnx"
    graph = onnx.load(path, load_external_data=False)
    graph.ir_version = 11
    path.write_bytes(graph.SerializeToString())


def without_keys(*keys):
    return lambda folder: [edit_json(path, keys) for path in folder.glob("*config.json")]


def without_files(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


@pytest.mark.parametrize(
    ("plant", "code", "words"),
    [
        (without_keys("transformers.js_config"), "undeclared-external-data", "encoder_model.onnx"),
        (
            without_keys("num_decoder_layers", "d_kv"),
            "config-keys",
            "lacks `num_decoder_layers`, lacks `d_kv`",
        ),
        (without_keys("is_encoder_decoder"), "config-keys", "is_encoder_decoder"),
        (without_keys("decoder_start_token_id"), "config-keys", "cannot start"),
        (without_keys("eos_token_id"), "config-keys", "cannot end"),
        (without_files("tokenizer.json"), "js-tokenizer", "tokenizer.json"),
        (without_files("tokenizer.json", "spiece.model"), "no-tokenizer", "no tokenizer"),
        (lambda folder: (folder / "tokenizer.json").write_text("{"), "no-tokenizer", "cannot be read"),
        (lambda folder: (folder / "generation_config.json").write_text("{"), "bad-config", "JSON"),
        (raise_ir_version, "ir-version", "IR version 11"),
    ],
)
def test_a_planted_fault_is_named_and_its_command_mends_it(doctor, sound, plant, code, words):
    plant(sound)
    finding = doctor(sound, "--checkpoint", made.checkpoint("t5"), "--no-generate").problems[code]
    assert words in finding["cause"]
    mend(finding)
    report = doctor(sound)
    assert report["ok"]
    assert report["sample"]


def test_the_notes_commands_make_a_folder_fit_another_runtime(doctor, tmp_path):
    folder = made.copy_of(made.optimum("bart", "cached"), tmp_path / "m")
    for code in ("js-layout", "js-dtype"):
        mend(notes(doctor(folder))[code])
    assert doctor(folder)["findings"] == []
    folder = made.copy_of(made.split("bart"), tmp_path / "renamed")
    (folder / "encoder_model.onnx").rename(folder / "reader.onnx")
    mend(notes(doctor(folder))["optimum-layout"])
    assert optimum_output(folder) == right_output("bart")


def test_a_missing_config_is_restored_from_the_checkpoint(doctor, tmp_path):
    folder = made.copy_of(made.fast_t5("t5"), tmp_path / "m")
    assert doctor(folder).verdicts["seq2onnx"] == "fails"
    found = notes(doctor(folder, "--tokenizer", made.checkpoint("t5")))
    mend(found["no-config"])
    mend(found["no-tokenizer"])
    assert doctor(folder).verdicts["seq2onnx"] == "works"


def test_external_data_that_is_missing_or_has_another_name(doctor, sound):
    graph, data = sound / "onnx/encoder_model.onnx", sound / "onnx/encoder_model.onnx_data"
    data.rename(sound / "onnx/weights.bin")
    report = doctor(sound)
    assert "encoder_model.onnx_data, which is missing" in report.problems["external-data"]["cause"]
    assert set(report.verdicts.values()) == {"fails"}
    made.move_external_data(graph, "weights.bin")
    assert list(doctor(sound).problems) == ["external-data-name"]
    made.move_external_data(graph, "../config.json")
    assert "outside its folder" in doctor(sound).problems["external-data"]["cause"]


def test_only_signed_full_range_weights_can_saturate(doctor):
    assert "int8-saturation" in doctor(made.quantized("t5", "avx512_vnni")).problems
    assert "int8-saturation" not in doctor(made.quantized("t5", "avx2")).problems


def test_logits_that_overflow_are_caught_by_the_generation(doctor, tmp_path):
    folder = made.copy_of(made.optimum("t5", "cacheless"), tmp_path / "m")
    graph = onnx.load(folder / "encoder_model.onnx")
    for tensor in graph.graph.initializer:
        if "final_layer_norm" in tensor.name:
            tensor.raw_data = np.full(tensor.dims, np.inf, np.float32).tobytes()
    onnx.save(graph, folder / "encoder_model.onnx")
    assert list(doctor(folder).problems) == ["generation"]
