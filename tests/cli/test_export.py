import json

import pytest
from threadpoolctl import ThreadpoolController

from seq2onnx.exporting import build
from seq2onnx.formats.manifest import Manifest
from seq2onnx.verify import self_check


def test_each_precision_reports_its_check(cli, checkpoint, tmp_path):
    done = cli("export", checkpoint, tmp_path, "--precision", "int8", "--precision", "fp32", "--num-beams", 2)
    assert done.status == 0
    checks = Manifest.read(tmp_path).checks
    int8, fp32, _ = done.out.splitlines()
    assert int8.startswith(f"int8: close to the checkpoint: KL divergence {checks['int8']['kl']:.2g} ")
    assert "(close up to 0.02, limit 0.1)" in int8
    assert f"{checks['int8']['top1_agreement']:.0%} of positions" in int8
    assert fp32.startswith("fp32: matches the checkpoint: every log-probability within the limit of 0.001")
    assert json.loads((tmp_path / "generation_config.json").read_text())["num_beams"] == 2


def test_an_optimum_command_line_works_with_a_note_for_each_needless_flag(cli, checkpoint, tmp_path):
    flags = [
        "--task",
        "text2text-generation-with-past",
        "--optimize",
        "O3",
        "--device",
        "cuda",
        "--dtype",
        "fp32",
    ]
    done = cli("export", "-m", checkpoint, *flags, tmp_path, "--no-check")
    assert done.status == 0
    assert [line.split()[1] for line in done.err.splitlines()] == ["--task", "--device", "--optimize"]
    assert done.out.startswith("fp32: not checked")


def test_threads_bound_numpy_and_the_check(cli, checkpoint, tmp_path, monkeypatch):
    blas = ThreadpoolController().select(user_api="blas")
    before, seen = blas.info(), []
    write_graphs, our_graphs = build.write_graphs, self_check.our_graphs

    def write(*arguments, **options):
        seen.extend(library["num_threads"] for library in blas.info())
        return write_graphs(*arguments, **options)

    def open_graphs(folder, manifest, precision, settings, scratch):
        seen.append(settings.threads)
        return our_graphs(folder, manifest, precision, settings, scratch)

    monkeypatch.setattr(build, "write_graphs", write)
    monkeypatch.setattr(self_check, "our_graphs", open_graphs)
    for threads in (1, 3):
        seen.clear()
        flags = ["--precision", "int8", "--threads", threads]
        assert cli("export", checkpoint, tmp_path / str(threads), *flags).status == 0
        assert (seen, blas.info()) == ([threads] * (len(before) + 1), before)


def test_a_shortlist_needs_an_integer_precision(cli, checkpoint, tmp_path):
    done = cli("export", checkpoint, tmp_path, "--shortlist")
    assert done.status != 0
    assert "--shortlist applies to int8 and int4 only. Add one of them to --precision." in done.err


def test_monolith_writes_the_single_file(cli, checkpoint, tmp_path):
    assert cli("export", "--model", checkpoint, "--monolith", tmp_path).status == 0
    assert Manifest.read(tmp_path).precisions["fp32"].single_file == "model.onnx"


def test_the_calibration_file_decides_the_quantized_weights(cli, checkpoint, tmp_path):
    (tmp_path / "texts").write_text("the house\n\nis very small\n", encoding="utf-16")
    arguments = ["export", checkpoint, tmp_path / "out", "--precision", "int8", "--no-check"]
    assert cli(*arguments).status == 0
    built_in = Manifest.read(tmp_path / "out").files
    done = cli(*arguments, "--calibration", tmp_path / "texts")
    assert done.status == 0 and "only 2 of the 16" in done.err
    assert Manifest.read(tmp_path / "out").files != built_in


@pytest.mark.external
def test_a_tokenizer_far_larger_than_the_model_warns(cli, checkpoint, tmp_path):
    done = cli("export", checkpoint, tmp_path / "out", "--tokenizer", "google-t5/t5-small")
    assert done.status == 0 and "most texts will be refused" in done.err


def test_a_tokenizer_can_be_borrowed(cli, checkpoint, tmp_path):
    (bare := tmp_path / "bare").mkdir()
    for name in ("config.json", "model.safetensors"):
        (bare / name).symlink_to(checkpoint / name)
    refused = cli("export", bare, tmp_path / "out")
    assert (refused.status, "--tokenizer" in refused.err) == (1, True)
    assert cli("export", bare, tmp_path / "out", "--tokenizer", checkpoint).status == 0


@pytest.mark.parametrize(
    "flags",
    [
        ["extra"],
        ["--task", "fill-mask"],
        ["--optimize", "O9"],
        ["--dtype", "bf16"],
        ["--required-inputs"],
        ["--threads", "0"],
    ],
)
def test_wrong_usage_exits_with_2(cli, checkpoint, tmp_path, flags):
    done = cli("export", checkpoint, tmp_path / "out", *flags)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert not (tmp_path / "out").exists()
