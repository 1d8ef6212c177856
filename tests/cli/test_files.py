import csv
import json
import random
import re
import shutil
import signal
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import seq2onnx
from tests.support.processes import started, wait_until
from tests.support.workloads import sentences, tiny_export

SHORT = ["--max-new-tokens", 6, "--threads", 1]


def write_table(path, texts):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "Text"), *enumerate(texts)])
    return ["--input", path, "--column", "text", *SHORT]


def read_table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_file_gets_what_generate_gives_and_a_summary(cli, tmp_path):
    texts, output = sentences(20), tmp_path / "out.jsonl"
    flags = [*write_table(tmp_path / "in.csv", [*texts, " "]), "--output", output, "--num-beams", 2]
    done = cli("generate", tiny_export(), *flags, "--prefix", "say: ")
    expected = seq2onnx.load(tiny_export()).generate(texts, max_new_tokens=6, num_beams=2, prefix="say: ")
    rows = [json.loads(line) for line in output.read_text(encoding="utf-8").splitlines()]
    assert [row["output"] for row in rows] == [result.text for result in expected] + [""]
    cut = sum(result.finish_reason == "length" for result in expected)
    assert (done.status, done.out) == (0, "")
    assert re.search(rf"Wrote 21 rows .* [\d,]+ tokens per second, {cut} cut at the length limit", done.err)


def test_unknown_characters_are_one_warning_for_the_whole_job(cli, tmp_path):
    texts = ["a ☃", *[""] * 3000, "a", "Ł ☃"]  # the blank rows put these in different chunks
    flags = [*write_table(tmp_path / "in.csv", texts), "--output", tmp_path / "out.csv"]
    done = cli("generate", tiny_export(), *flags)
    assert done.status == 0 and done.err.count("vocabulary lacks") == 1
    assert "2 of 3,003 inputs had characters" in done.err and "'☃', 'Ł'." in done.err


def test_documents_keep_their_paragraphs(cli, tmp_path):
    document, output = "The house is red. The cat is old.\n\nWe see a dog.", tmp_path / "out.jsonl"
    flags = [*write_table(tmp_path / "in.csv", [document]), "--output", output, "--min-new-tokens", 4]
    assert cli("generate", tiny_export(), *flags, "--split-sentences").status == 0
    model = seq2onnx.load(tiny_export())
    expected = model.generate(document, split_sentences=True, min_new_tokens=4, max_new_tokens=6).text
    assert json.loads(output.read_bytes())["output"] == expected
    assert "\n\n" in expected


def test_an_overlong_row_fails_the_status_even_after_resuming(cli, tmp_path):
    output = tmp_path / "out.csv"
    flags = [*write_table(tmp_path / "in.csv", ["a", "a " * 100_000, "b"]), "--output", output, "--resume"]
    first, second = cli("generate", tiny_export(), *flags), cli("generate", tiny_export(), *flags)
    assert first.status == second.status == 1
    assert "in.csv, line 3: The input has" in first.err
    assert "already finished" in second.err and "1 of 3 rows failed and got no result (line 3" in second.err
    assert [row["id"] for row in read_table(output)] == ["0", "1", "2"]


def test_resume_follows_a_copied_export_and_refuses_an_edited_one(cli, tmp_path):
    flags = [*write_table(tmp_path / "in.csv", ["a"]), "--output", tmp_path / "out.csv", "--resume"]
    copy = shutil.copytree(tiny_export(), tmp_path / "copy")
    assert cli("generate", tiny_export(), *flags).status == cli("generate", copy, *flags).status == 0
    settings = copy / "generation_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"num_beams": 3}))
    refused = cli("generate", copy, *flags)
    assert refused.status == 1 and "change in the model" in refused.err


@pytest.mark.parametrize("is_checkpoint", [True, False], ids=["checkpoint", "another tool's export"])
def test_resume_notices_a_change_in_a_model_that_has_no_manifest(cli, checkpoint, tmp_path, is_checkpoint):
    flags = [*write_table(tmp_path / "in.csv", ["a"]), "--output", tmp_path / "out.csv", "--resume"]
    source, ignored = checkpoint if is_checkpoint else tiny_export(), shutil.ignore_patterns("seq2onnx.json")
    model = shutil.copytree(source, tmp_path / "model", ignore=ignored)
    assert cli("generate", model, *flags).status == 0
    assert "already finished" in cli("generate", model, *flags).err
    with (model / "config.json").open("a") as file:
        file.write("\n")
    assert "change in the model" in cli("generate", model, *flags).err


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--json"], "--json cannot be used"),
        (["some text"], "TEXT cannot be used"),
        (["--resume"], "only one"),
        (["--ray-workers", 2], "needs a cluster"),
        pytest.param(["--ray", "local"], "running cluster", marks=pytest.mark.external),
        (["--num-beams", 2, "--num-return-sequences", 2], "one result"),
        (["--eos-token-id", 10**6], "outside the model's vocabulary"),
    ],
)
def test_wrong_usage_does_not_cost_the_old_output(cli, tmp_path, flags, message):
    (output := tmp_path / "out.csv").write_text("old")
    files = [*write_table(tmp_path / "in.csv", ["a"]), "--output", output, "--overwrite"]
    done = cli("generate", tiny_export(), *files, *flags)
    assert (done.status, output.read_text()) == (2, "old")
    assert message in done.err


def test_file_flags_need_both_files(cli):
    done = cli("generate", "model", "--input", "in.csv")
    assert done.status == 2 and "both --input and --output" in done.err


def test_a_job_killed_at_random_moments_has_every_row_once_and_in_order(cli, tmp_path):
    texts, output, whole = sentences(6000), tmp_path / "out.csv", tmp_path / "whole.csv"
    command = ["generate", tiny_export(), *write_table(tmp_path / "in.csv", texts), "--resume", "--output"]
    assert cli(*command, whole).status == 0

    def size():
        return output.stat().st_size if output.exists() else -1

    generator, kills = random.Random(0), 0
    for attempt in range(6):
        before = size()
        with started(*command, output) as job:
            wait_until(lambda: size() != before or job.poll() is not None, pause=0.0005)  # noqa: B023
            if attempt == 1:
                job.send_signal(signal.SIGSTOP)
                assert "Another job is writing" in cli(*command, output).err
            # With no pause, the kill falls between the rows and their record.
            time.sleep(generator.choice([0, generator.uniform(0, 0.05)]))
        kills += job.returncode == -signal.SIGKILL and size() < whole.stat().st_size
    assert kills >= 3
    assert cli(*command, output).status == 0
    assert [(int(row["id"]), row["Text"]) for row in read_table(output)] == list(enumerate(texts))
    assert output.read_bytes() == whole.read_bytes()


def test_a_parquet_job_killed_at_random_moments_resumes_to_the_same_table(cli, tmp_path):
    table, output = pa.table({"id": range(3000), "text": sentences(3000)}), tmp_path / "out.parquet"
    pq.write_table(table, tmp_path / "in.parquet")
    command = ["generate", tiny_export(), "--input", tmp_path / "in.parquet", "--column", "text", *SHORT]
    command += ["--resume", "--output"]
    assert cli(*command, tmp_path / "whole.parquet").status == 0

    def size():
        return sum(path.stat().st_size for path in tmp_path.glob("out.parquet.resume.results"))

    generator = random.Random(0)
    for _ in range(3):
        before = size()
        with started(*command, output) as job:
            wait_until(lambda: size() > before or job.poll() is not None, pause=0.0005)  # noqa: B023
            time.sleep(generator.choice([0, generator.uniform(0, 0.02)]))
        assert job.returncode == -signal.SIGKILL
    assert "from an earlier run" in cli(*command, output).err
    assert pq.read_table(output).drop_columns("output") == table
    assert output.read_bytes() == (tmp_path / "whole.parquet").read_bytes()
