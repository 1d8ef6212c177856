import csv

from seq2onnx.jobs.lines import Line
from seq2onnx.jobs.tables.records import csv_records


def test_a_run_of_unclosed_quotes_is_read_in_linear_time(monkeypatch):
    fed, reader = [], csv.reader
    monkeypatch.setattr(
        csv, "reader", lambda lines, **how: reader((fed.append(1) or each for each in lines), **how)
    )
    records = list(csv_records([Line(number, 'a","b\n', None) for number in range(200)], ","))
    assert [record.breaks_quoting for record in records] == [True] * 200
    assert len(fed) <= 2 * 200
