"""Implements `seq2onnx classify`, for arguments, standard input and files."""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

from seq2onnx.cli import files
from seq2onnx.cli.flags import ModelFlags, Texts, flag, with_generation_flags
from seq2onnx.cli.generate import open_standard_input
from seq2onnx.cli.terminal import ProgressBars, say, with_flags
from seq2onnx.errors import InputError
from seq2onnx.options.generation import OPTIONS, SCORE_OPTIONS
from seq2onnx.runtime.notices import Notices

if TYPE_CHECKING:
    from seq2onnx.jobs.generating import Labeller
    from seq2onnx.jobs.lines import Line


@with_generation_flags(without=OPTIONS.keys() - SCORE_OPTIONS)
def classify(
    model: ModelFlags,
    file: files.FileFlags,
    texts: Texts = None,
    label: Annotated[list[str] | None, flag("TEXT", "A label to choose from. Repeat it for each.")] = None,
    hypothesis_template: Annotated[
        str | None, flag("TEXT", "For an NLI model. Default: This example is {}.")
    ] = None,
    multi_label: Annotated[
        bool, flag(None, "For an NLI model: judge each label alone.", "--multi-label")
    ] = False,
    as_json: Annotated[bool, flag(None, "Give all the probabilities as JSON.", "--json")] = False,
    encoding: files.Encoding = None,
    ray: files.RayAddress = None,
    ray_workers: files.RayWorkers = None,
    **options: Any,
) -> None:
    """Give texts a probability for each label, or label a file.

    Example: seq2onnx classify facebook/bart-large-mnli "The keeper saved it" --label sport --label politics
    """
    from seq2onnx.jobs.generating import Labeller
    from seq2onnx.jobs.lines import Line
    from seq2onnx.jobs.run import FileJob

    options |= {
        "labels": label or None,
        "hypothesis_template": hypothesis_template,
        "multi_label": multi_label,
    }
    if file.input and file.output:
        files.refuse_flags("cannot be used with --input. Leave it out", TEXT=texts)
        job = FileJob(**vars(file), encoding=encoding, options=options | {"json": as_json})
        files.generate_file(job, model.choice(), ray, ray_workers)
        return
    stream = open_standard_input(texts, encoding, **vars(file), ray=ray, ray_workers=ray_workers)
    with ProgressBars() as progress:
        labeller = Labeller(model.choice().load(progress), json=True, **options)
    if stream:
        _answer(labeller, stream.arrivals(), "Standard input, line", as_json)
    else:
        _answer(labeller, [[Line(*each, None) for each in enumerate(texts or (), 1)]], "Input", as_json)


def _answer(labeller: "Labeller", batches: Iterable[list["Line"]], unit: str, as_json: bool) -> None:
    """Print one line for each input: its labels and their probabilities, between tabs or as JSON."""
    failed = 0
    with Notices() as notices:
        for lines in batches:
            outcomes = labeller.generate(["" if line.problem else line.text for line in lines])
            for line, outcome in zip(lines, outcomes, strict=True):
                if problem := line.problem or outcome.error:
                    say(f"{unit} {line.number}: {with_flags(problem)}")
                    failed += 1
                written = outcome.text or "{}"
                columns = (f"{label}\t{value:.4f}" for label, value in json.loads(written).items())
                print(written if as_json else "\t".join(columns), flush=True)
            notices.add(outcome.notices for outcome in outcomes)
    if failed:
        raise InputError(f"{failed:,} of the inputs failed and got no result. The others are done.")
