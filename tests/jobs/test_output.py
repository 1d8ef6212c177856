import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from seq2onnx.errors import InputError, OptionError, Seq2OnnxError, Seq2OnnxWarning
from seq2onnx.jobs import run
from seq2onnx.jobs.output import exclusive

INPUT = "a\nb\nc\nd\ne\n"
WHOLE = "input,output\na,A\nb,B\nc,C\nd,D\ne,E\n"


@pytest.fixture
def stopped(jobs, monkeypatch):
    """A job that committed two rows and died in the middle of a write."""
    monkeypatch.setattr(run, "CHUNK_ROWS", 2)
    with pytest.raises(KeyError):
        jobs.run("in.txt", INPUT, model={"a": "A", "b": "B"}.__getitem__, options={"num_beams": 2})
    with (jobs.folder / "out.csv").open("a") as file:
        file.write("c,half a row that is longer than all the rest")
    jobs.seen.clear()
    return jobs


def resume(jobs, **changes):
    return jobs.run("in.txt", **{"resume": True, "options": {"num_beams": 2}} | changes)


def test_resume_does_only_the_rest_and_then_nothing(stopped):
    assert resume(stopped) == resume(stopped) == WHOLE
    assert stopped.seen == ["c", "d", "e"]
    assert sorted(path.name for path in stopped.folder.iterdir()) == ["in.txt", "out.csv", "out.csv.resume"]


def test_resume_starts_a_job_that_has_no_output(stopped):
    assert resume(stopped, output="new.csv") == WHOLE
    (stopped.folder / "out.csv").unlink()
    assert resume(stopped) == WHOLE


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"content": INPUT.replace("e", "f")}, "the input"),
        ({"fingerprint": "other"}, "the model"),
        ({"options": {"num_beams": 3}}, r"--num-beams \(it was 2\)"),
        ({"options": {"num_beams": 2, "prefix": "x"}}, r"--prefix \(it was not given\)"),
        ({"output_column": "de"}, "--output-column"),
        ({"resume": False}, "--overwrite to replace it, or --resume"),
    ],
)
def test_another_job_is_refused_and_changes_nothing(stopped, changes, message):
    before = (stopped.folder / "out.csv").read_bytes()
    with pytest.raises(InputError, match=message):
        resume(stopped, **changes)
    assert (stopped.folder / "out.csv").read_bytes() == before


@pytest.mark.parametrize("edited", [WHOLE[:-3], WHOLE.replace("A", "X"), WHOLE + "mine\n"])
def test_an_edited_output_is_left_alone(stopped, edited):
    resume(stopped)
    (stopped.folder / "out.csv").write_text(edited)
    with pytest.raises(InputError, match="was changed"):
        resume(stopped)
    assert resume(stopped, resume=False, overwrite=True) == WHOLE


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda text: text[:40], "damaged"),
        (lambda text: text.replace('"rows": 2', '"rows": "2"'), "damaged"),
        (lambda text: text.replace('"rows": 2', '"rows": -2'), "damaged"),
        (lambda text: text.replace('"rows": 2,', ""), "damaged"),
        (lambda text: json.dumps({"format_version": 3}), "format version 3.*Upgrade"),
    ],
)
def test_an_unreadable_record_is_explained(stopped, edit, message):
    record = stopped.folder / "out.csv.resume"
    record.write_text(edit(record.read_text()))
    with pytest.raises(InputError, match=message):
        resume(stopped)


def test_a_stored_record_of_format_version_1_resumes(jobs):
    shutil.copytree(Path(__file__).with_name("stored_v1"), jobs.folder, dirs_exist_ok=True)
    options = {"num_beams": 2, "bad_words_ids": [[5, 8]]}
    written = jobs.run("in.csv", column="text", resume=True, options=options)
    assert written == 'id,text,output\n1,a,A\n2,"b,c",\n3,d,D\n4,e,E\n'
    assert (jobs.seen, jobs.summary.done.first_failed_lines) == (["d", "e"], [3])


def as_version_1(jobs):
    record = jobs.folder / "out.csv.resume"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 1}))


def test_a_job_goes_on_in_the_encoding_that_it_began_in(jobs, monkeypatch):
    monkeypatch.setattr(run, "CHUNK_ROWS", 1)
    content = "a\nСегодня хорошая погода, и мы гуляли в парке.\n".encode("cp1251")
    with pytest.raises(KeyError):
        jobs.run("in.txt", content, encoding="cp1252", model={"a": "A"}.__getitem__)
    as_version_1(jobs)
    with pytest.warns(Seq2OnnxWarning, match="as cp1252.*--encoding"):
        assert '\n"Ñåãîäíÿ' in jobs.run("in.txt", resume=True)
    assert jobs.summary.resumed_rows == 1


def test_a_job_whose_rows_version_1_merged_starts_again(jobs, monkeypatch):
    monkeypatch.setattr(run, "CHUNK_ROWS", 1)
    content = 'id\ttext\n1\t"a\n2\tb"\n3\t"c" d\n'
    with pytest.raises(KeyError):
        jobs.run("in.tsv", content, column="text", model={'"a': "merged"}.__getitem__)
    as_version_1(jobs)
    with pytest.warns(Seq2OnnxWarning, match="starts from row 1"):
        assert "merged" not in jobs.run("in.tsv", column="text", resume=True)
    assert (jobs.summary.resumed_rows, jobs.summary.done.rows) == (0, 3)


@pytest.mark.parametrize("call", ["open", "fsync"])
@pytest.mark.parametrize(
    "code, message",
    [
        (errno.ENOSPC, "disk is full. Free"),
        (errno.EROFS, "read-only. Choose"),
        (errno.EACCES, "may write to"),
    ],
)
def test_a_disk_that_refuses_is_explained_and_the_job_resumes(stopped, monkeypatch, call, code, message):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch, pytest.raises(Seq2OnnxError, match=rf"out\.csv cannot.*{message}"):
        patch.setattr(os, call, refuse)
        resume(stopped)
    assert resume(stopped) == WHOLE


def test_files_that_no_job_wrote_are_safe(jobs):
    (jobs.folder / "out.csv").write_text("mine")
    for flags in ({}, {"resume": True}):
        with pytest.raises(InputError, match="--overwrite"):
            jobs.run("in.txt", INPUT, **flags)
    (jobs.folder / "link.txt").symlink_to("in.txt")
    with pytest.raises(OptionError, match="is the input"):
        jobs.run("in.txt", output="link.txt", overwrite=True)
    assert [(jobs.folder / name).read_text() for name in ("out.csv", "in.txt")] == ["mine", INPUT]


def test_one_job_at_a_time_under_any_name(stopped):
    (stopped.folder / "link.csv").symlink_to("out.csv")
    with exclusive(stopped.folder / "link.csv"), pytest.raises(InputError, match="Another job"):
        resume(stopped, resume=False, overwrite=True)
    assert resume(stopped) == WHOLE
