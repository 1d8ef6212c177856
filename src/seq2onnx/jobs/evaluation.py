"""Measures the quality, speed and size of a model's precisions on a file of inputs and references."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import eq
from pathlib import Path
from typing import Any

import regex
from sacrebleu import BLEU, CHRF

from seq2onnx.documents.placeholders import UNSPACED
from seq2onnx.errors import InputError, OptionError, notify
from seq2onnx.formats.manifest import PRECISIONS, Manifest, parse_precisions
from seq2onnx.jobs.lines import open_input
from seq2onnx.jobs.reading import read_sheet
from seq2onnx.jobs.rows import BINARY_FORMATS, Row, format_of
from seq2onnx.loading.api import ModelChoice
from seq2onnx.loading.cache import cached_export
from seq2onnx.loading.exported import fetch_export
from seq2onnx.results import Result
from seq2onnx.runtime.devices import cuda_precisions, is_cuda
from seq2onnx.runtime.foreign.plans import held_precisions, scan
from seq2onnx.runtime.inputs import is_blank
from seq2onnx.sources.hub import locate
from seq2onnx.sources.location import find_location

Progress = Callable[[str, int, int], None]
Pair = tuple[Row, Row]  # an input and its reference

# BLEU's usual tokenizer finds words by their spaces, which these scripts lack.
_UNSPACED = regex.compile(f"[{UNSPACED}]")


@dataclass(frozen=True)
class Figures:
    """One precision's figures. The first four are from 0 to 100."""

    precision: str
    bleu: float
    chrf: float
    exact_match: float
    agreement: float  # the outputs that equal those of the most exact precision
    tokens_per_second: float
    megabytes: float
    cut_outputs: int
    bleu_signature: str


def read_pairs(
    path: Path,
    column: str | None,
    reference: str,
    encoding: str | None,
    quoting: str | None,
    sheet: str | None,
) -> list[Pair]:
    """Read inputs and references from two columns of a table, or from the lines of two text files."""

    def read(path: Path, column: str | None) -> list[Row]:
        if not path.exists():
            raise InputError(f"{path} does not exist. Name a table, or two text files with parallel lines.")
        file = open_input(path, encoding, format_of(path) not in BINARY_FORMATS)
        rows = list(read_sheet(file, column, quoting, sheet, "text").rows())
        if bad := next((row for row in rows if row.problem), None):
            raise InputError(f"{path}, row {bad.line}: {bad.problem}")
        while rows and column is None and is_blank(rows[-1].text):
            rows.pop()
        return rows

    is_text = format_of(path) == "text" and column is None
    inputs = read(path, column)
    try:
        references = read(Path(reference), None) if is_text else read(path, reference)
    except OptionError as error:
        raise OptionError(str(error).replace("--column", "--reference")) from None
    if len(inputs) != len(references):
        raise InputError(
            f"There are {len(inputs):,} inputs and {len(references):,} references. Give one for each."
        )
    pairs, halves = [], []
    for pair in zip(inputs, references, strict=True):
        if not any(blanks := [is_blank(row.text) for row in pair]):
            pairs.append(pair)
        elif not all(blanks):
            halves.append(pair[0].line)
    if halves:
        notify(f"Rows that lack an input or a reference are left out: {len(halves):,}, from row {halves[0]}.")
    if not pairs:
        raise InputError(f"{path} has no row with both an input and a reference.")
    return pairs


def evaluate(
    model: ModelChoice,
    precisions: Sequence[str],
    pairs: list[Pair],
    options: Mapping[str, Any],
    progress: Progress,
) -> Iterator[Figures]:
    """Run the inputs through each precision, the most exact first, and yield its figures."""
    references = [reference.text.strip() for _, reference in pairs]
    is_unspaced = 2 * sum(len(_UNSPACED.findall(text)) for text in references) > sum(map(len, references))
    bleu = BLEU(tokenize="char" if is_unspaced else "13a", force=True, references=[references])
    chrf, most_exact = CHRF(references=[references]), list[str]()
    for choice, megabytes in _versions(model, precisions, progress):
        results, seconds = _generate(choice, [row for row, _ in pairs], options, progress)
        texts = [result.text.strip() for result in results]
        most_exact = most_exact or texts
        yield Figures(
            str(choice.precision),
            bleu.corpus_score(texts, None).score,
            chrf.corpus_score(texts, None).score,
            100 * sum(map(eq, texts, references)) / len(texts),
            100 * sum(map(eq, texts, most_exact)) / len(texts),
            sum(len(result.token_ids) for result in results) / seconds,
            megabytes,
            sum(result.finish_reason == "length" for result in results),
            str(bleu.get_signature()),
        )


def _versions(
    model: ModelChoice, wanted: Sequence[str], progress: Progress
) -> list[tuple[ModelChoice, float]]:
    """List the model in each precision to compare, with the megabytes of its graphs and weights."""
    location = find_location(model.model, model.revision)
    source, is_export = location.source, location.kind == "export"
    held = list(source.manifest().precisions) if is_export else ["fp32", "int8"]
    if location.kind == "foreign" and not wanted:
        held = held_precisions(location) or held  # if it holds none, looking for one says why
    usable = (is_cuda(model.device) and cuda_precisions(held)) or held
    names = sorted(parse_precisions(wanted or usable), key=PRECISIONS.index)

    def megabytes(name: str) -> float:
        if location.kind == "foreign":
            found = scan(location, name)
            if plan := found.best_plan(name):
                return sum(graph.total_bytes for graph in plan.graphs) / 1e6
            raise found.why_none(name)
        if is_export:
            manifest = Manifest.read(fetch_export(source, name))
        else:
            tokenizer = locate(model.tokenizer) if model.tokenizer else None
            manifest = Manifest.read(cached_export(source, model.revision, tokenizer, name, progress))
        graphs = manifest.precisions[name].encoder, manifest.precisions[name].decoder
        return sum(record.size for file, record in manifest.files.items() if file.startswith(graphs)) / 1e6

    return [(replace(model, precision=name), megabytes(name)) for name in names]


def _generate(
    model: ModelChoice, rows: list[Row], options: Mapping[str, Any], progress: Progress
) -> tuple[list[Result], float]:
    """Generate for all the rows. Also return the seconds that it took, after loading and one warm-up."""
    runner = model.load(progress).runner
    settings = runner.settings(options)
    [warm_up] = runner.batches([[rows[0].text]], settings)
    runner.decode(warm_up)
    started = time.perf_counter()
    [groups] = runner.batches([[row.text for row in rows]], settings)
    for row, group in zip(rows, groups, strict=True):
        if group.error:
            raise InputError.naming("Row {}: {}", row.line, group.error)
    results = runner.run(groups, partial(progress, f"Running {model.precision}"))
    return results, time.perf_counter() - started
