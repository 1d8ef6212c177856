import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from seq2onnx.errors import OptionError

PAIRS = [
    {"translation": {"de": "x", "en": "a"}},
    {"translation": None},
    {"translation": {"de": "y", "en": ""}},
]


@pytest.fixture(params=["jsonl", "parquet"])
def run(jobs, request):
    """Runs a job on these rows in each format that can nest, and reads the output back."""

    def call(rows, column):
        source = jobs.folder / f"in.{request.param}"
        if request.param == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), source)
            return pq.read_table(jobs.run(source.name, None, "out.parquet", column=column)).to_pylist()
        jobs.run(source.name, "\n".join(map(json.dumps, rows)), "out.jsonl", column=column)
        return pd.read_json(jobs.folder / "out.jsonl", lines=True).to_dict("records")

    return call


@pytest.mark.parametrize("column", ["translation.en", "Translation.EN"])
def test_a_path_reads_a_nested_field_and_the_row_stays_whole(jobs, run, column):
    assert run(PAIRS, column) == [
        row | {"output": text} for row, text in zip(PAIRS, ["A", "", ""], strict=True)
    ]
    assert not jobs.problems


@pytest.mark.parametrize(
    "row, column",
    [
        ({"messages": [{"content": "x"}, {"content": "a"}]}, "messages.1.content"),
        ({"a": {"b": {"c": "a"}}}, "a.b.c"),
        ({"v1.0": {"en.us": "a", "en": {"us": "x"}}}, "v1.0.en.us"),
        ({"t.en": "a", "t": {"en": "x"}}, "t.en"),
        ({"t": {"EN": "x", "en": "a"}}, "t.en"),
    ],
)
def test_lists_depth_and_names_with_dots(run, row, column):
    assert run([row], column)[0]["output"] == "A"


def test_a_row_that_lacks_the_path_fails_alone(jobs, run):
    run([{"texts": ["x", "a"]}, {"texts": ["x"]}], "texts.1")
    assert jobs.problems == [(2, "It has no field 'texts.1'. Add one.")]
    assert jobs.seen == ["a", ""]


@pytest.mark.parametrize("column", ["translation", "translation.fr", "translation.en.us", None])
def test_a_path_without_text_is_refused_with_those_that_have_some(jobs, run, column):
    with pytest.raises(OptionError, match=r"one of 'translation\.de', 'translation\.en' as --column"):
        run(PAIRS, column)
    assert not list(jobs.folder.glob("out*"))


def test_parquets_maps_categories_and_bad_bytes(jobs):
    texts = pa.array([b"a", b"\xff", b"x"]).view(pa.string()).dictionary_encode()
    maps = pa.MapArray.from_arrays([0, 1, 2, 3], ["en", "en", "de"], texts)
    pq.write_table(pa.table({"t": maps}), jobs.folder / "in.parquet")
    written = pq.read_table(jobs.run("in.parquet", None, "out.parquet", column="t.en"))
    assert (written["output"].to_pylist(), jobs.failed_lines) == (["A", None, None], [2, 3])
