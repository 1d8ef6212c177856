"""Peak memory of a file job as the file grows. Each job runs in a new process."""

import argparse
import csv
import json
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.commands import SEQ2ONNX, measure
from benchmarks.report import markdown
from benchmarks.tiny_model import export_tiny_model

_FORMATS = ("csv", "jsonl", "txt", "parquet")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="default: a tiny random one")
    parser.add_argument("--sizes", nargs="+", type=int, default=[10_000, 100_000])
    parser.add_argument("--formats", nargs="+", choices=_FORMATS, default=_FORMATS)
    arguments = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as work:
        model = arguments.model or export_tiny_model(Path(work))
        for kind in arguments.formats:
            for size in arguments.sizes:
                source = write_input(Path(work, f"{size}.{kind}"), size)
                flags = ["--max-new-tokens", "4", *([] if kind == "txt" else ["--column", "text"])]
                files = ["--input", source, "--output", source.with_stem(f"{size}-out")]
                cost = measure([*SEQ2ONNX, "generate", model, *files, *flags])
                rows.append(
                    [kind, f"{size:,}", f"{source.stat().st_size / 1e6:.1f}", f"{cost.peak_megabytes:.1f}"]
                )
    print(markdown(("Format", "Rows", "Input MB", "Peak MB"), rows))


def write_input(path: Path, size: int) -> Path:
    """A long extra field makes it plain if rows are kept."""
    records = (
        {"id": row, "text": f"the house {row % 1000} is red", "note": "x" * 200} for row in range(size)
    )
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(list(records)), path, compression="none", use_dictionary=False)
        return path
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["id", "text", "note"])
            writer.writeheader()
            writer.writerows(records)
        else:
            file.writelines(
                f"{record['text'] if path.suffix == '.txt' else json.dumps(record)}\n" for record in records
            )
    return path


if __name__ == "__main__":
    main()
