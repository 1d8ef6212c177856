import datetime
import json
import pathlib
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from seq2onnx.errors import InputError, OptionError, Seq2OnnxError
from seq2onnx.jobs import output, rows, run

TYPED = pa.table(
    {
        "id": pa.array([2**64 - 1, None, 3], pa.uint64()),
        "Text": ["a", None, "=c"],
        "price": pa.array([Decimal("1.10")] * 3, pa.decimal128(5, 2)),
        "when": pa.array([1, 2, None], pa.timestamp("ns", "Europe/Berlin")),
        "day": [datetime.date(2024, 2, 1)] * 3,
        "tags": [[{"k": 1}], [], None],
        "kind": pa.array(["x", "y", "x"]).dictionary_encode(),
        "blob": [b"\xff", b"", None],
    },
    metadata={"owner": "me"},
)


@pytest.fixture
def save(jobs):
    return lambda table, **options: pq.write_table(table, jobs.folder / "in.parquet", **options)


def copy(jobs, **more):
    return jobs.run("in.parquet", **{"output": "out.parquet", "column": "text"} | more)


def names(jobs):
    return sorted(path.name for path in jobs.folder.glob("out*"))


def test_other_columns_keep_their_types_and_the_file_its_metadata(jobs, save):
    save(TYPED, compression="zstd", row_group_size=2)
    written = pq.read_table(path := copy(jobs))
    assert written.drop_columns("output").equals(pq.read_table(jobs.folder / "in.parquet"))
    assert (written["output"].to_pylist(), written.schema.metadata[b"owner"]) == (["A", "", "=C"], b"me")
    assert pq.read_metadata(path).row_group(0).column(0).compression == "ZSTD"
    assert names(jobs) == ["out.parquet", "out.parquet.resume"]


@pytest.mark.parametrize("time, unit", [(datetime.datetime(9999, 12, 31), "us"), (123_456_789, "ns")])
def test_sparks_timestamps_keep_distant_years_and_nanoseconds(jobs, save, time, unit):
    times = pa.array([time], pa.timestamp(unit))
    save(pa.table({"text": ["a"], "until": times}), use_deprecated_int96_timestamps=True)
    assert pq.read_table(copy(jobs), coerce_int96_timestamp_unit=unit)["until"].chunk(0) == times


@pytest.mark.parametrize("kind", [pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())])
@pytest.mark.parametrize("texts", [["a", "b", "a"], []])
def test_every_kind_of_string_is_text(jobs, save, kind, texts):
    save(pa.table({"text": pa.array(texts, kind)}))
    assert pq.read_table(copy(jobs, column=None))["output"].to_pylist() == [text.upper() for text in texts]


def test_a_row_that_is_not_utf8_fails_alone(jobs, save):
    save(pa.table({"text": pa.array([b"a", b"\xff", b"c"]).view(pa.string())}))
    assert pq.read_table(copy(jobs))["output"].to_pylist() == ["A", None, "C"]
    assert jobs.failed_lines == [2]


def test_parquet_becomes_json_with_its_types_and_csv_with_their_text(jobs, save):
    save(TYPED.drop_columns("when"))
    assert json.loads(copy(jobs, output="out.jsonl").splitlines()[0]) == {
        "id": 2**64 - 1,
        "Text": "a",
        "price": "1.10",
        "day": "2024-02-01",
        "tags": [{"k": 1}],
        "kind": "x",
        "blob": "/w==",
        "output": "A",
    }
    assert copy(jobs, output="out.csv").splitlines()[3] == "3,=c,1.10,2024-02-01,,x,,'=C"


def test_other_formats_become_parquet_without_losing_a_digit(jobs):
    table = pq.read_table(jobs.run("in.csv", "id,text\n007,a\n", "csv.parquet", column="text"))
    assert table.to_pylist() == [{"id": "007", "text": "a", "output": "A"}]
    content = (
        '{"text": "a", "n": 9007199254740993, "x": 1, "long": 1e400, "mixed": 1.10, "list": [1], "b": true}\n'
        '{"text": "b", "n": 1, "x": 0.5, "long": 123456789012345678901234567890, "mixed": "\\ud83d"}'
    )
    assert pq.read_table(jobs.run("in.jsonl", content, "out.parquet", column="text")).to_pydict() == {
        "text": ["a", "b"],
        "n": [9007199254740993, 1],
        "x": [1.0, 0.5],
        "long": ["1e400", "123456789012345678901234567890"],
        "mixed": ["1.10", "\\ud83d"],
        "list": ["[1]", None],
        "b": [True, None],
        "output": ["A", "B"],
    }


@pytest.mark.parametrize(
    "damage, more, error, message",
    [
        (lambda data: data[:-9], {}, InputError, "is damaged"),
        (lambda data: data.replace(b"marker", b"market", 1), {}, InputError, "is damaged"),
        (lambda data: b"id,text\n", {}, InputError, "is not Parquet"),
        (lambda data: b"PARE" + data[4:-4] + b"PARE", {}, InputError, "is encrypted"),
        (bytes, {"column": "id"}, InputError, "holds int64, not text"),
        (bytes, {"column": None}, OptionError, "several columns"),
        (bytes, {"output_column": "id"}, OptionError, "already has a column"),
        (bytes, {"encoding": "utf-8"}, OptionError, "--encoding applies to text"),
        (bytes, {"sheet": "a"}, OptionError, "--sheet applies to workbooks"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_overwritten(jobs, save, damage, more, error, message):
    table = pa.table({"id": [1, 2, 3], "text": ["a", "b", "c"], "note": ["a", "marker", "z"]})
    save(table, compression="none", write_page_checksum=True)
    (jobs.folder / "out.parquet").write_text("old")
    with pytest.raises(error, match=message):
        copy(jobs, content=damage((jobs.folder / "in.parquet").read_bytes()), overwrite=True, **more)
    assert (names(jobs), (jobs.folder / "out.parquet").read_text()) == (["out.parquet"], "old")


def test_the_extra_is_named_when_it_is_missing(jobs, monkeypatch):
    monkeypatch.setattr(rows, "find_spec", lambda _: None)
    with pytest.raises(Seq2OnnxError, match=r"seq2onnx\[tables\]"):
        copy(jobs)


@pytest.mark.parametrize(
    "owner, name, calls",
    [(output.FileRecord, "of", 0), *((pathlib.Path, "replace", calls) for calls in range(6))],
)
def test_a_job_stopped_at_any_commit_or_rename_resumes(jobs, save, monkeypatch, owner, name, calls):
    monkeypatch.setattr(run, "CHUNK_ROWS", 2)
    save(TYPED)
    original, left = getattr(owner, name), iter(range(calls))

    def stop(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return original(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, stop)
        copy(jobs)
    assert "out.parquet" not in names(jobs)
    assert pq.read_table(copy(jobs, resume=True))["output"].to_pylist() == ["A", "", "=C"]
    assert len(jobs.seen) <= 3 + 2
    jobs.seen.clear()
    copy(jobs, resume=True)
    assert (names(jobs), jobs.seen) == (["out.parquet", "out.parquet.resume"], [])


def test_a_stopped_job_guards_its_results_and_a_file_put_in_its_place(jobs, save):
    save(TYPED)
    with pytest.raises(KeyError):
        copy(jobs, model={}.__getitem__)
    with pytest.raises(InputError, match="--resume to go on"):
        copy(jobs)
    (jobs.folder / "out.parquet").write_text("mine")
    with pytest.raises(InputError, match="not as its job left it"):
        copy(jobs, resume=True)
    copy(jobs, overwrite=True).write_text("edited")
    with pytest.raises(InputError, match="was changed"):
        copy(jobs, resume=True)
