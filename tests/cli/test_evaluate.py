import json

import pandas as pd
import pytest
import sacrebleu

import seq2onnx
from tests.support import other_exports
from tests.support.workloads import sentences

pytestmark = pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")

INPUTS = sentences(12)
LENGTH = ("--max-new-tokens", 8)
COLUMNS = ("--column", "en", "--reference", "de")


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluate") / "export"
    seq2onnx.export(checkpoint, folder, precision=["int4", "fp32"])
    return folder


@pytest.fixture(scope="module")
def outputs(folder):
    results = {
        name: seq2onnx.load(folder, name).generate(INPUTS, max_new_tokens=8) for name in ("fp32", "int4")
    }
    return {name: [result.text.strip() for result in each] for name, each in results.items()}


@pytest.fixture(scope="module")
def table(outputs):
    """The first three references are fp32's own outputs."""
    return pd.DataFrame({"en": INPUTS, "de": outputs["fp32"][:3] + sentences(9, seed=1)})


@pytest.fixture
def pairs(table, tmp_path):
    table.to_csv(tmp_path / "pairs.tsv", sep="\t", index=False)
    return tmp_path / "pairs.tsv"


def figures(cli, *arguments):
    outcome = cli("evaluate", *arguments, *LENGTH, "--json")
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def test_the_figures_are_sacrebleus_for_each_precision(cli, folder, outputs, table, pairs):
    report, references = figures(cli, folder, "--input", pairs, *COLUMNS), list(table.de)
    assert report["inputs"] == 12 and [row["precision"] for row in report["precisions"]] == ["fp32", "int4"]
    for row, suffix in zip(report["precisions"], ("", "_q4"), strict=True):
        texts = pd.Series(outputs[row["precision"]])
        assert row["bleu"] == sacrebleu.corpus_bleu(list(texts), [references]).score
        assert row["chrf"] == sacrebleu.corpus_chrf(list(texts), [references]).score
        assert row["exact_match"] == pytest.approx(100 * (texts == references).mean())
        assert row["agreement"] == pytest.approx(100 * (texts == outputs["fp32"]).mean())
        names = f"encoder_model{suffix}.onnx*", f"decoder_model_merged{suffix}.onnx*"
        size = sum(path.stat().st_size for name in names for path in folder.glob(f"onnx/{name}"))
        assert row["megabytes"] == size / 1e6 and row["tokens_per_second"] > 0
    exact, rounded = report["precisions"]
    assert exact["exact_match"] == 25 and exact["bleu"] > 0 and rounded["agreement"] < 100


def test_the_table_has_a_row_for_each_precision(cli, folder, pairs):
    outcome = cli("evaluate", folder, "--input", pairs, *COLUMNS, *LENGTH)
    header, exact, rounded, _, footer = outcome.out.splitlines()
    assert " ".join(header.split()) == "Precision BLEU chrF Exact match Agreement Tokens/s Size"
    assert (exact.split()[0], exact.split()[3:5], rounded.split()[0]) == ("fp32", ["25.0%", "100.0%"], "int4")
    assert "Agreement is with fp32" in footer and "tok:13a" in footer
    assert "cut at the length limit" in outcome.err


def test_every_kind_of_file_gives_the_same_scores(cli, folder, table, pairs, tmp_path):
    table.to_csv(tmp_path / "a.csv", sep=";", index=False, encoding="utf-16", lineterminator="\r\n")
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    table.to_parquet(tmp_path / "a.parquet")
    table.to_excel(tmp_path / "a.xlsx", index=False)
    (tmp_path / "news.en").write_text("\n".join(table.en) + "\n\n", "utf-8-sig")
    (tmp_path / "news.de").write_text("\n".join(table.de), "utf-8")
    files = [(path, *COLUMNS) for path in (pairs, *tmp_path.glob("a.*"))]
    files.append((tmp_path / "news.en", "--reference", tmp_path / "news.de"))
    reports = [figures(cli, folder, "--precision", "fp32", "--input", *file) for file in files]
    found = {
        (report["inputs"], row["bleu"], row["chrf"]) for report in reports for row in report["precisions"]
    }
    assert (len(reports), len(found)) == (6, 1)


def test_a_checkpoint_is_compared_in_fp32_and_int8(cli, checkpoint, pairs):
    exact, rounded = figures(cli, checkpoint, "--input", pairs, *COLUMNS)["precisions"]
    assert (exact["precision"], rounded["precision"]) == ("fp32", "int8")
    assert exact["megabytes"] > 0 < rounded["megabytes"]


def test_another_tools_export_is_compared_in_each_of_its_precisions(cli, pairs):
    folder = other_exports.for_transformers_js("t5")
    rows = figures(cli, folder, "--input", pairs, *COLUMNS)["precisions"]
    assert [row["precision"] for row in rows] == ["fp32", "fp16", "int8"]
    for row, suffix in zip(rows, ("", "_fp16", "_quantized"), strict=True):
        files = (folder / f"onnx/{name}{suffix}.onnx" for name in ("encoder_model", "decoder_model_merged"))
        assert row["megabytes"] == sum(path.stat().st_size for path in files) / 1e6
    outcome = cli("evaluate", folder, "--input", pairs, *COLUMNS, "--precision", "int4")
    assert "holds fp16, fp32, int8, not int4" in outcome.err


def test_references_without_spaces_are_scored_by_character(cli, folder, pairs):
    pairs.write_text("en\tde\nthe house\t今日は天気がいいです。\n", "utf-8")
    assert "tok:char" in figures(cli, folder, "--input", pairs, *COLUMNS)["precisions"][0]["bleu_signature"]


def test_incomplete_rows_are_left_out_with_a_warning(cli, folder, pairs):
    pairs.write_text("en\tde\nthe house\tx\n\t\nthe cat\t\n\ty\n", "utf-8")
    outcome = cli("evaluate", folder, "--input", pairs, *COLUMNS, *LENGTH)
    assert "Inputs: 1." in outcome.out and "left out: 2, from row 4" in outcome.err


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (
            "en\tfr\na\tb\n",
            (),
            "no column 'de'. Its columns are 'en', 'fr'. Pick one of them with --reference",
        ),
        ("en\tde\n", (), "no row with both an input and a reference"),
        ("en\tde\na\tb\nc\0\td\n", ("--encoding", "utf-8"), "row 3: It holds a NUL"),
        ("en\tde\na\tb\nthe old house is red\tb\n", ("--max-input-tokens", 4), "Row 3: The input has"),
        ("en\tde\na\tb\n", ("--precision", "fp16"), "holds int4, fp32, not fp16"),
    ],
)
def test_bad_input_is_named(cli, folder, pairs, content, flags, message):
    pairs.write_text(content, "utf-8")
    outcome = cli("evaluate", folder, "--input", pairs, *COLUMNS, *LENGTH, *flags)
    assert outcome.status and message in outcome.err and not outcome.out


def test_parallel_files_must_be_of_one_length(cli, folder, tmp_path):
    (tmp_path / "a.en").write_text("a\nb\n")
    (tmp_path / "a.de").write_text("a\n")
    outcome = cli("evaluate", folder, "--input", tmp_path / "a.en", "--reference", tmp_path / "a.de")
    assert "2 inputs and 1 references" in outcome.err


def test_a_missing_file_is_named_with_a_remedy_that_evaluate_has(cli, folder, tmp_path):
    (tmp_path / "a.en").write_text("a\n")
    outcome = cli("evaluate", folder, "--input", tmp_path / "a.en", "--reference", "de")
    assert "de does not exist. Name a table, or two text files" in outcome.err


def test_the_missing_extra_is_named(cli, folder, pairs, monkeypatch):
    monkeypatch.setattr("seq2onnx.cli.evaluate.find_spec", lambda name: None)
    assert "pip install 'seq2onnx[evaluate]'" in cli("evaluate", folder, "--input", pairs, *COLUMNS).err
