"""An output opens in the program that wrote its input.

Each file in other_writers/ is one made-up row, saved by the program that it is named after.
"""

import datetime
import json
import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from seq2onnx.errors import InputError, OptionError, Seq2OnnxWarning

SPARK = b"org.apache.spark.sql.parquet.row.metadata"


@pytest.fixture
def source(jobs):
    return jobs.folder / "in.parquet"


def copy(jobs, writer=None, **more):
    if writer:
        shutil.copy(Path(__file__).parent / "other_writers" / f"{writer}.parquet", jobs.folder / "in.parquet")
    return jobs.run("in.parquet", **{"output": "out.parquet", "column": "text"} | more)


@pytest.mark.parametrize(
    "nest",
    [
        lambda array: array,
        lambda array: pa.StructArray.from_arrays([array], ["kind"]),
        lambda array: pa.ListArray.from_arrays(range(len(array) + 1), array),
    ],
    ids=["flat", "struct", "list"],
)
@pytest.mark.parametrize("count", [3, 100])
def test_row_groups_keep_their_own_categories(jobs, source, nest, count):
    def group(letter):
        values = [f"{letter}{number}" for number in range(count)]
        kinds = pa.array(pd.Categorical(values, values[::-1], ordered=True))
        return pa.table({"text": values, "kind": nest(kinds)})

    with pq.ParquetWriter(source, group("a").schema) as writer:
        writer.write_table(group("b"))
        writer.write_table(group("a"))
    path = copy(jobs)
    assert pq.read_table(path).drop_columns("output").equals(pq.read_table(source))
    pd.testing.assert_frame_equal(pd.read_parquet(path).drop(columns="output"), pd.read_parquet(source))


@pytest.mark.parametrize("column", ["review.text", "('review', 'text')"])
def test_column_names_of_two_levels(jobs, source, column):
    frame = pd.DataFrame({("review", "text"): ["a", "b"], ("review", "stars"): [1, 5]}, index=["x", "y"])
    frame.to_parquet(source)
    written = pd.read_parquet(copy(jobs, column=column))
    frame["output", ""] = ["A", "B"]
    pd.testing.assert_frame_equal(written, frame)
    with pytest.raises(OptionError, match="already has a column 'output'"):
        jobs.run("out.parquet", None, "again.parquet", column=column)


@pytest.mark.parametrize(
    "labels, column, expected",
    [
        ([0, 1], "0", ["0", "1", "output"]),
        (pd.to_datetime(["2024", "2025"]), "2024-01-01 00:00:00", None),
        (pd.MultiIndex.from_product([["a"], [1, 2]]), "a.1", [("a", "1"), ("a", "2"), ("output", "")]),
    ],
    ids=["integers", "dates", "a level of integers"],
)
def test_column_names_that_are_not_text_become_text(jobs, source, labels, column, expected):
    pd.DataFrame([["a", "b"]], columns=labels).to_parquet(source)
    with pytest.warns(Seq2OnnxWarning, match="column names as text"):
        written = pd.read_parquet(copy(jobs, column=column))
    assert written.to_numpy().tolist() == [["a", "b", "A"]]
    assert list(written.columns) == (expected or [*map(str, labels), "output"])


def test_pandas_keeps_its_index_and_types(jobs, source):
    frame = pd.DataFrame(
        {
            "text": ["a", "b"],
            "n": pd.array([1, None], "Int64"),
            "month": pd.period_range("2024-01", periods=2),
        },
        index=pd.MultiIndex.from_tuples([(1, "x"), (2, "y")], names=["id", None]),
    )
    frame.to_parquet(source)
    pd.testing.assert_frame_equal(pd.read_parquet(copy(jobs)), frame.assign(output=["A", "B"]))
    with pytest.warns(Seq2OnnxWarning, match="'month' .* pandas periods"):
        copy(jobs, output="out.csv")


def test_sparks_schema_lists_the_new_column(jobs, source):
    path = copy(jobs, "spark")
    before, after = (json.loads(pq.read_metadata(each).metadata[SPARK])["fields"] for each in (source, path))
    assert after == [*before, {"name": "output", "type": "string", "nullable": True, "metadata": {}}]
    assert pq.read_table(path).to_pylist() == [pq.read_table(source).to_pylist()[0] | {"output": "A"}]


def test_the_features_of_datasets_list_the_new_column(jobs):
    features = json.loads(pq.read_schema(copy(jobs, "datasets")).metadata[b"huggingface"])["info"]["features"]
    assert (features["l"]["names"], features["output"]["dtype"]) == (["n", "p"], "string")


def test_fastparquets_categories_stay_categories(jobs):
    written = pd.read_parquet(copy(jobs, "fastparquet"))
    assert (list(written["c"].cat.categories), written.loc["k", "c"]) == (["y", "x"], "x")


def test_a_type_that_arrow_lacks_is_named(jobs, source):
    with pytest.warns(Seq2OnnxWarning, match="'c' keeps its bytes but loses its type, INTERVAL"):
        assert pq.read_table(copy(jobs, "duckdb"))["c"] == pq.read_table(source)["c"]


@pytest.mark.parametrize("name, listed", [("output", ["text", "output"]), ("auf Deutsch", [])])
def test_avros_schema_lists_the_new_column_or_is_left_out(jobs, source, name, listed):
    avro = {"type": "record", "name": "Row", "fields": [{"name": "text", "type": "string"}]}
    pq.write_table(pa.table({"text": ["a"]}, metadata={"parquet.avro.schema": json.dumps(avro)}), source)
    saved = pq.read_metadata(copy(jobs, output_column=name)).metadata.get(b"parquet.avro.schema", "{}")
    assert [field["name"] for field in json.loads(saved).get("fields", [])] == listed


def test_late_and_malformed_metadata_pass_through(jobs, source):
    table = pa.table({"text": ["a"]}, metadata={SPARK: "[1"})
    with pq.ParquetWriter(source, table.schema) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"late": "yes"})
    metadata = pq.read_metadata(copy(jobs)).metadata
    assert (metadata[SPARK], metadata[b"late"]) == (b"[1", b"yes")


def test_sparks_distant_times_survive_inside_a_list(jobs, source):
    table = pa.table({"text": ["a"], "times": [[datetime.datetime(9999, 12, 31)]]})
    pq.write_table(table, source, use_deprecated_int96_timestamps=True, store_schema=False)
    written = pq.read_table(copy(jobs), coerce_int96_timestamp_unit="us")
    assert written["times"].to_pylist() == table["times"].to_pylist()


def test_a_time_keeps_its_nanoseconds_in_csv(jobs, source):
    pq.write_table(pa.table({"text": ["a"], "time": pa.array([1], pa.time64("ns"))}), source)
    copy(jobs, output="out.csv")
    assert pd.read_csv(jobs.folder / "out.csv")["time"][0] == "00:00:00.000000001"


@pytest.mark.parametrize(
    "values", [pa.array([2**31 - 1], pa.date32()), pa.array([[1]], pa.list_(pa.time64("ns")))]
)
def test_a_value_that_text_cannot_hold_is_refused(jobs, source, values):
    pq.write_table(pa.table({"text": ["a"], "when": values}), source)
    with pytest.raises(InputError, match=r"'when' holds .* only Parquet can keep"):
        copy(jobs, output="out.csv")


@pytest.mark.parametrize("name", ["in.parquet", "reviews"])
def test_a_partitioned_folder_is_refused_by_name(jobs, name):
    pd.DataFrame({"text": ["a"], "year": [2024]}).to_parquet(jobs.folder / name, partition_cols=["year"])
    with pytest.raises(InputError, match=r"partitioned Parquet folder.*year=2024"):
        jobs.run(name, None, "out.parquet", column="text")
