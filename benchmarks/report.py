"""The speed benchmark's results as a Markdown table and as a chart."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.workloads import SHORTLIST, WORKLOADS

ENGINE_NAMES = {
    "seq2onnx": "seq2onnx",
    "commit": "seq2onnx at a commit",
    "ctranslate2": "CTranslate2",
    "transformers": "Transformers",
    "optimum": "Optimum, its own export",
    "optimum-on-ours": "Optimum, our folder",
    "single-file": "model.onnx in bare ORT",
}
_COLUMNS = ("Workload", "Model", "Precision", "Inputs", "Rounds", "Engine", "Tokens/s")
_COLUMNS += ("seq2onnx's ratio (range)", "Peak MB", "BLEU")
_COLOURS = {"int8": "#1f6fb2", SHORTLIST: "#e08a1e", "fp32": "#9cc3e4"}

Row = dict[str, Any]


def markdown(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def speed_table(results: dict[str, Any]) -> str:
    machine = results["machine"]
    versions = ", ".join(f"{name} {number}" for name, number in machine["versions"].items())
    return f"{markdown(_COLUMNS, map(_cells, _ordered(results)))}\n\n{machine['cpu']}. {versions}."


def draw_chart(results: dict[str, Any], path: Path) -> None:
    """Draw our speed relative to CTranslate2's, if it ran: the median, with the range over rounds."""
    import matplotlib
    from matplotlib.figure import Figure

    rows = [row for row in _ordered(results) if row["engine"] == "ctranslate2" and row.get("ratios")]
    if not rows:
        return
    labels = list(dict.fromkeys(map(_label, rows)))
    figure = Figure(figsize=(8, 1.3 + 0.5 * len(labels)), layout="constrained")
    axes = figure.subplots()
    for precision, colour in _COLOURS.items():
        shift = -0.2 if precision == "int8" else 0.2  # no workload has both of the others
        for index, row in enumerate(row for row in rows if row["precision"] == precision):
            place, ratios = labels.index(_label(row)) + shift, row["ratios"]
            axes.barh(place, median(ratios), 0.38, color=colour, label=None if index else precision)
            axes.plot([min(ratios), max(ratios)], [place, place], color="#333333", linewidth=1)
            axes.text(max(ratios), place, f"  {median(ratios):.2f}x", va="center", fontsize=9)
    axes.axvline(1, color="#333333", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel(f"Tokens per second, relative to CTranslate2 (dashed)\n{results['machine']['cpu']}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(_COLOURS), frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "seq2onnx", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def _label(row: Row) -> str:
    return f"{row['model']}, {row['workload']}"


def _ordered(results: dict[str, Any]) -> list[Row]:
    workloads = [(workload.model, workload.name) for workload in WORKLOADS]
    return sorted(
        results["rows"].values(),
        key=lambda row: (
            workloads.index((row["model"], row["workload"])),
            row["precision"],
            list(ENGINE_NAMES).index(row["engine"]),
        ),
    )


def _cells(row: Row) -> list[object]:
    engine = ENGINE_NAMES[row["engine"]] + (f" ({row['detail']})" if row.get("detail") else "")
    cells = [row["workload"], row["model"], row["precision"], row["inputs"]]
    if "error" in row:
        return [*cells, "", engine, f"failed: {row['error'].replace('|', '/')}", "", "", ""]
    return [
        *cells,
        len(row["rates"]),
        engine,
        f"{median(row['rates']):,.0f}",
        spread(row["ratios"]),
        f"{row['peak_megabytes']:,.0f}",
        "" if row["bleu"] is None else f"{row['bleu']:.1f}",
    ]


def spread(ratios: list[float]) -> str:
    """Format the median of some ratios, with their range."""
    if len(ratios) < 2:
        return f"{ratios[0]:.2f}x" if ratios else ""
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
